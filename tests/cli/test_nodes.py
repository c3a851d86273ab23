"""An output that is not a regular file is written to, and otherwise left exactly as it was.

Every node here is the test's own: run as root, a fault would destroy a shared one.
"""

import contextlib
import errno
import os
import select
import socket
import stat
import tty
from functools import partial
from pathlib import Path

import pytest

import vppacc as vpp
from tests.cli.kit import only_line
from vppacc._cli import main
from vppacc.filters import lz4

SOURCE_TIME_NS = 10**18
forced_or_not = pytest.mark.parametrize("force", [[], ["-f"]], ids=["", "-f"])


class Node:
    def __init__(self, path, other_end=None):
        self.path = path
        self._other_end = other_end
        self._before = self._facts()

    def _facts(self):
        status = os.lstat(self.path)
        # The kernel itself stamps a pipe or a terminal that is written to.
        times = () if self._other_end else (status.st_mtime_ns, status.st_ctime_ns)
        owner = status.st_uid, status.st_gid
        return status.st_ino, status.st_mode, status.st_rdev, status.st_nlink, owner, times

    def check(self, received=b""):
        assert self._facts() == self._before
        assert os.lstat(self.path).st_mtime_ns != SOURCE_TIME_NS
        assert not list(Path().glob(".*"))
        arrived = b""
        while self._other_end and len(arrived) < len(received):
            assert select.select([self._other_end], [], [], 60)[0]
            arrived += os.read(self._other_end, len(received) - len(arrived))
        assert not self._other_end or arrived == received


def make_null_device(name):
    try:
        os.mknod(name, stat.S_IFCHR | 0o622, os.makedev(1, 3))
        os.close(os.open(name, os.O_WRONLY))
    except PermissionError:
        pytest.skip("needs the right to make a device node")


@pytest.fixture(params=["fifo", "terminal", "null"])
def node(request, job):
    """Also named `link`. The input has a mode and times that a regular output would take on."""
    os.chmod("in", 0o751)
    os.utime("in", ns=(SOURCE_TIME_NS, SOURCE_TIME_NS))
    path, ends = "node", [None]
    if request.param == "fifo":
        os.mkfifo(path, 0o622)
        ends = [os.open(path, os.O_RDWR)]
    elif request.param == "terminal":
        ends = os.openpty()
        tty.setraw(ends[1])
        path = os.ttyname(ends[1])
    else:
        make_null_device(path)
    os.symlink(path, "link")
    yield Node(path, ends[0])
    assert os.readlink("link") == path
    for end in filter(None, ends):
        os.close(end)


@forced_or_not
@pytest.mark.parametrize("mode", ["h2c", "p2p"])
def test_a_node_gets_the_data(job, node, force, mode):
    for name in (node.path, "link"):
        assert main([job.command, "in", "-o", name, "--mode", mode, *force]) == 0
        node.check(job.result)


@forced_or_not
@pytest.mark.parametrize(
    ("error", "status"), [(OSError(errno.EIO, "Input/output error"), 1), (KeyboardInterrupt, None)]
)
def test_a_node_outlives_a_failure(job, node, force, error, status, monkeypatch):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(vpp.VPP_ACC, "compute", fail)
    for name in (node.path, "link"):
        with contextlib.nullcontext() if status else pytest.raises(KeyboardInterrupt):
            assert main([job.command, "in", "-o", name, *force]) == status
        node.check()


@forced_or_not
def test_a_node_takes_a_trace(job, node, force, monkeypatch):
    monkeypatch.setattr("vppacc._trace.writer.Writer._take", lambda *_: None)  # nobody drains it
    assert main([job.command, "in", "-o", "out", "--trace", "link", *force]) == 0
    node.check(b'{"displayTimeUnit"')


@forced_or_not
@pytest.mark.parametrize("kind", ["socket", "folder"])
def test_what_cannot_be_written_is_refused_and_stays(job, kind, force, capsys):
    if kind == "socket":
        with socket.socket(socket.AF_UNIX) as server:
            server.bind("node")
    else:
        os.mkdir("node")
    node = Node("node")
    assert main([job.command, "in", "-o", "node", *force]) == 1
    assert only_line(capsys).startswith("node: ")
    node.check()


only_lz4 = pytest.mark.parametrize("job", ["compress", "decompress"], indirect=True)


@pytest.fixture(scope="module")
def client():
    pytest.importorskip("distributed")
    from tests.cluster.servers import cluster_in_process

    with cluster_in_process(workers=1) as client:
        yield client


@only_lz4
@forced_or_not
def test_a_node_is_never_sent_to_a_cluster(job, node, force, client, capsys):
    scheduler = f"--scheduler={client.scheduler.address}"
    for name in (node.path, "link"):
        assert main([job.command, "in", "-o", name, scheduler, *force]) == 1
        assert "The workers cannot reach it" in capsys.readouterr().err
        node.check()


@only_lz4
def test_a_link_to_a_descriptor_is_never_sent_to_a_cluster(job, client, capsys):
    with open("log", "wb") as log:
        os.symlink(f"/proc/self/fd/{log.fileno()}", "link")
        assert main([job.command, "in", "-fo", "link", "--scheduler", client.scheduler.address])
    assert "The workers cannot reach it" in capsys.readouterr().err


@only_lz4
def test_a_worker_that_finds_a_node_leaves_it_too(job, node, client):
    from vppacc import cluster
    from vppacc._cli.cluster import _convert

    accelerator = lz4.Compressor if job.command == "compress" else lz4.Decompressor
    unreadable = "/proc/self/mem"  # it opens, and so fails only once the output is open
    names = [("in", node.path), ("in", "link"), (unreadable, node.path), (unreadable, "link")]
    for source, target in names:
        pair = Path(source), Path(target)
        summary = cluster.run(client, accelerator, partial(_convert, mode=vpp.h2c), [pair])
        assert summary.done == (source == "in")
        node.check(job.result if summary.done else b"")
