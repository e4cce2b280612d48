"""How much memory and how many cores this process may use, cgroup limits included."""

import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

ROOT = Path("/")
WEIGHTS_SUFFIX = ".packed-weights"
MAPPED_WEIGHTS = re.compile(
    rf"^(\w+)-(\w+) r--s \w+ \S+ (\d+) .*{re.escape(WEIGHTS_SUFFIX)}", re.MULTILINE
)


class MemoryFiles(NamedTuple):
    controller: str  # it is also the folder under /sys/fs/cgroup
    limit: str
    usage: str
    reclaimable: tuple[str, ...]  # the lines of memory.stat that count the page cache


CGROUP_V2 = MemoryFiles("", "memory.max", "memory.current", ("inactive_file", "active_file"))
CGROUP_V1 = MemoryFiles(
    "memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)


def available_memory(root: Path = ROOT) -> int:
    kilobytes = read_table(root / "proc/meminfo").get("MemAvailable:")
    if kilobytes:
        available = kilobytes * 1024
    else:
        available = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    for files in CGROUP_V2, CGROUP_V1:
        for group in cgroups(root, files.controller):
            limit = read_numbers(group / files.limit)
            if limit:
                stat = read_table(group / "memory.stat")
                reclaimable = sum(stat.get(name, 0) for name in files.reclaimable)
                used = sum(read_numbers(group / files.usage))
                available = min(available, limit[0] - used + reclaimable)
    return max(0, available - mapped_weight_bytes(root))


def mapped_weight_bytes(root: Path) -> int:
    """Cached weights that an engine has mapped count as page cache, but must stay in memory."""
    sizes = {}
    for maps in root.glob("proc/[0-9]*/maps"):
        for start, stop, inode in MAPPED_WEIGHTS.findall(read(maps)):
            sizes[inode] = int(stop, 16) - int(start, 16)
    return sum(sizes.values())


def available_cores(root: Path = ROOT) -> int:
    """Count physical cores, because a second thread on one adds no arithmetic units."""
    cpus: Iterable[int] = range(os.cpu_count() or 1)
    if hasattr(os, "sched_getaffinity"):
        cpus = os.sched_getaffinity(0)
    siblings = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    count = len({read(root / siblings.format(cpu)) or cpu for cpu in cpus})
    for quota_and_period in cpu_quotas(root):
        if len(quota_and_period) == 2:  # a cgroup with no limit has only a period
            quota, period = quota_and_period
            count = min(count, quota // period)
    return max(1, count)


def cpu_quotas(root: Path) -> Iterator[list[int]]:
    for group in cgroups(root, ""):
        yield read_numbers(group / "cpu.max")
    for group in cgroups(root, "cpu"):
        yield read_numbers(group / "cpu.cfs_quota_us") + read_numbers(group / "cpu.cfs_period_us")


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """Yield this process's cgroup and its ancestors, any of which may hold the tightest limit."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            for each in path, *path.parents:
                yield root / "sys/fs/cgroup" / controller / each


def read(path: Path) -> str:
    try:
        return path.read_text(errors="replace")
    except OSError:
        return ""


def read_numbers(path: Path) -> list[int]:
    """This leaves out "max" and -1, which mean no limit."""
    return [int(word) for word in read(path).split() if word.isdigit()]


def read_table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, read(path).splitlines())}
