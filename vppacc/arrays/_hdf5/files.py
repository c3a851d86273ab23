"""HDF5 files that are known by their paths, and are open only while h5py is needed."""

from __future__ import annotations

import contextlib
import errno
import os
import re
import threading
from collections.abc import Iterator
from typing import Any

import h5py

import vppacc as vpp
from vppacc._files.inspecting import absolute, inodes_open_for_writing
from vppacc._files.routes import Routing
from vppacc._files.versions import KnownFile, Version, stale, version_of
from vppacc.arrays import _h5py_lock
from vppacc.arrays._handle import Handle


class PathHandle(Handle):
    """A dataset whose file is opened when a turn first asks for it, and closed with that turn.

    Outside a turn, its `array` is `None`.
    """

    def __init__(self, dataset: h5py.Dataset, file: KnownFile) -> None:
        super().__init__(dataset)
        self.file, self._name = file, dataset.name
        own = self.whereabouts.own._replace(path=file.path, name=file.name)
        self.whereabouts = self.whereabouts._replace(own=own)
        self._holder = []
        self._turns: dict[int, _Turn] = {}
        """By their threads, since the main one does not hold h5py's lock throughout."""

    @property
    def array(self) -> Any:
        if (turn := self._turns.get(threading.get_ident())) is None:
            return None
        if turn.dataset is None:
            turn.dataset = turn.enter_context(opened(self.file))[self._name]
        return turn.dataset

    @contextlib.contextmanager
    def turn(self, dataset: h5py.Dataset | None = None) -> Iterator[None]:
        """A caller who has the dataset open may lend it."""
        if (thread := threading.get_ident()) in self._turns:
            yield
            return
        with _h5py_lock.held(), _unchanged(self.file), _Turn() as turn:
            try:
                turn.dataset, self._turns[thread] = dataset, turn
                yield
            finally:
                turn.dataset = None  # freeing it takes the lock
                self._turns.pop(thread, None)

    def _mind_its_release(self) -> None:
        """It keeps nothing of h5py's."""


class _Turn(contextlib.ExitStack):
    dataset: Any = None


@contextlib.contextmanager
def first_opened(path: str, routing: Routing) -> Iterator[tuple[h5py.File, KnownFile]]:
    """The file, and what it must still be whenever it is opened again."""
    known = KnownFile(absolute(path), path, Version.of(os.stat(path)), routing=routing)
    with _h5py_lock.held(), opened(known) as file:
        # If this program writes the file through h5py, then HDF5 shows us all that it writes.
        known = known._replace(may_be_written=file.mode != "r")
        # Any other writer may keep some back, and where locks are turned off HDF5 does not see it.
        if not known.may_be_written and known.version.inode in inodes_open_for_writing():
            raise _being_written(path)
        with _unchanged(known):
            try:
                yield file, known
            except (KeyError, OSError, RuntimeError) as error:  # h5py has no error of its own
                if getattr(error, "errno", None) or isinstance(error, vpp.Error):
                    raise
                raise _damaged(path, error) from error


@contextlib.contextmanager
def opened(file: KnownFile) -> Iterator[h5py.File]:
    # If the program has the file open already, HDF5 insists on the same choice of locking.
    for locking in None, False, True, "best-effort":
        try:
            found = h5py.File(file.path, "r", locking=locking)
        except OSError as error:
            if "don't match" not in str(error) or locking == "best-effort":
                raise _explained(error, file.name) from error
        else:
            with found:
                yield found
            return


def _explained(error: OSError, name: str) -> Exception:
    if error.errno == errno.EAGAIN or re.search("already open for write|SWMR .* flag", str(error)):
        return _being_written(name)
    if error.errno:
        return OSError(error.errno, os.strerror(error.errno), name)
    return _damaged(name, error)


def _being_written(name: str) -> OSError:
    cause = (
        "The file is open for writing, or its writer has crashed. Close it first, or pass the "
        "dataset or the variable itself, which for SWMR is h5py.File(path, swmr=True)[name]"
    )
    return BlockingIOError(errno.EAGAIN, cause, name)


def _damaged(name: str, error: Exception) -> ValueError:
    return ValueError(f"{name}: cut short or damaged ({error}). Get a new copy.")


@contextlib.contextmanager
def _unchanged(file: KnownFile) -> Iterator[None]:
    """A change also takes the place of an error that it caused."""
    _require_unchanged(file)
    try:
        yield
    finally:
        _require_unchanged(file)


def _require_unchanged(file: KnownFile) -> None:
    found = version_of(file.path)
    is_same_file = found is not None and found.inode == file.version.inode
    if found != file.version and not (file.may_be_written and is_same_file):
        raise OSError(errno.ESTALE, stale().strerror, file.name)
