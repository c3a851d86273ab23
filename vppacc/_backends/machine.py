"""How much memory the machine, and the control groups around this process, have to give."""

from __future__ import annotations

import functools
import mmap
import os
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple


class _Version(NamedTuple):
    """Where one version of control groups keeps its memory figures."""

    mount: str
    limit: str
    usage: str
    reclaimable: tuple[str, ...]


class _Group(NamedTuple):
    folder: Path
    version: _Version
    limit: int

    def headroom(self) -> int:
        usage = int((self.folder / self.version.usage).read_text())
        return self.limit - usage + _sum(self.folder / "memory.stat", self.version.reclaimable)


_ROOT = Path("/")
_V1 = _Version(
    "sys/fs/cgroup/memory",
    "memory.limit_in_bytes",
    "memory.usage_in_bytes",
    ("total_inactive_file", "total_active_file"),
)
_V2 = _Version("sys/fs/cgroup", "memory.max", "memory.current", ("inactive_file", "active_file"))
_PHYSICAL = os.sysconf("SC_PHYS_PAGES") * mmap.PAGESIZE


def _sum(table: Path, names: tuple[str, ...]) -> int:
    rows = (line.split() for line in table.read_text().splitlines())
    return sum(int(row[1]) for row in rows if row[0] in names)


def _enclosing_folders() -> Iterator[tuple[Path, _Version]]:
    membership = _ROOT / "proc/self/cgroup"
    for line in membership.read_text().splitlines() if membership.exists() else ():
        _, controllers, name = line.split(":", 2)
        if not controllers or "memory" in controllers.split(","):
            version = _V1 if controllers else _V2
            group = Path(name.lstrip("/"))
            # A container may be told its full name, yet have its own group mounted as the root.
            for enclosing in (group, *group.parents):
                yield _ROOT / version.mount / enclosing, version


@functools.cache
def _limiting_groups() -> list[_Group]:
    groups = []
    for folder, version in _enclosing_folders():
        if os.access(folder / version.limit, os.R_OK):
            limit = (folder / version.limit).read_text().strip()
            if limit.isdigit() and int(limit) < _PHYSICAL:
                groups.append(_Group(folder, version, int(limit)))
    return groups


def total_memory() -> int:
    """The machine's memory, or the lowest limit of a control group."""
    return min((group.limit for group in _limiting_groups()), default=_PHYSICAL)


def spare_memory() -> int:
    """How many more bytes this process can touch before it is killed."""
    machine = _sum(_ROOT / "proc/meminfo", ("MemAvailable:", "SwapFree:")) << 10
    return min([machine, *(group.headroom() for group in _limiting_groups())])
