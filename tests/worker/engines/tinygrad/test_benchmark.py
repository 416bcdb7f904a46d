from shardctl.worker.engines import create_engine


def test_the_speeds_are_those_of_the_products_that_it_computes(monkeypatch):
    engine, multiply_adds = create_engine("tinygrad", "CPU", 1), []
    from tinygrad import GlobalCounters

    from shardctl.worker.engines.tinygrad import benchmark, language, memory

    programs = []

    def recorded(*arguments):
        programs.append(language.DeviceProgram(*arguments))
        return programs[-1]

    def in_two_seconds(work, amount):
        work()
        (product,) = programs.pop().results
        multiply_adds.append(memory.read(product).astype(float).sum())  # every factor is 1, so an output counts its own
        return amount / 2

    monkeypatch.setattr(benchmark, "DeviceProgram", recorded)
    monkeypatch.setattr(benchmark, "rate", in_two_seconds)
    before, speeds = GlobalCounters.mem_used, engine.measure()
    one_row, several_rows = multiply_adds
    assert several_rows > one_row >= 1 << 23
    # One row reads a 16-bit weight for each multiply-add.
    assert (speeds.memory_bytes_per_second, speeds.multiply_adds_per_second) == (2 * one_row / 2, several_rows / 2)
    assert GlobalCounters.mem_used - before < 1 << 20
