"""A trace's file, and the thread that streams events into it."""

from __future__ import annotations

import contextlib
import fcntl
import os
import stat
import threading
import warnings
from collections import deque

from vppacc._errors import UsageError
from vppacc._trace.events import Encoder
from vppacc._trace.records import Record, listeners

_HEAD = b'{"displayTimeUnit":"ms","traceEvents":['
_TAIL = b"\n]}\n"
_PERIOD_S = 0.1
_MOST_PENDING = 250_000  # some 50 MB, and a second of the very fastest pipeline

_open: set[Writer] = set()


class Writer:
    """Listens from now until `close`. A regular file is whole JSON after every write."""

    def __init__(self, path: str) -> None:
        self._path = path
        self._fd = os.open(path, os.O_WRONLY | os.O_CREAT, 0o666)
        self._regular = stat.S_ISREG(os.fstat(self._fd).st_mode)
        self._encoder = Encoder()
        self._pending: deque[Record] = deque()
        self._separator = "\n"
        self._dropped = 0
        self._error: OSError | None = None
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._serve, name="vppacc-trace", daemon=True)
        try:
            if self._regular:
                self._claim()
            self._append(_HEAD)
            self._thread.start()
        except BaseException:
            os.close(self._fd)
            raise
        _open.add(self)
        listeners.append(self._take)

    def close(self) -> None:
        """Write what is left, and raise the error that cut the trace short, if one did."""
        if self not in _open:
            return
        self._stop_listening()
        self._closing.set()
        self._thread.join()
        if self._error:
            raise OSError(self._error.errno, self._error.strerror, self._path)
        if self._dropped:
            warnings.warn(
                f"The trace {self._path!r} lacks {self._dropped:,} events, which came faster "
                "than it could take them. Write it to a faster disk.",
                RuntimeWarning,
                stacklevel=2,
            )

    def disown(self) -> None:
        """In a forked child: leave the file to the parent."""
        self._stop_listening()
        os.close(self._fd)

    def _stop_listening(self) -> None:
        _open.remove(self)
        listeners.remove(self._take)

    def _claim(self) -> None:
        try:
            fcntl.flock(self._fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(
                f"Another trace is being written to {self._path!r}. Choose another path."
            ) from None
        except OSError:
            pass  # some cluster file systems have no locks
        if os.fstat(self._fd).st_size:  # ext4 writes a truncated file out when it is closed
            os.ftruncate(self._fd, 0)

    def _take(self, record: Record) -> None:
        """Never waits: the caller may hold a run's lock, and a stalled disk must not stop it."""
        if len(self._pending) < _MOST_PENDING:
            self._pending.append(record)
        else:
            self._dropped += 1

    def _serve(self) -> None:
        try:
            while not self._closing.wait(_PERIOD_S):
                self._flush()
            self._flush()
            if not self._regular:
                self._write(_TAIL)
        except OSError as error:
            self._error = error
        finally:
            self._closing.wait()  # until then a fork expects the descriptor to be this file's
            os.close(self._fd)

    def _flush(self) -> None:
        if records := [self._pending.popleft() for _ in range(len(self._pending))]:
            text = self._separator + ",\n".join(self._encoder.encode(records))
            self._append(text.encode())
            self._separator = ",\n"

    def _append(self, data: bytes) -> None:
        if not self._regular:
            self._write(data)
            return
        before = os.lseek(self._fd, 0, os.SEEK_CUR)
        try:
            self._write(data + _TAIL)
        except OSError:
            with contextlib.suppress(OSError):  # a full disk: keep what was whole
                os.ftruncate(self._fd, before)
                os.pwrite(self._fd, _TAIL, before)
            raise
        os.lseek(self._fd, -len(_TAIL), os.SEEK_CUR)

    def _write(self, data: bytes) -> None:
        rest = memoryview(data)
        while rest:
            rest = rest[os.write(self._fd, rest) :]


def _disown_all() -> None:
    for writer in list(_open):
        writer.disown()


os.register_at_fork(after_in_child=_disown_all)
