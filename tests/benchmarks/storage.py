"""Reading a file that is not cached: `p2p` against fio, and on a GPU against `h2c`."""

import json
import os
import shutil
import statistics
import subprocess
import time

import numpy as np

import vppacc as vpp
from tests.benchmarks.harness import Figure, Unavailable, benchmark
from vppacc._files.moving import PIECE
from vppacc._runtime.pipeline import _MOST_READERS

BATCH = 4 * PIECE


class Reader(vpp.VPP_ACC):
    def kernel(self, data):
        """The bytes only have to arrive."""

    def read(self, path, pool, header_bytes=0):
        size = path.stat().st_size - header_bytes

        def send(offset):
            count = min(BATCH, size - offset)
            self.compute(self.file_buf(pool, path, count, offset, header_bytes=header_bytes))

        self.send_each(range(0, size, BATCH), send)
        self.receive_all()
        self.join()
        assert self.stats().bytes_read == size

    def direct_pool(self, path):
        pool = self.create_bufpool(vpp.input, vpp.p2p, require_route="direct")
        try:
            self.read(path, pool)
        except OSError as error:
            raise Unavailable(f"{error}; set TMPDIR to a folder on a disk") from None
        return pool


def make_file(bench, size):
    path = bench.folder / "noise.bin"
    noise = np.random.default_rng(0).bytes(PIECE)
    with path.open("wb") as file:
        for _ in range(size // PIECE):
            file.write(noise)
        os.fsync(file.fileno())
    return path


def evict(path):
    with path.open("rb") as file:
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def fio_seconds(path):
    """By fio's own clock, which leaves out its start-up.

    Its buffers get huge pages like ours. Without them it is several times slower on some disks.
    """
    env = os.environ | {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
    options = {"name": "peer", "filename": path.name, "rw": "read", "direct": 1, "bs": PIECE}
    options |= {"ioengine": "libaio", "iodepth": _MOST_READERS, "output-format": "json"}
    command = ["fio", *(f"--{name}={value}" for name, value in options.items())]
    report = subprocess.check_output(command, cwd=path.parent, env=env)
    read = json.loads(report)["jobs"][0]["read"]
    return read["io_bytes"] / read["bw_bytes"]


@benchmark
def p2p_against_fio(bench):
    if not shutil.which("fio"):
        raise Unavailable("needs fio")
    size = bench.size(2 << 30, 2 * PIECE)
    path = make_file(bench, size)
    evict(path)
    with Reader("cpu") as acc:
        pool = acc.direct_pool(path)

        def seconds(header_bytes):
            start = time.perf_counter()
            acc.read(path, pool, header_bytes)
            return time.perf_counter() - start

        turns = [(fio_seconds(path), seconds(0), seconds(128)) for _ in range(bench.size(5, 1))]
    fio, aligned, shifted = map(statistics.median, zip(*turns, strict=True))
    setting = f"blocks of {PIECE >> 20} MiB, {_MOST_READERS} in flight"
    speeds = f"{size / aligned / 1e9:.2f} against {size / fio / 1e9:.2f} GB/s; {setting}"
    yield Figure("p2p against fio", fio / aligned, at_least=0.9, detail=speeds)
    yield Figure("the same after a header of 128 bytes", fio / shifted)


@benchmark(gpu=True)
def p2p_against_h2c(bench):
    size = bench.size(4 << 30, PIECE)
    path = make_file(bench, size)
    with Reader("cuda") as acc:
        h2c, p2p = (acc.create_bufpool(vpp.input, mode) for mode in (vpp.h2c, vpp.p2p))
        seconds = bench.race(
            rounds=3,
            before=lambda: evict(path),
            h2c=lambda: acc.read(path, h2c),
            p2p=lambda: acc.read(path, p2p),
        )
        routes = acc.stats().routes
    speeds = " against ".join(f"{size / seconds[mode] / 1e9:.2f}" for mode in ("p2p", "h2c"))
    detail = f"{speeds} GB/s; p2p took the {max(routes, key=routes.get)} route"
    yield Figure("p2p against h2c, uncached", seconds["h2c"] / seconds["p2p"], detail=detail)
