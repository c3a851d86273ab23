"""A user's subclass passes `mypy --strict`, which also finds the mistakes in it."""

import pytest

from tests.support import ROOT, run_python

# Strict mode reports an ignore that is not needed, so each one marks an error that must be found.
PROGRAM = """
import concurrent.futures
from pathlib import Path
from typing import assert_type

import numpy as np
from numpy.typing import NDArray

import vppacc as vpp


class Scale(vpp.VPP_ACC):
    NCU = 2

    def __init__(self, factor: int, device: str | vpp.Device | None = None) -> None:
        super().__init__(device, depth=4)
        self.factor = factor

    def setup(self) -> list[int]:
        return []

    def kernel(self, src: NDArray[np.int32], dst: NDArray[np.int32], *, shift: int = 0) -> int:
        self.xp.multiply(src, self.factor, out=dst)
        self.state.append(self.stream.ptr + self.device.index)
        return shift


class Zeros(vpp.Loadable):
    @property
    def nbytes(self) -> int:
        return 4

    def load(self, memory: NDArray[np.uint8]) -> None:
        memory[:] = 0


async def serve() -> None:
    async with Scale(2) as acc:
        print(await acc.submit(Zeros()), *vpp.prefetch([Zeros()], acc.device, depth=1))


with Scale(3) as acc:
    assert_type(acc, Scale)
    src_pool = acc.create_bufpool(vpp.input, vpp.h2c, dtype=np.int32)
    dst_pool = acc.create_bufpool(vpp.output, dtype="int32", capacity=8)

    def send(path: Path) -> None:
        src = acc.file_buf(src_pool, path)
        dst: vpp.Buffer = acc.alloc_buf(dst_pool, src.shape)
        dst[...] = 0

        def sync() -> None:
            acc.sync_output(dst[:1]).get()
            acc.sync_output_to_file(dst, "kept.bin", dst[0], append=True).result()

        acc.custom_sync_outputs(sync)
        concurrent.futures.wait([acc.compute(src, dst, shift=len(np.asarray(dst)))])

    acc.send_each([Path("a.bin")], send)
    acc.receive_all(lambda: print(acc.get_handle(), acc.get_buf(dst_pool).sum()))
    acc.join(timeout=1)
    assert_type(acc.stats().bytes_to_device, int)
    print(acc.submit(np.zeros(3)).result(), *acc.map([np.zeros(3)], shift=1), acc.states())

    acc.create_bufpool("input")  # type: ignore[arg-type]
    acc.alloc_buf(dst_pool, 1.5)  # type: ignore[arg-type]
    acc.send_while(send)  # type: ignore[arg-type]
    acc.send_each([1, 2], send)  # type: ignore[arg-type]
    acc.recieve_all()  # type: ignore[attr-defined]
"""


def test_a_subclass_passes_strict_mypy(tmp_path):
    pytest.importorskip("mypy")
    (tmp_path / "program.py").write_text(PROGRAM)
    # As for an installed package, the library's own files are read but not judged.
    options = ["--strict", "--follow-imports=silent", "--cache-dir", ROOT / ".mypy_cache/user"]
    done = run_python("-m", "mypy", *options, tmp_path / "program.py", cwd=ROOT, check=False)
    assert done.stdout.startswith("Success"), done.stdout + done.stderr
