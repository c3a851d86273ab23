"""Runs the host's C++ compiler."""

from __future__ import annotations

import contextlib
import os
import re
import shlex
import subprocess
import tempfile
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from vppacc._errors import CompileError

_MAX_LOG_LINES = 60
_MAKE_WORD = re.compile(r"(?:\\[ #]|[^\s])+")


@contextlib.contextmanager
def build(
    compiler: str,
    files: Mapping[str, str],
    flags: Sequence[str],
    link_flags: Sequence[str],
    include: Path,
) -> Iterator[tuple[Path, list[Path]]]:
    """Yield a temporary shared library, and the user's headers that went into it."""
    with tempfile.TemporaryDirectory(prefix="vppacc-") as scratch:
        folder = Path(scratch)
        for name, text in files.items():
            (folder / name).write_text(text, encoding="utf-8")
        main = next(iter(files))
        # Two steps, so that a flag can instrument the code without linking its runtime.
        compile_step = ["-c", *flags, "-isystem", str(include), "-MMD", main, "-o", "unit.o"]
        _run(compiler, compile_step, folder)
        _run(compiler, ["-shared", "unit.o", *link_flags, "-o", "unit.so"], folder)
        yield folder / "unit.so", _headers(folder / "unit.d")


def _run(compiler: str, arguments: Sequence[str], folder: Path) -> None:
    # A preloaded sanitizer is meant for this process, not for the compiler.
    environment = {name: value for name, value in os.environ.items() if name != "LD_PRELOAD"}
    try:
        done = subprocess.run(
            [*shlex.split(compiler), *arguments],
            cwd=folder,
            env=environment,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            errors="replace",
        )
    except OSError as error:
        raise CompileError(
            f"kernels need a C++ compiler on this device, and {compiler!r} cannot be run: "
            f"{error.strerror}. Install g++, or set CXX to a compiler."
        ) from None
    if done.returncode:
        log = "\n".join(done.stderr.splitlines()[:_MAX_LOG_LINES])
        raise CompileError(f"the kernel does not compile for the host:\n{log}")


def _headers(rule: Path) -> list[Path]:
    """The absolute paths in a Makefile rule. The relative ones are the build's own files."""
    words = _MAKE_WORD.findall(os.fsdecode(rule.read_bytes()))
    names = (re.sub(r"\\([ #])", r"\1", word).replace("$$", "$") for word in words)
    return [Path(name) for name in names if os.path.isabs(name)]
