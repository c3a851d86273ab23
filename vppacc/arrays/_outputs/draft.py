"""A new Zarr array until it has its name, and what lets a later call go on with it.

A draft that can be resumed lies in a Zarr group, whose attributes say which job it belongs to.
Every chunk is written, even one of fill values, so the files themselves say what is done.
"""

from __future__ import annotations

import contextlib
import errno
import os
from collections.abc import Iterator, Mapping
from typing import Any

import zarr

from vppacc._files.atomic_folder import Workshop
from vppacc._files.inspecting import probe
from vppacc.arrays._places import has_zarr_metadata
from vppacc.arrays._zarr.writing import TEMPORARY

_JOB, _COMPLETE = "job", "inode of the complete array"


def store_at(folder: str) -> Any:
    """zarr would take a path with "::" in it for a chain of URLs."""
    return zarr.storage.LocalStore(folder)


class Draft:
    """`drafted` makes one.

    Args:
        job: For a job that can be resumed: a digest of each thing that must stay the same.
    """

    def __init__(self, name: str, overwrite: bool, job: Mapping[str, str] | None) -> None:
        self.name, self._overwrite, self._job = name, overwrite, job
        self._output = os.path.realpath(name)
        parent, own = os.path.split(self._output)
        # A call without `resume` must not remove hours of work, so it has a workshop of its own.
        lasting, passing = f"{self._output}.unfinished", f"{parent}/.{own}.tmp"
        workshop, other = (lasting, passing) if job else (passing, lasting)
        self._workshop, self._other = (
            Workshop(workshop, self._output),
            Workshop(other, self._output),
        )
        # Without locks, a job whose draft another has removed must not go on in the other's.
        self._within = "array" if job else os.urandom(8).hex()
        self.folder = f"{workshop}/{self._within}"
        self.is_published: bool = False
        self._is_begun_anew = False

    def open(self) -> None:
        if self._job and not self._is_ours():
            cause = "Unfinished work is kept under this name, but this is something else. Move it"
            raise FileExistsError(errno.EEXIST, cause, self._workshop.path)
        try:
            self._other.require_idle()
            self._workshop.enter()
        except OSError as error:
            raise OSError(error.errno, error.strerror, self.name) from None
        if not (self._job and self._take_up(self._job)):
            self._workshop.clear()
            self._is_begun_anew = True
            if self._job:
                zarr.create_group(store_at(self._workshop.path), attributes={_JOB: dict(self._job)})
        if not self.is_published:
            self._require_room()
            self.sweep()

    def _record(self) -> dict[str, Any]:
        try:
            return dict(zarr.open_group(store_at(self._workshop.path), mode="r").attrs)
        except (FileNotFoundError, ValueError):
            return {}

    def _is_ours(self) -> bool:
        """The record is the first thing to be made in a workshop, and the last to go."""
        return _JOB in self._record() or all(n.endswith(TEMPORARY) for n in self._workshop.names())

    def _take_up(self, job: Mapping[str, str]) -> bool:
        """Go on from what an earlier call has left. Returns false if there is no such work."""
        record = self._record()
        if inode := record.get(_COMPLETE):
            # The job ended while it changed names, so what lies here may be the old output.
            output, own = (getattr(probe(at), "st_ino", 0) for at in (self._output, self.folder))
            self.is_published = bool(output == inode and record[_JOB] == job)
            if own != inode:
                return self.is_published
        if not self._has_chunks():
            return False
        was = record.get(_JOB, {})
        if changed := [part for part in {**job, **was} if job.get(part) != was.get(part)]:
            raise ValueError(
                f"{self._workshop.path} is the unfinished output of a call that differs in "
                f"{', '.join(changed)}. Repeat that call, or remove the folder to begin anew."
            )
        return True

    def _has_chunks(self) -> bool:
        names = (name for _, _, files in os.walk(f"{self.folder}/c") for name in files)
        return any(not name.endswith(TEMPORARY) for name in names)

    def _require_room(self) -> None:
        if not os.path.lexists(self._output):
            return
        if not self._overwrite:
            cause = "The output exists. Pass overwrite=True to replace it"
            raise FileExistsError(errno.EEXIST, cause, self.name)
        is_other = not os.path.isfile(self._output) and not has_zarr_metadata(self._output)
        if is_other and os.listdir(self._output):
            cause = "The folder is no Zarr store, so it is not replaced. Choose another output"
            raise FileExistsError(errno.EEXIST, cause, self.name)

    def sweep(self) -> None:
        """Remove the files that killed writers had begun."""
        for folder, _, files in os.walk(self.folder):
            for name in files:
                if name.endswith(TEMPORARY):
                    os.unlink(f"{folder}/{name}")

    def publish(self) -> None:
        if self.is_published:
            return
        self._require_room()
        if self._job:
            group = zarr.open_group(store_at(self._workshop.path), mode="r+")
            group.attrs[_COMPLETE] = os.stat(self.folder).st_ino
        self._workshop.publish(self._within, self._overwrite)
        self.is_published = True

    def close(self, has_succeeded: bool) -> None:
        """Until all of a job's outputs are published, a later call must see which of them are."""
        holds_work = self.is_published or not self._is_begun_anew or self._has_chunks()
        self._workshop.leave(keep=bool(self._job) and not has_succeeded and holds_work)


@contextlib.contextmanager
def drafted(name: str, overwrite: bool, job: Mapping[str, str] | None) -> Iterator[Draft]:
    draft, has_succeeded = Draft(name, overwrite, job), False
    try:
        try:
            draft.open()
            yield draft
            has_succeeded = True
        finally:
            draft.close(has_succeeded)
    finally:
        draft.close(has_succeeded)  # which finishes what an interrupt has cut short
