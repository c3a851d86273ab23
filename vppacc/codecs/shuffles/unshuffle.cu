// Undoes the shuffle of each block, from one array into the same place in another.

#include "block.cuh"
#include "transpose.cuh"

// The grid's x is the block's row in the table, and the thread blocks along y share it.
extern "C" __global__ void unshuffle(const u8* __restrict__ shuffled,
                                     const Block* __restrict__ blocks, u8* __restrict__ target) {
  const Block block = blocks[blockIdx.x];
  const u8* in = shuffled + block.place;
  u8* out = target + block.place;
  const u32 first = blockIdx.y * blockDim.x + threadIdx.x, step = gridDim.y * blockDim.x;
  const u32 size = block.size, item_size = block.item_size;
  const u32 items = block.shuffle == UNSHUFFLED ? 0 : size / item_size;

  if (block.shuffle == BY_BYTES) {
#pragma unroll 4
    for (u32 i = first; i < items * item_size; i += step)
      out[i] = in[i % item_size * items + i / item_size];
  } else {
    // A thread makes one byte of each item in a group of eight.
    const u32 groups = items / 8;
    for (u32 i = first; i < groups * item_size; i += step) {
      const u32 group = i / item_size, byte = i % item_size;
      u64 bits = 0;
#pragma unroll
      for (u32 k = 0; k < 8; k++) bits |= u64(in[(8 * byte + k) * groups + group]) << 8 * k;
      bits = transposed(bits);
#pragma unroll
      for (u32 k = 0; k < 8; k++) out[(8 * group + k) * item_size + byte] = u8(bits >> 8 * k);
    }
  }
  for (u32 i = items * item_size + first; i < size; i += step) out[i] = in[i];
}
