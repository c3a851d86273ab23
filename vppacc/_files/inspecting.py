"""What the caller gave as a file: its name, its descriptor, its identity and its size."""

from __future__ import annotations

import contextlib
import errno
import fcntl
import io
import os
import stat
import struct
from collections.abc import Iterator
from typing import IO, Any, BinaryIO, TypeAlias

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
FileLike: TypeAlias = Path | int | IO[Any]
"""What the runtime takes: a path, or what has a descriptor."""
UserFile: TypeAlias = Path | BinaryIO
"""What the ready-made parts take: a path, or any binary file, such as a `BytesIO`."""
Identity: TypeAlias = tuple[int, int, int]
"""Device, inode and generation: the same under every name of a file."""

PATH_TYPES = (str, bytes, os.PathLike)
OWN_DESCRIPTORS = "/proc/self/fd"

_MOST_LINKS = 40  # as in Linux
_PLAIN_FILES = (io.FileIO, io.BufferedReader, io.BufferedWriter, io.BufferedRandom)
_LONG = bytes(struct.calcsize("l"))
_FS_IOC_GETVERSION = 0x80007601 | len(_LONG) << 16
_NULL_DEVICE = os.makedev(1, 3)


def path_of(file: FileLike) -> str | None:
    if type(file) is str:
        return file
    return os.fsdecode(file) if isinstance(file, PATH_TYPES) else None


def absolute(path: str) -> str:
    """`abspath` would be wrong, since its handling of ".." ignores symbolic links."""
    return path if path.startswith("/") else f"{os.getcwd()}/{path}"


def descriptor_of(file: object) -> tuple[int, str]:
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
    return plain.fileno(), name_of(plain)


def open_at_once(path: str, flags: int) -> int:
    """Open without waiting for a FIFO's other end."""
    flags |= os.O_NOCTTY
    try:
        return os.open(path, flags | os.O_NONBLOCK, 0o666)
    except BlockingIOError:  # a file server holds a lease, which it now has to give up
        return os.open(path, flags, 0o666)


def identity_of(fd: int, status: os.stat_result) -> Identity:
    """The generation tells a file from a deleted one whose inode it has. 0 if there is none."""
    generation = 0
    if stat.S_ISREG(status.st_mode):
        try:  # noqa: SIM105 - this runs for every file, and suppress is slow
            generation = int.from_bytes(fcntl.ioctl(fd, _FS_IOC_GETVERSION, _LONG))
        except OSError:
            pass
    return status.st_dev, status.st_ino, generation


def status_of(file: UserFile) -> os.stat_result | None:
    """`None` for a path that names nothing, and for a file without a descriptor."""
    if isinstance(file, PATH_TYPES):
        with contextlib.suppress(FileNotFoundError):
            return os.stat(file)
    else:
        with contextlib.suppress(AttributeError, OSError):
            return os.fstat(file.fileno())
    return None


def probe(file: UserFile) -> os.stat_result | None:
    """`status_of`, but `None` for any trouble, which whoever opens the file will report."""
    try:
        return status_of(file)
    except OSError:
        return None


def inode_of(file: UserFile) -> tuple[int, int] | None:
    """The device and the inode, which are the same under every name of a file."""
    return (status.st_dev, status.st_ino) if (status := probe(file)) else None


def inodes_open_for_writing() -> Iterator[tuple[int, int]]:
    """The device and the inode of each file that this process could write."""
    for fd in map(int, os.listdir(OWN_DESCRIPTORS)):
        with contextlib.suppress(OSError):
            if fcntl.fcntl(fd, fcntl.F_GETFL) & os.O_ACCMODE != os.O_RDONLY:
                status = os.fstat(fd)
                yield status.st_dev, status.st_ino


def size_of(file: UserFile) -> int:
    return status.st_size if (status := probe(file)) else 0


def name_of(file: object) -> str:
    """What to call a file in a message."""
    name = file if isinstance(file, PATH_TYPES) else getattr(file, "name", None)
    if isinstance(name, PATH_TYPES):
        return os.fsdecode(name)
    return f"descriptor {name}" if isinstance(name, int) else f"a {type(file).__name__}"


@contextlib.contextmanager
def naming(file: object) -> Iterator[None]:
    """Make an error that names no file name this one."""
    try:
        yield
    except OSError as error:
        if error.errno and not error.filename:
            error.filename = name_of(file)
        raise


def reaches(output: os.stat_result, file: UserFile) -> bool:
    """Whether what is written to `output` lands in `file`."""
    if stat.S_ISCHR(output.st_mode) or stat.S_ISSOCK(output.st_mode):
        return False  # what is read from a terminal or a socket is not what was written to it
    status = probe(file)
    return status is not None and os.path.samestat(status, output)


def follow_links(path: str) -> str:
    """The name to replace, so that a symbolic link stays one; or a descriptor's name in /proc."""
    for _ in range(_MOST_LINKS):
        if not os.path.islink(path) or names_descriptor(path):
            break
        path = os.path.join(os.path.dirname(path), os.readlink(path))
    return path


def names_descriptor(path: str) -> bool:
    return os.path.realpath(os.path.dirname(path)) == os.path.realpath(OWN_DESCRIPTORS)


def leads_to(path: str, identity: Identity) -> bool:
    return inode_of(path) == identity[:2]


def is_storage(status: os.stat_result) -> bool:
    """Whether it keeps its bytes, so that a write destroys what is there."""
    return stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode)


def is_stream(fd: int, status: os.stat_result) -> bool:
    mode = status.st_mode
    return stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode) or (stat.S_ISCHR(mode) and os.isatty(fd))


def input_size(fd: int, status: os.stat_result) -> int:
    mode = status.st_mode
    if stat.S_ISREG(mode):
        # Files of /proc claim to be empty. The second look is for a file that has just grown.
        if status.st_size or not os.pread(fd, 1, 0) or os.fstat(fd).st_size:
            return status.st_size
        raise OSError(errno.ESPIPE, "The file does not tell its size; read it into an alloc_buf")
    if stat.S_ISBLK(mode):
        position = os.lseek(fd, 0, os.SEEK_CUR)  # shared with the caller's descriptor
        size = os.lseek(fd, 0, os.SEEK_END)
        os.lseek(fd, position, os.SEEK_SET)
        return size
    if stat.S_ISCHR(mode) and status.st_rdev == _NULL_DEVICE:
        return 0
    if stat.S_ISDIR(mode):
        raise OSError(errno.EISDIR, os.strerror(errno.EISDIR))
    raise OSError(errno.ESPIPE, "A pipe or device has no ranges to read; read it into an alloc_buf")
