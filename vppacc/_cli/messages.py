"""What the commands say. It goes to standard error, since standard output may carry data."""

from __future__ import annotations

import contextlib
import os
import sys

_UNDECODED_BYTES = range(0xDC80, 0xDD00)  # where `os.fsdecode` puts those that are not UTF-8


def say(text: str) -> None:
    """Print the command's own text. A closed standard error does not fail the job."""
    if sys.stderr:
        with contextlib.suppress(OSError):
            print(text, file=sys.stderr, flush=True)


def complain(text: str) -> None:
    """Print one line, whatever `text` holds."""
    say(f"vppacc: {printable(text)}")


def report(error: BaseException) -> None:
    """Print an error as one line that names the file and the cause."""
    if isinstance(error, OSError) and error.strerror:
        exists = isinstance(error, FileExistsError)
        cause = "The file exists. Pass -f to replace it" if exists else error.strerror
        name = error.filename
        named = isinstance(name, str | bytes | os.PathLike)
        complain(f"{os.fsdecode(name) or repr('')}: {cause}" if named else cause)
    else:
        complain(str(error) or type(error).__name__)


def printable(text: str) -> str:
    """Escape whatever would break the line or command the terminal, as a file's name may."""
    return "".join(char if char.isprintable() else _escape(char) for char in text)


def _escape(char: str) -> str:
    if ord(char) in _UNDECODED_BYTES:
        return f"\\x{ord(char) & 0xFF:02x}"
    return ascii(char)[1:-1]
