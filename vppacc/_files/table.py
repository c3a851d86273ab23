"""All the files of one run: which are read, which are emptied, and which are open just now."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import os
import stat
import threading
import weakref
from functools import partial
from typing import IO, Any, TypeAlias

from vppacc._errors import UsageError
from vppacc._files.file import Descriptor, File, Identity, identity_of, named

FileLike: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes] | int | IO[Any]

MOST_OPEN_PATHS = 32
_PLAIN_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)


def _descriptor_of(file: object) -> tuple[int, str]:
    """An open file's descriptor and name, with what the caller buffered written out."""
    if isinstance(file, int) and not isinstance(file, bool):
        return file, f"descriptor {file}"
    plain = getattr(file, "file", file)  # the tempfile module's objects wrap a real one
    if not isinstance(plain, _PLAIN_FILES) or not isinstance(
        getattr(plain, "raw", plain), io.FileIO
    ):
        raise TypeError(
            f"A {type(file).__name__} is not a path, a descriptor or a plain binary file. "
            "Pass one of those, or move the bytes yourself through alloc_buf and get_buf."
        )
    plain.flush()
    name = plain.name
    return plain.fileno(), f"descriptor {name}" if isinstance(name, int) else os.fsdecode(name)


def _is_stream(fd: int, status: os.stat_result) -> bool:
    return stat.S_ISFIFO(status.st_mode) or stat.S_ISSOCK(status.st_mode) or os.isatty(fd)


def _clash(name: str) -> UsageError:
    return UsageError(
        f"{name!r} is both an input and an output path of this run, and an output path is "
        "emptied. Write to another file, or pass it already open to change it in place."
    )


class _Output:
    """An output path, which is emptied as late as can be: the run may yet turn out to read it."""

    __slots__ = ("clashed", "emptied", "file", "path")

    def __init__(self, file: File, path: str) -> None:
        self.file = file
        self.path = path
        self.emptied = file.size == 0
        self.clashed = False

    def still_there(self) -> bool:
        """False once it was deleted, after which a new file may have its inode."""
        try:
            return identity_of(os.stat(self.path)) == self.file.identity
        except OSError:
            return False


