import pytest

from tailrace_engine.kv_cache import system_limits

V2 = {
    "proc/self/cgroup": "0::/pod/box",
    "sys/fs/cgroup/pod/box/memory.max": "max",
    "sys/fs/cgroup/pod/memory.max": "5000",
    "sys/fs/cgroup/pod/memory.current": "3000",
    "sys/fs/cgroup/pod/memory.stat": "anon 2500\ninactive_file 500",
    "sys/fs/cgroup/pod/cpu.max": "150000 100000",
}
V1 = {
    "proc/self/cgroup": "4:memory:/docker/abc\n3:cpu,cpuacct:/docker/abc",
    "sys/fs/cgroup/memory/memory.limit_in_bytes": "5000",
    "sys/fs/cgroup/memory/memory.usage_in_bytes": "3000",
    "sys/fs/cgroup/memory/memory.stat": "total_inactive_file 500",
    "sys/fs/cgroup/cpu/cpu.cfs_quota_us": "50000",
    "sys/fs/cgroup/cpu/cpu.cfs_period_us": "100000",
}


@pytest.mark.parametrize("files", [V1, V2])
def test_cgroup_limits_count(tmp_path, files):
    (tmp_path / "proc").mkdir()
    (tmp_path / "proc/meminfo").write_text("MemAvailable: 1000 kB\n")
    assert system_limits.available_memory(tmp_path) == 1_024_000
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(content + "\n")
    assert system_limits.available_memory(tmp_path) == 2500
    assert system_limits.available_cores(tmp_path) == 1
