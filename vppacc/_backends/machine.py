"""How much memory the machine, and the control groups around this process, have to give."""

from __future__ import annotations

import functools
import mmap
import os
from collections.abc import Iterator

_ROOT = "/"
_PHYSICAL = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE

# For each version of control groups: its mount, and the names of its limit, its usage and what
# of that can be reclaimed.
_V1 = (
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)
_V2 = ("sys/fs/cgroup", "memory.max", "memory.current", ("inactive_file", "active_file"))


def _read(path: str) -> str:
    with open(os.path.join(_ROOT, path)) as file:  # pathlib would slow every start-up
        return file.read()


def _sum(table: str, names: tuple[str, ...]) -> int:
    rows = (line.split() for line in _read(table).splitlines())
    return sum(int(row[1]) for row in rows if row[0] in names)


class _Group:
    def __init__(self, folder: str, limit: int, usage: str, reclaimable: tuple[str, ...]) -> None:
        self.limit = limit
        self._usage = f"{folder}/{usage}"
        self._stat = f"{folder}/memory.stat"
        self._reclaimable = reclaimable

    def headroom(self) -> int:
        return self.limit - int(_read(self._usage)) + _sum(self._stat, self._reclaimable)


def _read_if_allowed(path: str) -> str:
    try:
        return _read(path).strip()
    except OSError:
        return ""


def _groups_around(membership: str) -> Iterator[_Group]:
    _, controllers, name = membership.split(":", 2)
    if controllers and "memory" not in controllers.split(","):
        return
    mount, limit_file, usage, reclaimable = _V1 if controllers else _V2
    # A container may be told its full name, yet have its own group mounted as the root.
    parts = name.rstrip("/").split("/")
    for depth in range(len(parts), 0, -1):
        folder = mount + "/".join(parts[:depth])
        limit = _read_if_allowed(f"{folder}/{limit_file}")
        if limit.isdigit() and int(limit) < _PHYSICAL:
            yield _Group(folder, int(limit), usage, reclaimable)


@functools.cache
def _limiting_groups() -> list[_Group]:
    memberships = _read_if_allowed("proc/self/cgroup").splitlines()
    return [group for line in memberships for group in _groups_around(line)]


def total_memory() -> int:
    """The machine's memory, or the lowest limit of a control group."""
    return min((group.limit for group in _limiting_groups()), default=_PHYSICAL)


def spare_memory() -> int:
    """How many more bytes this process can touch before it is killed."""
    machine = _sum("proc/meminfo", ("MemAvailable:", "SwapFree:")) << 10
    return min([machine, *(group.headroom() for group in _limiting_groups())])
