from shardctl.worker.engines import create_engine


def test_measuring_gives_plausible_speeds_and_keeps_no_memory(active_bytes):
    engine, before = create_engine("mlx", "cpu", 1), active_bytes()
    speeds = engine.measure()
    assert 1e7 < speeds.memory_bytes_per_second < 2e12
    assert 1e7 < speeds.multiply_adds_per_second < 1e13
    assert active_bytes() <= before
