"""Output files that appear under their name only when they are complete."""

from __future__ import annotations

import contextlib
import errno
import os
import stat
from collections.abc import Iterable, Iterator
from typing import BinaryIO, TypeAlias

Path: TypeAlias = str | bytes | os.PathLike[str] | os.PathLike[bytes]
File: TypeAlias = Path | BinaryIO
PATH_TYPES = (str, bytes, os.PathLike)

_OWN_DESCRIPTORS = "/proc/self/fd"
_MOST_LINKS = 40  # as in Linux


@contextlib.contextmanager
def atomic_output(
    target: File,
    *,
    overwrite: bool = False,
    inputs: Iterable[File] = (),
    like: os.stat_result | None = None,
) -> Iterator[BinaryIO]:
    """Yield an unbuffered file that becomes `target` if the block ends without an exception.

    A `target` that is one of `inputs` is refused. The result has the permissions and times of
    `like`, else the permissions of the file that it replaces. Several writers of one `target`
    never mix: the first to finish wins or, with `overwrite`, the last.

    What cannot be replaced is written in place: an open file, a pipe, a device or `/dev/stdout`.
    """
    old = status_of(target)
    if old:
        _refuse_inputs(old, inputs)
    if not isinstance(target, PATH_TYPES):
        yield target
        return

    name = os.fsdecode(target)
    with _blaming(name):
        path = follow_links(name)
        in_place = _open_in_place(name, path, old, overwrite) if old else None
    if in_place is not None:
        with _as_file(in_place, name) as file:
            yield file
        return

    with contextlib.ExitStack() as cleanup:
        with _blaming(name):
            draft = _Draft(path, cleanup, private=bool(like or old))
        with _as_file(os.dup(draft.fd), name) as file:
            yield file
            with _blaming(name):
                file.close()  # NFS reports a failed write only now
        with _blaming(name):
            draft.publish(overwrite, model=like or old, with_times=bool(like))


def status_of(file: File) -> os.stat_result | None:
    """`None` for a path that names nothing, and for a file without a descriptor."""
    if isinstance(file, PATH_TYPES):
        with contextlib.suppress(FileNotFoundError):
            return os.stat(file)
    else:
        with contextlib.suppress(AttributeError, OSError):
            return os.fstat(file.fileno())
    return None


def probe(file: File) -> os.stat_result | None:
    """`status_of`, but `None` for any trouble, which whoever opens the file will report."""
    try:
        return status_of(file)
    except OSError:
        return None


def identity_of(file: File) -> tuple[int, int] | None:
    """What is the same under every name of a file."""
    return (status.st_dev, status.st_ino) if (status := probe(file)) else None


def size_of(file: File) -> int:
    return status.st_size if (status := probe(file)) else 0


def name_of(file: File) -> str:
    """What to call a file in a message."""
    name = file if isinstance(file, PATH_TYPES) else getattr(file, "name", None)
    if isinstance(name, PATH_TYPES):
        return os.fsdecode(name)
    return f"descriptor {name}" if isinstance(name, int) else f"a {type(file).__name__}"


def stores_data(status: os.stat_result) -> bool:
    """Whether a write destroys what is there."""
    return stat.S_ISREG(status.st_mode) or stat.S_ISBLK(status.st_mode)


def reaches(output: os.stat_result, file: File) -> bool:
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
    return os.path.realpath(os.path.dirname(path)) == os.path.realpath(_OWN_DESCRIPTORS)


def _refuse_inputs(output: os.stat_result, inputs: Iterable[File]) -> None:
    for file in inputs:
        if reaches(output, file):
            cause = "This input is also the output. Choose another output"
            raise OSError(errno.EINVAL, cause, name_of(file))


def _open_in_place(name: str, path: str, old: os.stat_result, overwrite: bool) -> int | None:
    """A descriptor, or `None` if the output is a regular file."""
    if os.path.islink(path):  # opened afresh, /dev/stdout would lose its position
        return os.dup(int(os.path.basename(path)))
    if not overwrite and stores_data(old):
        raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
    # By name, since a link to another process's pipe leads to no path.
    return None if stat.S_ISREG(old.st_mode) else os.open(name, os.O_WRONLY | os.O_NOCTTY)


