"""Compress a file, fetching only as many bytes as each chunk came to.

Nobody knows a compressed size in advance. So the sync callback fetches the sizes, waits for them,
and then syncs each chunk at its exact size.

    python examples/compression.py INPUT OUTPUT.lz4
"""

import os
import sys
from typing import Any

import numpy as np

import vppacc as vpp
from vppacc.filters import lz4

CHUNK = 4 << 20
SLOT = lz4.compress_bound(CHUNK)  # the room for one compressed chunk
BATCH = 4 * CHUNK


class CompressChunks(vpp.VPP_ACC):
    def kernel(self, data: Any, slots: Any, sizes: Any) -> None:
        for i, slot in enumerate(slots):
            sizes[i] = lz4.compress_blocks(self, data[i * CHUNK : (i + 1) * CHUNK], slot)


def main(source: str, target: str) -> None:
    total = os.path.getsize(source)
    with open(target, "xb") as output, lz4.FrameWriter(output), CompressChunks() as acc:
        data_pool = acc.create_bufpool(vpp.input, vpp.h2c)
        slot_pool = acc.create_bufpool(vpp.output, vpp.h2c)
        size_pool = acc.create_bufpool(vpp.output, dtype=np.int64)

        def send(offset: int) -> None:
            data = acc.file_buf(data_pool, source, min(BATCH, total - offset), offset)
            chunks = -(-len(data) // CHUNK)
            slots = acc.alloc_buf(slot_pool, (chunks, SLOT))
            sizes = acc.alloc_buf(size_pool, chunks)

            def sync() -> None:
                acc.sync_output(sizes).result()
                for i, size in enumerate(sizes.host):
                    acc.sync_output_to_file(slots, output, size, buf_offset=i * SLOT, append=True)

            acc.custom_sync_outputs(sync)
            acc.compute(data, slots, sizes)

        acc.send_each(range(0, total, BATCH), send)
        acc.receive_all()
        acc.join()
    print(f"{total:,} bytes became {os.path.getsize(target):,}")
    print(acc.stats())


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    main(*sys.argv[1:])
