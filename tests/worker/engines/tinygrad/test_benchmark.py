from shardctl.worker.engines import create_engine


def test_measuring_gives_plausible_speeds_and_keeps_no_memory():
    engine = create_engine("tinygrad", "CPU", 1)
    from tinygrad import GlobalCounters

    before, speeds = GlobalCounters.mem_used, engine.measure()
    assert 1e7 < speeds.memory_bytes_per_second < 2e12
    assert 1e7 < speeds.multiply_adds_per_second < 1e13
    assert GlobalCounters.mem_used - before < 1 << 20
