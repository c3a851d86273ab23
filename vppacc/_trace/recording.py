"""Starting a trace: for a block with `vpp.trace`, or for a process with `VPPACC_TRACE`."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from vppacc._errors import UsageError, add_note

_OWNER = "_VPPACC_TRACE_OWNER"
"""Tells descendants, which inherit `VPPACC_TRACE`, whose file it names."""

_started: dict[tuple[int, str], object] = {}


@contextlib.contextmanager
def trace(path: str | os.PathLike[str]) -> Iterator[None]:
    """Record what this process's accelerators do during a `with` block.

    The file is Chrome trace JSON, for Perfetto or `draw_trace`. It is written as the block runs,
    and is complete however the block ends. Setting `VPPACC_TRACE=path` traces a whole program.

    Args:
        path: The file to write. One that exists is replaced.

    Raises:
        OSError: The file cannot be opened or written.
        UsageError: Another trace is writing to the same file.

    Example::

        with vpp.trace("run.json"), MyAccelerator() as acc:
            results = list(acc.map(batches))
    """
    from vppacc._trace.writer import Writer  # keeps `import vppacc` quick

    writer = Writer(os.fspath(path))
    try:
        yield
    except BaseException as error:
        try:
            writer.close()
        except OSError as trouble:
            add_note(error, f"The trace is incomplete: {trouble}")
        raise
    writer.close()


def follow_environment() -> None:
    """Trace the rest of this process, if `VPPACC_TRACE` asks for that and it has not begun."""
    if not (path := os.environ.get("VPPACC_TRACE")):
        return
    key, token = (os.getpid(), path), object()
    if _started.setdefault(key, token) is not token:
        return
    try:
        _trace_until_exit(path)
    except OSError as error:
        del _started[key]
        error.add_note("VPPACC_TRACE names that file. Correct it, or unset it.")
        raise


def _trace_until_exit(path: str) -> None:
    from multiprocessing.util import Finalize

    from vppacc._trace.writer import Writer

    stem, extension = os.path.splitext(path)
    own_path = f"{stem}.{os.getpid()}{extension}"
    try:
        writer = Writer(path if _claim(path) else own_path)
    except UsageError:  # a sibling process has the file, as happens under mpirun or torchrun
        writer = Writer(own_path)
    Finalize(None, writer.close, exitpriority=0)  # forked workers leave without `atexit`


def _claim(path: str) -> bool:
    """Whether the path is this process's, rather than an ancestor's."""
    pid, _, claimed = os.environ.get(_OWNER, "").partition(":")
    if claimed == path:
        return pid == str(os.getpid())
    os.environ[_OWNER] = f"{os.getpid()}:{path}"
    return True


# Claim the path at import, because a child process may make an accelerator before this one does.
if os.environ.get("VPPACC_TRACE"):
    _claim(os.environ["VPPACC_TRACE"])
