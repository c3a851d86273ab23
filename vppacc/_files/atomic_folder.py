"""Output folders that appear under their name only when they are complete.

A folder cannot be nameless, so `kill -9` leaves it behind. It is therefore made within a workshop,
a folder beside the output, whose name the next writer of that output knows and whose lock it takes.
"""

from __future__ import annotations

import contextlib
import ctypes
import errno
import fcntl
import os
import shutil
import stat
from typing import BinaryIO

from vppacc._files.inspecting import probe

_LOCK, _OLD = "lock", "old"
_CURRENT_FOLDER, _EXCHANGE = -100, 2
_CANNOT_EXCHANGE = errno.EINVAL, errno.ENOSYS, errno.EOPNOTSUPP

_libc = ctypes.CDLL(None, use_errno=True)


class Workshop:
    """Both paths are absolute, and lie in one folder."""

    def __init__(self, path: str, output: str) -> None:
        self.path, self._output = path, output
        self._lock: BinaryIO | None = None

    def enter(self) -> None:
        """Make it if need be, and keep other jobs out until `leave`. Raises `BlockingIOError`."""
        lock = f"{self.path}/{_LOCK}"
        while not self._lock:
            with contextlib.suppress(FileExistsError):
                os.mkdir(self.path)
            if os.path.islink(self.path):  # it may lead nowhere, or to what `clear` must not touch
                raise OSError(errno.ELOOP, f"{self.path} is a link, and is in the way. Remove it")
            with contextlib.ExitStack() as stack, contextlib.suppress(FileNotFoundError):
                file = stack.enter_context(open(lock, "ab"))
                self._take(file)
                # Its last holder may have removed it meanwhile.
                if (found := probe(lock)) and os.path.samestat(found, os.fstat(file.fileno())):
                    self._lock = file
                    stack.pop_all()
        self._put_old_back()

    def require_idle(self) -> None:
        """Raises `BlockingIOError` if a job has entered it."""
        with contextlib.suppress(FileNotFoundError), open(f"{self.path}/{_LOCK}", "r+b") as lock:
            self._take(lock)

    def _take(self, lock: BinaryIO) -> None:
        try:
            fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            cause = "Another job is writing this output. Wait for it, or choose another"
            raise BlockingIOError(errno.EAGAIN, cause, self._output) from None
        except OSError:  # the file system has no locks
            pass

    def publish(self, name: str, overwrite: bool) -> None:
        """Make a folder in it the output. What that replaces stays here until `leave`."""
        draft = f"{self.path}/{name}"
        if not (overwrite and (old := probe(self._output))):
            os.rename(draft, self._output)  # which replaces nothing but an empty folder
            return
        if stat.S_ISDIR(old.st_mode):
            with contextlib.suppress(OSError):
                os.chmod(draft, stat.S_IMODE(old.st_mode))
        if not _exchange(draft, self._output):
            os.rename(self._output, f"{self.path}/{_OLD}")
            os.rename(draft, self._output)

    def _put_old_back(self) -> None:
        """Where two names cannot be exchanged, as on NFS, a job may end between two renames."""
        old = f"{self.path}/{_OLD}"
        if os.path.lexists(old) and not os.path.lexists(self._output):
            os.rename(old, self._output)

    def names(self) -> list[str]:
        """What has been put in it, if it exists."""
        return [*{*os.listdir(self.path)} - {_LOCK}] if os.path.lexists(self.path) else []

    def clear(self) -> None:
        """Folders go first, so that a file which says what they are outlasts them."""
        with os.scandir(self.path) as listing:
            entries = sorted(listing, key=lambda entry: not entry.is_dir(follow_symlinks=False))
        for entry in entries:
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path)
            elif entry.name != _LOCK:
                os.unlink(entry.path)

    def leave(self, keep: bool) -> None:
        """It may be repeated. What cannot be removed now is left for the output's next writer."""
        if self._lock and not self._lock.closed:
            with contextlib.suppress(OSError):
                self._put_old_back()
                if not keep:
                    self.clear()
                    os.unlink(f"{self.path}/{_LOCK}")
            self._lock.close()  # first, since NFS keeps a file for as long as it is open
        with contextlib.suppress(OSError):
            os.rmdir(self.path)  # if it is empty


def _exchange(one: str, other: str) -> bool:
    """Returns false if the file system, or the C library, cannot."""
    if not hasattr(_libc, "renameat2"):
        return False
    paths = _CURRENT_FOLDER, os.fsencode(one), _CURRENT_FOLDER, os.fsencode(other)
    if _libc.renameat2(*paths, _EXCHANGE) == 0:
        return True
    if (code := ctypes.get_errno()) in _CANNOT_EXCHANGE:
        return False
    raise OSError(code, os.strerror(code), other)
