from types import SimpleNamespace

import psutil
import pytest

from minipaged_kernels import machine

V2 = {
    "self": "0::/pod/app",
    "pod/cpu.max": "350000 100000",
    "pod/app/cpu.max": "max 100000",
    "pod/app/memory.max": "1000",
    "pod/app/memory.current": "700",
    "pod/app/memory.stat": "anon 500\nactive_file 50\ninactive_file 150",
    "pod/memory.max": "max",
    "pod/memory.current": "700",
}
V1 = {  # inside a container, the group's own folder is mounted as the root
    "self": "4:memory:/docker/abc\n2:cpu,cpuacct:/docker/abc",
    "cpu/cpu.cfs_quota_us": "300000",
    "cpu/cpu.cfs_period_us": "100000",
    "memory/memory.limit_in_bytes": "1000",
    "memory/memory.usage_in_bytes": "700",
    "memory/memory.stat": "inactive_file 1\ntotal_inactive_file 200",
}


@pytest.mark.parametrize("files", [V2, V1], ids=["v2", "v1"])
def test_container_limits_are_respected(files, tmp_path, monkeypatch):
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    monkeypatch.setattr(machine, "CGROUP_ROOT", tmp_path)
    monkeypatch.setattr(machine, "CGROUP_MEMBERSHIP", tmp_path / "self")
    monkeypatch.setattr(psutil, "cpu_count", lambda: 64)
    monkeypatch.setattr(psutil.Process, "cpu_affinity", lambda _: range(64), raising=False)
    monkeypatch.delenv("OMP_NUM_THREADS", raising=False)
    assert machine.usable_cores() == 3
    monkeypatch.setattr(psutil, "MACOS", False)
    assert machine.available_memory() == 500


def test_on_a_mac_all_but_wired_memory_and_our_own_can_be_had(monkeypatch):
    memory = SimpleNamespace(total=16_000, available=4_000, wired=2_500)
    monkeypatch.setattr(psutil, "MACOS", True)
    monkeypatch.setattr(psutil, "virtual_memory", lambda: memory)
    monkeypatch.setattr(psutil.Process, "memory_info", lambda _: SimpleNamespace(rss=500))
    assert machine.available_memory() == 13_000
