"""The accelerators that compress and decompress whole files."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, BinaryIO

import vppacc as vpp
from vppacc.filters._output import File
from vppacc.filters._streams import read_into
from vppacc.filters.lz4._blocks import Blocks
from vppacc.filters.lz4._codec import compress_blocks, compress_bound, decompress_blocks
from vppacc.filters.lz4._conversion import Conversion, Outcome
from vppacc.filters.lz4._converter import Batch, Converter, Pools
from vppacc.filters.lz4._format import FRAME_OVERHEAD, SMALLEST_BLOCK_SIZE, FrameWriter
from vppacc.filters.lz4._io import SMALL_FILE, extent, read_up_to
from vppacc.filters.lz4._reader import FrameReader

# The smallest that comes within 1% of the size that the lz4 tool's 4 MiB blocks give.
_CPU_BLOCK_SIZE = 1 << 20


class Compressor(Converter):
    """An accelerator that turns each file into one LZ4 frame of independent, checksummed blocks.

    Args:
        device: As for `VPP_ACC`.
        batch_size: The uncompressed bytes in an iteration. The default suits the device.
        **options: `ncu`, `depth` and `memory_limit`, as for `VPP_ACC`.

    Example:
        >>> with Compressor() as acc:
        ...     outcome = acc.convert("data", "data.lz4")
    """

    @property
    def block_size(self) -> int:
        """What a `FrameWriter` needs for the blocks of this accelerator's `kernel`."""
        on_cpu = any(device.kind == "cpu" for device in self.devices)
        return _CPU_BLOCK_SIZE if on_cpu else SMALLEST_BLOCK_SIZE

    def kernel(self, source: Any, target: Any) -> int:
        """One batch: `compress_blocks`, with this accelerator's `block_size`."""
        return compress_blocks(self, source, target, self.block_size)

    def _batches(self, conversion: Conversion, pools: Pools) -> Iterator[Batch]:
        conversion.endings.enter_context(FrameWriter(conversion.output, self.block_size))
        conversion.bytes_written += FRAME_OVERHEAD
        offsets = extent(conversion.input)
        last = False
        while not last:
            if offsets:
                part, offsets = offsets[: self._batch_size], offsets[self._batch_size :]
                source = self.file_buf(pools.file, conversion.input, len(part), part.start)
                last = not offsets
            else:
                source = self._read_stream(pools.host, conversion.input)
                last = len(source) < self._batch_size
            yield Batch(source, compress_bound(len(source)), len(source), last)

    def _read_stream(self, pool: vpp.BufferPool, stream: BinaryIO) -> vpp.Buffer:
        # A buffer is uploaded whole, so a small file must not get one of a batch's size.
        probe = min(SMALL_FILE + 1, self._batch_size)
        head = read_up_to(stream, probe)
        buffer = self.alloc_buf(pool, self._batch_size if len(head) == probe else len(head))
        memory = buffer.host.data
        memory[: len(head)] = head
        filled: vpp.Buffer = buffer[: len(head) + read_into(stream, memory[len(head) :])]
        return filled


class Decompressor(Converter):
    """An accelerator that turns any LZ4 file into its content.

    Args:
        device: As for `VPP_ACC`.
        batch_size: The uncompressed bytes in an iteration. The default suits the device.
        **options: `ncu`, `depth` and `memory_limit`, as for `VPP_ACC`.

    Example:
        >>> with Decompressor() as acc:
        ...     outcome = acc.convert("data.lz4", "data")
    """

    def kernel(self, source: Any, blocks: Blocks, target: Any) -> int:
        """One batch: `decompress_blocks`."""
        return decompress_blocks(self, source, blocks, target)

    def _batches(self, conversion: Conversion, pools: Pools) -> Iterator[Batch]:
        reader = FrameReader(conversion.input, self._batch_size)
        done = reader.position
        blocks: Blocks | None = next(reader)
        while blocks:
            bytes_read = reader.position - done
            done += bytes_read
            following = next(reader, None)
            source = blocks.load(self, pools.host if blocks.on_host else pools.file)
            yield Batch(source, blocks.capacity, bytes_read, not following, blocks)
            blocks = following


def compress_file(
    source: File,
    target: File,
    *,
    device: Any = None,
    mode: vpp.FileMode = vpp.h2c,
    overwrite: bool = False,
) -> Outcome:
    """Compress `source` into one standard LZ4 frame.

    This is `Compressor.convert`, which describes the other arguments and the errors, on an
    accelerator of its own. For many files, keep a `Compressor`.

    Args:
        source: A path or a binary file.
        target: A path, which appears only when it is complete, or a binary file.
        device: As for `VPP_ACC`.

    Returns:
        The bytes read and written.

    Example:
        >>> outcome = compress_file("data", "data.lz4")
    """
    with Compressor(device) as acc:
        return acc.convert(source, target, mode=mode, overwrite=overwrite)


def decompress_file(
    source: File,
    target: File,
    *,
    device: Any = None,
    mode: vpp.FileMode = vpp.h2c,
    overwrite: bool = False,
) -> Outcome:
    """Decompress any LZ4 file. One that is cut or damaged is a `FrameError`.

    This is `Decompressor.convert`, which describes the other arguments and the errors, on an
    accelerator of its own. For many files, keep a `Decompressor`.

    Args:
        source: A path or a binary file.
        target: A path, which appears only when it is complete, or a binary file.
        device: As for `VPP_ACC`.

    Returns:
        The bytes read and written.

    Example:
        >>> outcome = decompress_file("data.lz4", "data", overwrite=True)
    """
    with Decompressor(device) as acc:
        return acc.convert(source, target, mode=mode, overwrite=overwrite)
