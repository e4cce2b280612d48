"""How much memory and how many cores this process may use, cgroup limits included."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

ROOT = Path("/")
# For cgroups v2 and v1: the mount, the limit, the usage, and the part of it that is reclaimable.
MEMORY_FILES = [
    ("", "memory.max", "memory.current", ("inactive_file", "active_file")),
    (
        "memory",
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ("total_inactive_file", "total_active_file"),
    ),
]


def available_memory(root: Path = ROOT) -> int:
    kilobytes = read_table(root / "proc/meminfo").get("MemAvailable:")
    amounts = [
        kilobytes * 1024 if kilobytes else os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    ]
    for controller, limit_file, usage_file, reclaimable in MEMORY_FILES:
        for group in cgroups(root, controller):
            if limit := read_numbers(group / limit_file):
                stat = read_table(group / "memory.stat")
                used = sum(read_numbers(group / usage_file))
                amounts.append(limit[0] - used + sum(stat.get(name, 0) for name in reclaimable))
    return max(0, min(amounts))


def available_cores(root: Path = ROOT) -> int:
    """Physical cores: a second thread on one adds no arithmetic units."""
    cpus = (
        os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    )
    topology = "sys/devices/system/cpu/cpu{}/topology/thread_siblings_list"
    counts = [len({read(root / topology.format(cpu)) or cpu for cpu in cpus})]
    quotas = [read_numbers(group / "cpu.max") for group in cgroups(root, "")] + [
        read_numbers(group / "cpu.cfs_quota_us") + read_numbers(group / "cpu.cfs_period_us")
        for group in cgroups(root, "cpu")
    ]
    counts += [math.floor(quota[0] / quota[1]) for quota in quotas if len(quota) == 2]
    return max(1, min(counts))


def cgroups(root: Path, controller: str) -> Iterator[Path]:
    """This process's cgroup and its ancestors, any of which may hold the tightest limit."""
    for line in read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controller in controllers.split(","):
            path = Path(name.lstrip("/"))
            yield from (
                root / "sys/fs/cgroup" / controller / each for each in (path, *path.parents)
            )


def read(path: Path) -> str:
    try:
        return path.read_text()
    except OSError:
        return ""


def read_numbers(path: Path) -> list[int]:
    """Leaves out "max" and -1, which mean no limit."""
    return [int(word) for word in read(path).split() if word.isdigit()]


def read_table(path: Path) -> dict[str, int]:
    return {words[0]: int(words[1]) for words in map(str.split, read(path).splitlines())}
