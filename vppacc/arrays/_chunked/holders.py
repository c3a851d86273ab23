"""What holds the stored bytes of chunks, and reading many of them with one call."""

from __future__ import annotations

import contextlib
import errno
import os
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, NDArray

from vppacc._files.routes import PLAIN
from vppacc._files.versions import KnownFile, OpenFile
from vppacc._kernel import HostCode
from vppacc.codecs.stages import Damage as Damage  # a format raises it for its index

ENTRY = np.dtype([(name, np.int64) for name in ("number", "offset", "size", "skipped")])
"""A chunk's row among those that were asked for, its range in its holder, and a bit for each stage
of its compression that it did not go through."""

Bytes: TypeAlias = NDArray[np.uint8]
Entries: TypeAlias = NDArray[Any]

GATHER = HostCode(__file__, "gather.cpp")


class LeftToLibrary(Exception):
    """The array, or one block of it, is for its own library to read.

    For a whole array, the message tells the user why.
    """


def entries_of(
    numbers: ArrayLike, offsets: ArrayLike, sizes: ArrayLike, skipped: ArrayLike = 0
) -> Entries:
    """In the order of their offsets, in which they are the quickest to read."""
    entries = np.empty(np.size(numbers), ENTRY)
    entries["number"], entries["offset"] = numbers, offsets
    entries["size"], entries["skipped"] = sizes, skipped
    return entries[entries["offset"].argsort(kind="stable")]


def entries_within(
    nbytes: int, numbers: Any, offsets: NDArray[np.uint64], sizes: Any, skipped: ArrayLike = 0
) -> Entries:
    """The same from the index of a file of this size, which may say anything. Raises `Damage`."""
    if (is_outside := (offsets > nbytes) | (sizes > np.uint64(nbytes) - offsets)).any():
        raise Damage(numbers[is_outside.argmax()], "it reaches past the end of its file")
    return entries_of(numbers, offsets, sizes, skipped)


def end_to_end(entries: Entries, start: int = 0) -> Entries:
    """The same chunks, where `Holder.read` puts them."""
    moved = entries.copy()
    moved["offset"] = entries["size"].cumsum() - entries["size"] + start
    return moved


class Holder(ABC):
    @abstractmethod
    def read(self, entries: Entries, memory: Bytes) -> None:
        """Put the chunks end to end. Raises `LeftToLibrary` if they are no longer there."""

    def in_memory(self, entries: Entries) -> tuple[Bytes, Entries]:
        """Some memory that has the chunks, and where they are in it."""
        self.read(entries, memory := np.empty(entries["size"].sum(), np.uint8))
        return memory, end_to_end(entries)


class Located(NamedTuple):
    """Some chunks that share a holder, each of which lies wholly within it."""

    holder: Holder
    entries: Entries


def all_entries(located: Sequence[Located]) -> Entries:
    """NumPy is slow to join records, and most blocks have one holder."""
    if len(located) == 1:
        return located[0].entries
    return np.concatenate([np.empty(0, ENTRY), *(entries for _, entries in located)])


class InMemory(Holder):
    """Bytes that have been fetched already."""

    def __init__(self, data: Any) -> None:
        self.data = np.frombuffer(data, np.uint8)

    def read(self, entries: Entries, memory: Bytes) -> None:
        for offset, size in _joined(entries):
            memory[:size], memory = self.data[offset : offset + size], memory[size:]

    def in_memory(self, entries: Entries) -> tuple[Bytes, Entries]:
        return self.data, entries


class InFile(Holder):
    """One file with any number of chunks."""

    def __init__(self, file: KnownFile) -> None:
        self._file = file

    def read(self, entries: Entries, memory: Bytes) -> None:
        with opened(self._file) as file:
            if file.routing != PLAIN:
                for offset, size in _joined(entries):
                    file.read(memory[:size].data, offset)
                    memory = memory[size:]
            elif error := GATHER.call(
                "read_ranges", file.descriptor.fd, entries, len(entries), memory
            ):
                raise OSError(error, os.strerror(error))


class InFolder(Holder):
    """A file for each chunk. An entry's offset is that of its file's name among all the names."""

    def __init__(self, folder: str, names: Sequence[str]) -> None:
        self._folder = folder
        self._names = np.frombuffer(os.fsencode("\0".join([*names, ""])), np.uint8)

    def locate(self) -> Located:
        """Those that exist, numbered as their names are."""
        ends = np.flatnonzero(self._names == 0)
        entries = entries_of(np.arange(len(ends)), np.append(0, ends[:-1] + 1), 0)
        self._call("measure_files", entries)
        return Located(self, entries[entries["size"] >= 0])

    def read(self, entries: Entries, memory: Bytes) -> None:
        self._call("read_files", entries, memory)

    def _call(self, function: str, entries: Entries, *memory: Bytes) -> None:
        culprit = np.zeros(1, np.int64)
        try:
            folder = os.open(self._folder, os.O_PATH)
        except FileNotFoundError:
            raise LeftToLibrary from None
        try:
            error = GATHER.call(
                function, folder, self._names, entries, len(entries), *memory, culprit
            )
        finally:
            os.close(folder)
        if error == errno.ESTALE:
            raise LeftToLibrary
        if error:
            name = self._names[entries["offset"][culprit[0]] :].tobytes().partition(b"\0")[0]
            raise OSError(error, os.strerror(error), os.path.join(self._folder, os.fsdecode(name)))


@contextlib.contextmanager
def opened(file: KnownFile) -> Iterator[OpenFile]:
    """If the file has changed since its chunks were located, the library takes over."""
    try:
        with file.opened() as open_file:
            yield open_file
    except OSError as error:
        if error.errno == errno.ESTALE:
            raise LeftToLibrary from None
        raise


def _joined(entries: Entries) -> Iterator[tuple[int, int]]:
    """The offsets and sizes of the ranges to read: neighbours share one."""
    offsets, sizes = entries["offset"], entries["size"]
    firsts = np.flatnonzero(offsets != np.append(-1, offsets + sizes)[:-1])
    return zip(offsets[firsts].tolist(), np.add.reduceat(sizes, firsts).tolist(), strict=True)
