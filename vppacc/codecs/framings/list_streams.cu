// Finds the streams of each chunk, and writes the tables that the next kernels work from.
//
// Every stream is first marked as missing. One that cannot be found inside its chunk stays so, and
// the decoder then gives it a status that says so.

#include "chunk.cuh"

// A hop through device memory takes some hundred cycles. So the threads bring the upload into shared
// memory a window at a time, and all read that in step.
class Window {
  static constexpr i64 VECTOR = sizeof(uint4), MOST_VECTORS = 2048;
  i64 start = 0, end = 0;

 public:
  // The bytes from `at` on, of which a size word's are there. `at` never goes back.
  __device__ const u8* show(const u8* data, i64 at, i64 chunk_end) {
    __shared__ uint4 vectors[MOST_VECTORS];
    if (at + SIZE_WORD > end) {
      start = at / VECTOR * VECTOR;
      const int count = min(i64(MOST_VECTORS), (chunk_end - start + VECTOR - 1) / VECTOR);
      const uint4* from = reinterpret_cast<const uint4*>(data + start);
      end = start + count * VECTOR;
      __syncthreads();
#pragma unroll 8
      for (int i = threadIdx.x; i < count; i += blockDim.x) vectors[i] = from[i];
      __syncthreads();
    }
    return reinterpret_cast<const u8*>(vectors) + (at - start);
  }
};

// HDF5's two filters put each block after its size, so the sizes can only be walked in turn.
__device__ inline void walk(const u8* data, const Chunk& chunk, Row* streams) {
  Window window;
  const i64 blocks = whole_blocks(chunk);
  i64 at = chunk.start + chunk.header_size;
  for (i64 number = 0; number < min(blocks, chunk.end_block); number++) {
    if (at + SIZE_WORD > chunk.end) return;
    const i64 size = big_endian(window.show(data, at, chunk.end));
    at += SIZE_WORD;
    if (size > chunk.end - at) return;
    if (threadIdx.x == 0 && number >= chunk.first_block)
      found(chunk, at, size, streams[number - chunk.first_block]);
    at += size;
  }
  if (threadIdx.x == 0 && chunk.end_block > blocks)
    find_rest(chunk, at, streams[blocks - chunk.first_block]);
}

// A thread block of any size takes one chunk. `data` starts and ends on a vector's boundary.
extern "C" __global__ void list_streams(const u8* __restrict__ data,
                                        const Chunk* __restrict__ chunks, Row* streams,
                                        Block* blocks) {
  const Chunk chunk = chunks[blockIdx.x];
  for (i64 number = chunk.first_block + threadIdx.x; number < chunk.end_block;
       number += blockDim.x) {
    const Block block = block_of(chunk, number);
    const i64 row = chunk.first_row + (number - chunk.first_block) * chunk.streams;
    lay_out(chunk, block, streams + row);
    for (i64 i = 0; i < chunk.streams; i++) blocks[row + i] = i ? Block{0, 0, 1, UNSHUFFLED} : block;
    if (chunk.layout == BLOSC) {
      find_blosc(data, chunk, number, streams + row);
    } else if (chunk.layout == STORED || chunk.layout == BARE) {
      streams[row].start = chunk.start + chunk.header_size + number * chunk.block_size;
      streams[row].flagged_size =
          chunk.layout == STORED ? block.size + UNCOMPRESSED : chunk.end - streams[row].start;
    }
  }
  if (chunk.layout == BITSHUFFLE || chunk.layout == PLAIN_LZ4) {
    __syncthreads();
    walk(data, chunk, streams + chunk.first_row);
  }
}
