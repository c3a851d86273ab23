"""The limits of control groups, read from a made-up root folder."""

import pytest

from vppacc._backends import machine

MEMINFO = "MemTotal: 9000 kB\nMemAvailable: 4000 kB\nSwapFree: 96 kB\n"
V1 = ("5:cpu:/elsewhere\n4:blkio,memory:{}\n", "sys/fs/cgroup/memory", "memory.limit_in_bytes")
V2 = ("0::{}\n", "sys/fs/cgroup", "memory.max")
USAGE = {
    "memory.current": "700\n",
    "memory.usage_in_bytes": "700\n",
    "memory.stat": "anon 1\ninactive_file 50\ntotal_inactive_file 50\n",
}


@pytest.fixture
def write(tmp_path, monkeypatch):
    def write(folder, files):
        (tmp_path / folder).mkdir(parents=True, exist_ok=True)
        for name, text in files.items():
            (tmp_path / folder / name).write_text(text)

    write("proc", {"meminfo": MEMINFO})
    monkeypatch.setattr(machine, "_ROOT", str(tmp_path))
    monkeypatch.setattr(machine, "_limiting_groups", machine._limiting_groups.__wrapped__)
    return write


@pytest.mark.parametrize(("membership", "mount", "limit_file"), [V1, V2], ids=["v1", "v2"])
@pytest.mark.parametrize(
    ("own", "limited"), [("/a/b", "/a/b"), ("/a/b", "/a"), ("/a", ""), ("/", "")]
)
def test_any_enclosing_group_limits_us(write, membership, mount, limit_file, own, limited):
    write("proc/self", {"cgroup": membership.format(own)})
    write(mount + own, {limit_file: "max\n"})
    write(mount + limited, {limit_file: "1000\n", **USAGE})
    assert (machine.total_memory(), machine.spare_memory()) == (1000, 350)


def test_without_groups_the_machine_is_the_limit(write):
    assert (machine.total_memory(), machine.spare_memory()) == (machine._PHYSICAL, 4096 << 10)
