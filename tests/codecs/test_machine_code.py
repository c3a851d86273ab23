"""What NVRTC makes of the decoders, which no emulation shows."""

import re

import pytest

from vppacc._kernel import kernel_beside
from vppacc.codecs import lz4, zstd

EXPANDERS = [kernel_beside(lz4.__file__, "decompress.cu", "lz4_decompress")] + [
    kernel_beside(zstd.__file__, "expand_blocks.cu", f"zstd_expand_blocks<{threads}>")
    for threads in (32, 256, 1024)
]
OTHERS = [
    kernel_beside(zstd.__file__, f"{name}.cu", f"zstd_{name}")
    for name in ("list_blocks", "decode_blocks")
]


def compiled(kernel, architecture):
    """The compiler's log, and the PTX."""
    pytest.importorskip("cupy")
    from cupy_backends.cuda.libs import nvrtc

    if architecture not in nvrtc.getSupportedArchs():
        pytest.skip("this NVRTC has dropped it")
    program = nvrtc.createProgram(kernel.source, "kernel.cu", [], [])
    try:
        nvrtc.addNameExpression(program, kernel.name)
        options = [*kernel.options, f"-arch=sm_{architecture}", "--ptxas-options=-v"]
        nvrtc.compileProgram(program, options)
        return nvrtc.getProgramLog(program), nvrtc.getPTX(program).decode()
    finally:
        nvrtc.destroyProgram(program)


@pytest.mark.parametrize("architecture", [70, 75, 80, 86, 89, 90])
def test_no_kernel_spills_registers(architecture):
    for kernel in EXPANDERS + OTHERS:
        log, _ = compiled(kernel, architecture)
        assert set(re.findall(r"(\d+) bytes spill", log)) == {"0"}, log


@pytest.mark.parametrize("kernel", EXPANDERS, ids=repr)
def test_matches_are_not_read_through_the_read_only_cache(kernel):
    _, ptx = compiled(kernel, 90)
    assert "ld.global.u8" in ptx and "ld.global.nc.u8" not in ptx