def _as_file(fd: int, name: str) -> BinaryIO:
    return open(name, "wb", buffering=0, opener=lambda *_: fd)


@contextlib.contextmanager
def _blaming(name: str) -> Iterator[None]:
    """Make an error name the output, not a temporary file or a descriptor."""
    try:
        yield
    except FileExistsError:
        cause = "The file exists. Pass overwrite=True to replace it"
        raise FileExistsError(errno.EEXIST, cause, name) from None
    except OSError as error:
        raise OSError(error.errno, error.strerror, name) from None


class _Draft:
    """A new file in the output's folder. Where it can be nameless, even SIGKILL leaves nothing."""

    def __init__(self, path: str, cleanup: contextlib.ExitStack, private: bool) -> None:
        folder, self._final = os.path.split(path)
        if not self._final:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT))
        self._cleanup = cleanup
        self._permissions = 0o600 if private else 0o666
        self._folder = os.open(folder or ".", os.O_PATH | os.O_DIRECTORY)
        cleanup.callback(os.close, self._folder)
        # Random, since other machines may write beside it; fixed in length, to suit any output.
        self._temporary = f".vppacc-{os.urandom(12).hex()}.tmp"
        cleanup.callback(self._remove_temporary)
        try:
            self.fd = self._open(".", os.O_TMPFILE)
            self._nameless = True
        except OSError:
            self.fd = self._create(self._temporary)
            self._nameless = False

    def publish(self, overwrite: bool, model: os.stat_result | None, with_times: bool) -> None:
        if self._nameless:
            self._take_temporary_name()
        if model:
            self._copy_attributes(model, with_times)
        if overwrite or not self._claim_final_name():
            self._replace_final()

    def _replace_final(self) -> None:
        """A rename replaces anything, and the name may have changed hands during a long job."""
        folder = self._folder
        with contextlib.suppress(FileNotFoundError):
            if not stat.S_ISREG(os.lstat(self._final, dir_fd=folder).st_mode):
                cause = "What has this name now is not a regular file. Choose another output"
                raise OSError(errno.EINVAL, cause)
        os.replace(self._temporary, self._final, src_dir_fd=folder, dst_dir_fd=folder)

    def _take_temporary_name(self) -> None:
        try:
            self._link(f"{_OWN_DESCRIPTORS}/{self.fd}", self._temporary)
        except OSError:  # no hard links after all, or no /proc
            nameless, self.fd = self.fd, self._create(self._temporary)
            copied = 0
            while count := os.sendfile(self.fd, nameless, copied, 1 << 30):
                copied += count

    def _claim_final_name(self) -> bool:
        """Take the name unless it is taken, in one step. Returns whether the content is there."""
        try:
            self._link(self._temporary, self._final)
        except FileExistsError:
            # NFS says so too when it repeats a link whose reply was lost.
            if not os.path.samestat(os.lstat(self._final, dir_fd=self._folder), os.fstat(self.fd)):
                raise
        except OSError:  # no hard links
            self._create(self._final)
            return False
        return True

    def _copy_attributes(self, model: os.stat_result, with_times: bool) -> None:
        """As far as the user's rights and the file system go."""
        for owner, group in (-1, model.st_gid), (model.st_uid, -1):
            with contextlib.suppress(OSError):
                os.chown(self.fd, owner, group)
        with contextlib.suppress(OSError):
            os.chmod(self.fd, model.st_mode & 0o777)
        if with_times:
            with contextlib.suppress(OSError):
                os.utime(self.fd, ns=(model.st_atime_ns, model.st_mtime_ns))

    def _create(self, name: str) -> int:
        return self._open(name, os.O_CREAT | os.O_EXCL)

    def _open(self, name: str, flags: int) -> int:
        fd = os.open(name, os.O_RDWR | flags, self._permissions, dir_fd=self._folder)
        self._cleanup.callback(os.close, fd)
        return fd

    def _link(self, source: str, name: str) -> None:
        os.link(source, name, src_dir_fd=self._folder, dst_dir_fd=self._folder)

    def _remove_temporary(self) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._temporary, dir_fd=self._folder)
