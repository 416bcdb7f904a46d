import pytest

from shardctl.worker import resources

VERSION_2 = {
    "proc/self/cgroup": "0::/outer/inner",
    "sys/fs/cgroup/outer/inner/cpu.max": "max 100000",
    "sys/fs/cgroup/outer/inner/memory.max": "max",
    "sys/fs/cgroup/outer/cpu.max": "350000 100000",
    "sys/fs/cgroup/outer/memory.max": "1000000000",
    "sys/fs/cgroup/outer/memory.stat": "anon 100000000\nfile 800000000",
}
VERSION_1 = {
    "proc/self/cgroup": "4:memory:/box\n3:cpu,cpuacct:/box",
    "sys/fs/cgroup/cpu,cpuacct/box/cpu.cfs_quota_us": "350000",
    "sys/fs/cgroup/cpu,cpuacct/box/cpu.cfs_period_us": "100000",
    "sys/fs/cgroup/memory/box/memory.limit_in_bytes": "1000000000",
    "sys/fs/cgroup/memory/box/memory.stat": "total_cache 800000000\ntotal_rss 100000000",
}


@pytest.mark.parametrize("files", [VERSION_1, VERSION_2], ids=["v1", "v2"])
def test_cgroup_limits_count_and_reclaimable_cache_does_not(tmp_path, monkeypatch, files):
    monkeypatch.setattr("psutil.cpu_count", lambda logical: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(8), raising=False)
    assert resources.usable_cores(tmp_path) == 8
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content)
    assert (resources.usable_cores(tmp_path), resources.usable_memory(tmp_path)) == (3, 600_000_000)
