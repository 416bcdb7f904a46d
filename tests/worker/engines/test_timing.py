from shardctl.worker.engines.common.timing import rate


def test_the_quickest_try_counts(monkeypatch):
    now, durations = [0.0], [9.0, 2.0, 4.0]
    monkeypatch.setattr("shardctl.worker.engines.common.timing.time.perf_counter", lambda: now[-1])
    assert rate(lambda: now.append(now[-1] + durations.pop(0)), amount=100) == 50
    assert durations == []