class FileTable:
    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._closed = False
        self._errors: list[OSError] = []
        self._descriptors: weakref.WeakSet[Descriptor] = weakref.WeakSet()
        self._recent: dict[tuple[Identity, int], Descriptor] = {}  # the longest unused first
        self._duplicates = weakref.WeakValueDictionary[tuple[int, Identity, int], Descriptor]()
        self._streams: dict[Identity, File] = {}
        self._inputs: set[Identity] = set()
        self._outputs: dict[Identity, _Output] = {}
        self._rollbacks: dict[Identity, tuple[File, int]] = {}

    def open_input(self, file: FileLike) -> tuple[int, str, os.stat_result, int]:
        """Open for a look: a new descriptor, the name, the status and the size in bytes.

        The caller closes the descriptor, after `keep_input` if it wants to read later.
        """
        if isinstance(file, str | bytes | os.PathLike):
            name = os.fsdecode(file)
            fd = os.open(name, os.O_RDONLY | os.O_NONBLOCK)  # a FIFO must not block the refusal
        else:
            theirs, name = _descriptor_of(file)
            fd = self._duplicate(theirs, name)
        try:
            status = os.fstat(fd)
            size = status.st_size if stat.S_ISREG(status.st_mode) else _device_size(fd, status)
            self._note_input(identity_of(status), name)
        except BaseException as error:
            os.close(fd)
            if isinstance(error, OSError):
                named(error, name)
            raise
        return fd, name, status, size

    def keep_input(self, file: FileLike, fd: int, name: str, status: os.stat_result) -> File:
        if isinstance(file, str | bytes | os.PathLike):
            return self._by_path(name, fd, status, os.O_RDONLY)
        return self._by_descriptor(*_descriptor_of(file))

    def output(self, file: FileLike, append: bool) -> File:
        """Open for writing. A path is created now, and emptied by `prepare` or `close`."""
        if isinstance(file, str | bytes | os.PathLike):
            opened = self._output_path(os.fsdecode(file))
        else:
            fd, name = _descriptor_of(file)
            opened = self._by_descriptor(fd, name)
            flags = fcntl.fcntl(fd, fcntl.F_GETFL)
            if flags & os.O_ACCMODE == os.O_RDONLY:
                raise OSError(errno.EBADF, "The file is not open for writing", name)
            if flags & os.O_APPEND and not append:
                raise UsageError(
                    f"{name!r} is open for appending, so it cannot be written at an offset. "
                    "Use sync_output_to_file with append=True, or open it with 'r+b'."
                )
        if opened.stream and not append:
            raise UsageError(
                f"{opened.name!r} is a pipe or terminal, which has no offsets. "
                "Use sync_output_to_file with append=True."
            )
        return opened

    def prepare(self, file: File) -> None:
        """Empty an output path, unless that has been done. Comes before each write."""
        with self._lock:
            output = self._outputs.get(file.identity)
            if output is None or output.emptied:
                return
            if output.clashed:
                raise _clash(file.name)
            output.emptied = True
        file.truncate(0)

    def roll_back(self, file: File, size: int) -> None:
        """Cut an appended file back to `size` when the run ends."""
        with self._lock:
            if size <= self._rollbacks.get(file.identity, (file, size))[1]:
                self._rollbacks[file.identity] = file, size

    def close(self) -> OSError | None:
        """Finish and close every file. Returns the first error."""
        cuts = [(o.file, 0) for o in self._outputs.values() if not (o.emptied or o.clashed)]
        for file, size in [*cuts, *self._rollbacks.values()]:
            try:
                file.truncate(size)
            except OSError as error:
                self._errors.append(error)
        with self._lock:
            self._closed = True
            descriptors = list(self._descriptors)
        for descriptor in descriptors:
            descriptor.close()
        for record in (self._recent, self._streams, self._inputs, self._outputs, self._rollbacks):
            record.clear()
        return self._errors[0] if self._errors else None

    def _note_input(self, identity: Identity, name: str) -> None:
        with self._lock:
            output = self._outputs.get(identity)
            if output and (not output.emptied or output.still_there()):
                output.clashed = True
                raise _clash(name)
            self._inputs.add(identity)

    def _output_path(self, name: str) -> File:
        if self._streams:  # opening a FIFO again would block if its reader has left
            with contextlib.suppress(OSError, KeyError):
                return self._streams[identity_of(os.stat(name))]
        opened = self._own(os.open(name, os.O_WRONLY | os.O_CREAT | os.O_NOCTTY, 0o666), name)
        status = os.fstat(opened.fd)
        identity = identity_of(status)
        if _is_stream(opened.fd, status):  # stays open: its reader takes a close for the end
            self._streams[identity] = File(name, status, lambda: opened, stream=True)
            return self._streams[identity]
        file = self._by_path(name, opened.fd, status, os.O_WRONLY)
        with self._lock:
            if file.regular and identity not in self._outputs:
                if identity in self._inputs and file.size:
                    raise _clash(name)
                self._outputs[identity] = _Output(file, os.path.abspath(name))
        return file

    def _by_path(self, name: str, fd: int, status: os.stat_result, flags: int) -> File:
        key = identity_of(status), flags
        if key not in self._recent:
            self._remember(key, self._own(self._duplicate(fd, name), name))
        # Not abspath, whose handling of ".." ignores symbolic links.
        path = name if os.path.isabs(name) else os.path.join(os.getcwd(), name)
        return File(name, status, partial(self._reopen, path, key), stream=False)

    def _by_descriptor(self, fd: int, name: str) -> File:
        try:
            status = os.fstat(fd)
        except OSError as error:
            raise named(error, name) from None
        key = fd, identity_of(status), fcntl.fcntl(fd, fcntl.F_GETFL)
        ours = self._duplicates.get(key) or self._own(self._duplicate(fd, name), name)
        self._duplicates[key] = ours
        return File(name, status, lambda: ours, _is_stream(fd, status))

    def _reopen(self, path: str, key: tuple[Identity, int]) -> Descriptor:
        identity, flags = key
        descriptor = self._recent.get(key)
        if descriptor is None:
            descriptor = self._own(os.open(path, flags | os.O_NONBLOCK), path)
            if identity_of(os.fstat(descriptor.fd)) != identity:
                raise OSError(errno.ESTALE, "The file was replaced during the run", path)
        self._remember(key, descriptor)
        return descriptor

    def _remember(self, key: tuple[Identity, int], descriptor: Descriptor) -> None:
        with self._lock:
            dropped = [self._recent.pop(key, None)]  # closed outside the lock
            self._recent[key] = descriptor
            if len(self._recent) > MOST_OPEN_PATHS:
                dropped.append(self._recent.pop(next(iter(self._recent))))

    def _duplicate(self, fd: int, name: str) -> int:
        try:
            return os.dup(fd)
        except OSError as error:
            raise named(error, name) from None

    def _own(self, fd: int, name: str) -> Descriptor:
        descriptor = Descriptor(fd, name, self._errors)
        with self._lock:
            if not self._closed:
                self._descriptors.add(descriptor)
                return descriptor
        descriptor.close()
        raise UsageError("The run has ended, and its files are closed.")


def _device_size(fd: int, status: os.stat_result) -> int:
    """The size of an input that is no regular file."""
    if stat.S_ISDIR(status.st_mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    if not stat.S_ISBLK(status.st_mode):
        raise OSError(
            errno.ESPIPE, "A pipe or device has no ranges to read; read it into an alloc_buf"
        )
    position = os.lseek(fd, 0, os.SEEK_CUR)  # shared with the caller's descriptor
    size = os.lseek(fd, 0, os.SEEK_END)
    os.lseek(fd, position, os.SEEK_SET)
    return size
