// Compresses the blocks of an LZ4 frame, each with one warp.

#include "compress.cuh"

__device__ inline void put_word(u8* out, u32 value) {
  if (threadIdx.x < 4) out[threadIdx.x] = value >> 8 * threadIdx.x;
}

// Block i of `source` becomes a size word, data and a checksum in slot i of `scratch`.
extern "C" __global__ void __launch_bounds__(WARP, RESIDENT_WARPS)
lz4_compress(const u8* __restrict__ source, i64 source_size, u8* scratch, i64 slot_size,
             Piece* pieces) {
  const i64 block = blockIdx.x;
  const i64 left = source_size - block * BLOCK_BYTES;
  const u32 size = left < BLOCK_BYTES ? left : BLOCK_BYTES;
  const u8* in = source + block * BLOCK_BYTES;
  u8* slot = scratch + block * slot_size;
  u8* data = slot + 4;

  u32 data_size = encode<4>(in, size, data);
  __syncwarp();
  const bool stored = data_size >= size;
  if (stored) {
    data_size = size;
    warp_copy(data, in, size);
    __syncwarp();
  }
  const u32 checksum = warp_xxhash32(data, data_size);
  __syncwarp();
  put_word(slot, stored ? data_size | STORED : data_size);
  put_word(data + data_size, checksum);
  if (threadIdx.x == 0) pieces[block] = {block * slot_size, data_size + 8};
}
