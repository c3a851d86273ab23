"""Converting the first version of Feather, which is not Arrow IPC, to an IPC stream.

pyarrow's reader for it checks nothing, and damage to the metadata often crashes the process. So
it runs in a child, for which this file is the script.
"""

from __future__ import annotations

import os
import resource
import subprocess
import sys

import pyarrow as pa

MAGIC = b"FEA1"


def to_stream(file: memoryview) -> bytes:
    """Return the file's table as an IPC stream, or raise `ValueError`."""
    child = subprocess.run(
        [sys.executable, "-P", "-W", "ignore", __file__],
        input=file,
        capture_output=True,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
    )
    if child.returncode:
        lines = child.stderr.decode(errors="replace").splitlines()
        reason = lines[-1] if lines else f"exit status {child.returncode}"
        raise ValueError(f"pyarrow failed to read it as a Feather V1 file ({reason})")
    return child.stdout


def _convert() -> None:
    from pyarrow import feather

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))  # so that a crash leaves no file behind
    table = feather.read_table(pa.BufferReader(sys.stdin.buffer.read()))
    table.validate()
    with pa.ipc.new_stream(sys.stdout.buffer, table.schema) as writer:
        writer.write_table(table)


if __name__ == "__main__":
    _convert()
