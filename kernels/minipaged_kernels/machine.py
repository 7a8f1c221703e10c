"""How many cores and how much memory this process may use, inside a container or not."""

import math
import os
import platform
import re
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

CGROUP_ROOT = Path("/sys/fs/cgroup")
CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")


def usable_cores() -> int:
    """The least of the affinity mask, any container quota and OMP_NUM_THREADS."""
    limits = [psutil.cpu_count() or 1]
    if hasattr(psutil.Process, "cpu_affinity"):  # not on macOS
        limits.append(len(psutil.Process().cpu_affinity()))
    requested = os.environ.get("OMP_NUM_THREADS", "").split(",")[0].strip()
    if requested.isdecimal() and int(requested) > 0:
        limits.append(int(requested))
    for group in _control_groups("cpu"):
        quota = _words(group, "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us")
        if len(quota) == 2 and quota[0].isdecimal():  # "max" and "-1" mean no quota
            limits.append(math.floor(int(quota[0]) / int(quota[1])))
    return max(1, min(limits))


def available_memory() -> int:
    """Bytes that can still be used without swapping or passing a container's limit."""
    memory = psutil.virtual_memory()
    if psutil.MACOS:
        # macOS keeps little memory free, and drops files' pages or compresses idle programs when
        # more is asked for. `available` counts neither. Only wired memory never gives way.
        return max(0, memory.total - memory.wired - psutil.Process().memory_info().rss)
    limits = [memory.available]
    for group in _control_groups("memory"):
        limit = _words(group, "memory.max", "memory.limit_in_bytes")
        used = _words(group, "memory.current", "memory.usage_in_bytes")
        if limit and used and limit[0].isdecimal():
            words = _words(group, "memory.stat")
            stat = dict(zip(words[::2], words[1::2], strict=False))
            # Cached files, a checkpoint just read for one, count as used but give way on demand.
            cached = sum(
                int(stat.get(f"total_{kind}", stat.get(kind, 0)))
                for kind in ("active_file", "inactive_file")
            )
            limits.append(int(limit[0]) - int(used[0]) + cached)
    return max(0, min(limits))


def peak_memory() -> int:
    """The most bytes that this process has had resident."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset
    # On Linux, getrusage would count the parent's peak from before this process began.
    if peak := re.search(r"VmHWM:\s*(\d+) kB", _read(Path("/proc/self/status"))):
        return int(peak[1]) * 1024
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss  # bytes, on macOS


def processor_name() -> str:
    name = re.search(r"model name\s*: (.*)", _read(Path("/proc/cpuinfo")))
    return name[1] if name else platform.processor() or platform.machine()


def _control_groups(controller: str) -> Iterator[Path]:
    """The folders of our Linux control group and its ancestors, in cgroup v2 or v1."""
    for line in _read(CGROUP_MEMBERSHIP).splitlines():
        _, controllers, path = line.split(":", 2)
        if not controllers or controller in controllers.split(","):
            root = CGROUP_ROOT / controller if controllers else CGROUP_ROOT
            group = Path(path.lstrip("/"))
            yield from (root / folder for folder in (group, *group.parents))


def _words(folder: Path, *names: str) -> list[str]:
    return [word for name in names for word in _read(folder / name).split()]


def _read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""
