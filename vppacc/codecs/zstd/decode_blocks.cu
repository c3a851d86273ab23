// Decodes the sequences and the literals of all blocks at once. Neither needs any earlier output.

#include "literals.cuh"
#include "sequences.cuh"

// A thread block is one warp. Those with a y of 0 take sequences, which are slower, and the others
// literals. Any number of them along x share the blocks.
extern "C" __global__ void __launch_bounds__(WARP)
zstd_decode_blocks(const u8* __restrict__ source, const Row* __restrict__ rows, i64 row_count,
                   Block* blocks, i64 most_blocks, const Taken* __restrict__ taken, u64* scratch,
                   i64* statuses) {
  __shared__ union {
    SequenceDecoder sequences;
    LiteralDecoder literals;
  } decoder;
  const u32 count = min(row_count + i64(taken->blocks), most_blocks);
  for (u32 number = blockIdx.x; number < count; number += gridDim.x) {
    Block& block = blocks[number];
    if (blockIdx.y == 0 ? !block.sequence_count : block.literal_kind == RAW) continue;
    const Row& row = rows[block.row];
    const Bytes stream = {source + row.start, u32(row.size())};
    u64* const sequences = scratch + block.scratch;
    u8* const literals = reinterpret_cast<u8*>(sequences + block.sequence_count);
    __syncwarp();
    const bool is_sound = blockIdx.y == 0 ? decoder.sequences.decode(stream, block, sequences)
                                          : decoder.literals.decode(stream, block, literals);
    if (!is_sound && lane() == 0)
      atomicExch(reinterpret_cast<u64*>(statuses + block.row), u64(BAD_BLOCK));
  }
}
