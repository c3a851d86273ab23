"""What the commands' tests share: the three commands that write files, and ways to watch them."""

import io
import os
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pytest

from tests.support import child_env
from vppacc.filters import lz4

ITEMS = np.arange(500, dtype=np.int32) % 10


def frame_of(data):
    pytest.importorskip("lz4")
    lz4.compress_file(io.BytesIO(data), frame := io.BytesIO(), device="cpu")
    return frame.getvalue()


class Job(NamedTuple):
    """A command, what it is given, and what it makes of that on the CPU."""

    command: str
    source: bytes
    result: bytes


def job_for(command, items=ITEMS):
    data = items.tobytes()
    if command == "filter":
        return Job(command, data, items[items != 0].tobytes())
    frame = frame_of(data)
    return Job(command, data, frame) if command == "compress" else Job(command, frame, data)


def folder_contents():
    return {path.name: path.is_file() and path.read_bytes() for path in Path().iterdir()}


def only_line(capture):
    """The one line of complaint, without the program's name."""
    printed = capture.readouterr()
    (line,) = printed.err.splitlines()
    assert not printed.out and line.startswith("vppacc: ")
    return line.removeprefix("vppacc: ")


def start(*arguments, **options):
    pipes = dict.fromkeys(["stdin", "stdout", "stderr"], subprocess.PIPE)
    command = [sys.executable, "-m", "vppacc", *map(os.fspath, arguments)]
    return subprocess.Popen(command, env=child_env("cpu", stand_in=False), **pipes | options)


def run(*arguments, data=b"", **options):
    """The exit status, the output and the errors of a child."""
    with start(*arguments, **options) as process:
        output, errors = process.communicate(data if process.stdin else None)
    return process.returncode, output, errors
