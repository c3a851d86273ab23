"""Drop the zeros from files of int32, and write the rest to one file.

How much is kept is known only on the device. So the sync callback fetches the count, waits for
it, and then writes just that many items.

    python examples/file_filter.py OUTPUT INPUT...
"""

import os
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

import vppacc as vpp

DTYPE = np.dtype(np.int32)
BATCH = 1 << 20  # items


class DropZeros(vpp.VPP_ACC):
    NCU = 2  # compute units: jobs that run at once

    def kernel(self, source: Any, target: Any, count: Any) -> None:
        kept = source[source != 0]
        target[: kept.size] = kept
        count[0] = kept.size


def pieces(paths: list[str]) -> Iterator[tuple[str, int, int | None]]:
    """Each piece's file, first item and length. A file's last piece runs to its end."""
    for path in paths:
        items = os.path.getsize(path) // DTYPE.itemsize
        for first in range(0, max(items, 1), BATCH):
            yield path, first, BATCH if first + BATCH < items else None


def main(output_path: str, paths: list[str]) -> None:
    with open(output_path, "xb") as output, DropZeros() as acc:
        source_pool = acc.create_bufpool(vpp.input, vpp.h2c, dtype=DTYPE)
        target_pool = acc.create_bufpool(vpp.output, vpp.h2c, dtype=DTYPE)
        count_pool = acc.create_bufpool(vpp.output, dtype=np.int64)

        def send(piece: tuple[str, int, int | None]) -> None:
            path, first, length = piece
            source = acc.file_buf(source_pool, path, length, first)
            target = acc.alloc_buf(target_pool, len(source))
            count = acc.alloc_buf(count_pool, 1)

            def sync() -> None:
                acc.sync_output(count).result()
                acc.sync_output_to_file(target, output, count[0], append=True)

            acc.set_handle(f"{path!r} from item {first:,}")
            acc.custom_sync_outputs(sync)
            acc.compute(source, target, count)

        def receive() -> None:
            print(f"{acc.get_handle()}: kept {acc.get_buf(count_pool)[0]:,}")

        acc.send_each(pieces(paths), send)
        acc.receive_all(receive)
        acc.join()


if __name__ == "__main__":
    if len(sys.argv) < 3:
        sys.exit(__doc__)
    main(sys.argv[1], sys.argv[2:])
