from shardctl.worker.engines import create_engine


def test_the_speeds_are_those_of_the_products_that_it_computes(active_bytes, monkeypatch):
    import mlx.core as mx

    engine, before, products, evaluate = create_engine("mlx", "cpu", 1), active_bytes(), [], mx.eval

    def in_two_seconds(work, amount):
        with monkeypatch.context() as watched:
            watched.setattr(mx, "eval", lambda x: (evaluate(x), products.append((x.size, x.min().item()))))
            work()
        return amount / 2

    monkeypatch.setattr("shardctl.worker.engines.mlx.benchmark.rate", in_two_seconds)
    speeds = engine.measure()
    # Every factor is 1, so an output counts its own multiply-adds. One row reads a 16-bit weight for each.
    one_row, several_rows = (outputs * terms for outputs, terms in products)
    assert several_rows > one_row >= 1 << 23
    assert (speeds.memory_bytes_per_second, speeds.multiply_adds_per_second) == (2 * one_row / 2, several_rows / 2)
    assert active_bytes() <= before
