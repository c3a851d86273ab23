"""Shared libraries from C++ source, cached for each user."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import os
from collections.abc import Mapping, Sequence
from pathlib import Path

from vppacc._errors import CompileError
from vppacc._simt import cache

INCLUDE = Path(__file__).with_name("include")
_FLAGS = (
    "-std=gnu++17",
    "-O3",
    "-march=native",
    "-fPIC",
    "-fvisibility=hidden",
    "-fno-exceptions",
    "-fno-strict-aliasing",
    "-fno-math-errno",
    "-w",
    "-Wno-narrowing",  # an error to GCC, and a warning to NVRTC
    # Some distributions turn on shadow stacks, which fibers would break. x86.s uses the red zone.
    *(["-fcf-protection=none", "-mno-red-zone"] if os.uname().machine == "x86_64" else []),
)
# The lines of /proc/cpuinfo that decide what -march=native means, on x86-64 and on Arm.
_PROCESSOR_FIELDS = ("vendor_id", "cpu family", "model", "flags", "Features", "CPU ")


def load_library(
    files: Mapping[str, str], flags: Sequence[str] = (), link_flags: Sequence[str] = ()
) -> ctypes.CDLL:
    """Build the first of `files`, by name and text, which may include the others."""
    compiler = os.environ.get("CXX") or "c++"
    sanitizer = _sanitizer_flags()
    flags = [*_FLAGS, *sanitizer, *flags]
    link_flags = [*sanitizer, *link_flags]
    key = cache.digest(repr((files, compiler, flags, link_flags, _environment())).encode())
    with contextlib.suppress(OSError):  # a header has gone, or the library does not load
        name = _library_name(key, _recorded_headers(key))
        if cache.read(name):
            return ctypes.CDLL(str(cache.path_of(name)))

    from vppacc._simt import compiler as toolchain  # slow, and not needed on a cache hit

    with toolchain.build(compiler, files, flags, link_flags, INCLUDE) as (library, headers):
        try:
            name = _library_name(key, headers)
            cache.write(name, library.read_bytes())
            if headers:
                cache.write(f"{key}.headers", b"\0".join(map(os.fsencode, headers)))
            return ctypes.CDLL(str(cache.path_of(name)))
        except OSError:  # a read-only or full cache only costs time
            return _load_uncached(library)


def _load_uncached(library: Path) -> ctypes.CDLL:
    try:
        return ctypes.CDLL(str(library))
    except OSError as error:
        raise CompileError(
            f"the kernel compiled, but cannot be loaded: {error}. Define whatever it declares, and "
            "let VPPACC_CACHE_DIR name a folder that may hold programs."
        ) from None


def _recorded_headers(key: str) -> list[Path]:
    """The user's own headers that the last build of this source read."""
    names = cache.read(f"{key}.headers")
    return [Path(os.fsdecode(name)) for name in names.split(b"\0")] if names else []


def _library_name(key: str, headers: Sequence[Path]) -> str:
    version = "-" + cache.digest(*(header.read_bytes() for header in headers)) if headers else ""
    return f"{key}{version}.so"


@functools.cache
def _environment() -> tuple[object, ...]:
    """What a library depends on besides its source. Machines may share a home folder."""
    processor = []
    with open("/proc/cpuinfo") as lines:
        for line in lines:
            if line.isspace():
                break
            if line.startswith(_PROCESSOR_FIELDS):
                processor.append(line)
    prelude = cache.digest(*(header.read_bytes() for header in sorted(INCLUDE.rglob("*.[hs]"))))
    return processor, os.confstr("CS_GNU_LIBC_VERSION"), prelude


@functools.cache
def _sanitizer_flags() -> tuple[str, ...]:
    """Read once, because the runner and every kernel must agree."""
    checks = os.environ.get("VPPACC_SANITIZE")
    if not checks:
        return ()
    flags = (f"-fsanitize={checks}", "-fno-sanitize-recover=all", "-O1", "-g")
    if "address" not in checks.split(","):
        return flags
    if not hasattr(ctypes.CDLL(None), "__asan_init"):
        raise CompileError(
            "VPPACC_SANITIZE asks for AddressSanitizer, which must be loaded before Python. Start "
            'Python with LD_PRELOAD="$(c++ -print-file-name=libasan.so) libstdc++.so.6".'
        )
    # The check for use after return would map a second stack for every CUDA thread.
    return (*flags, "-fno-omit-frame-pointer", "--param=asan-use-after-return=0", "-DSIMT_ASAN")
