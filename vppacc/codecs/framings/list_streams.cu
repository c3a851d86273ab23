// Finds the streams of each chunk, and writes the tables that the next kernels work from.
//
// Every stream is first marked as missing. One that cannot be found inside its chunk stays so, and
// the decoder then gives it a status that says so.

#include "chunk.cuh"

constexpr u32 THREADS = 256;  // as in shuffles/__init__.py

// A hop through device memory takes some hundred cycles. So the threads bring the chunk into shared
// memory a window at a time, and all read that in step. The next window is meanwhile on its way to
// their registers.
class Window {
  static constexpr u32 VECTOR = sizeof(uint4), SHARE = 8;  // the vectors that a thread brings
  // Windows overlap, so a size word that starts within this many bytes is there in full.
  static constexpr u32 STRIDE = (THREADS * SHARE - 1) * VECTOR;

  const u8* const data;
  const i64 end;
  i64 start = -2ll * STRIDE, fetched_start = start;
  uint4 fetched[SHARE] = {};

  __device__ static uint4* vectors() {
    __shared__ uint4 shown[THREADS * SHARE];
    return shown;
  }

  __device__ void fetch(i64 from) {
    fetched_start = from;
    const i64 mine = from + threadIdx.x * VECTOR;
    const int left = min(end - mine, i64(THREADS * SHARE * VECTOR));
#pragma unroll
    for (int i = 0; i < int(SHARE); i++)
      if (i * int(THREADS * VECTOR) < left)
        fetched[i] = reinterpret_cast<const uint4*>(data + mine)[i * THREADS];
  }

 public:
  __device__ Window(const u8* data, i64 end) : data(data), end(end) {}

  // Brings in the size word at `at`, which never goes back, and gives its offset in the window.
  __device__ u32 show(i64 at) {
    if (at >= start + STRIDE) {
      // Long streams jump over the next window, so fetching that would only hold them up.
      const bool is_near = at < start + 2 * STRIDE;
      if (at >= fetched_start + STRIDE) fetch(at & -i64(VECTOR));
      start = fetched_start;
      __syncthreads();
#pragma unroll
      for (u32 i = 0; i < SHARE; i++) vectors()[i * THREADS + threadIdx.x] = fetched[i];
      __syncthreads();
      if (is_near) fetch(start + STRIDE);
    }
    return at - start;
  }

  // The size words before this offset lie within both the window and the chunk.
  __device__ u32 limit() const { return min(end - SIZE_WORD + 1 - start, i64(STRIDE)); }

  __device__ u32 size_at(u32 offset) const {
    const u32* words = reinterpret_cast<const u32*>(vectors()) + offset / 4;
    return __byte_perm(words[0], words[1], 0x0123 + 0x1111 * (offset % 4));
  }
};

// HDF5's two filters put each block after its size, so the sizes can only be walked in turn. Each
// thread remembers one hop of a round, and checks and records it afterwards, so hops stay short.
__device__ inline void walk(const u8* data, const Chunk& chunk, Row* streams) {
  Window window(data, chunk.end);
  const i64 blocks = whole_blocks(chunk), wanted = min(blocks, chunk.end_block);
  i64 at = chunk.start + chunk.header_size;
  for (i64 first = 0; first < wanted; first += THREADS) {
    const u32 hops = min(wanted - first, i64(THREADS));
    u32 hop = 0, my_size = 0;
    i64 my_end = 0;
    while (hop < hops && at + SIZE_WORD <= chunk.end) {
      u64 offset = window.show(at);
      const i64 origin = at - offset;
      const u32 limit = window.limit();
      do {
        const u32 size = window.size_at(offset);
        offset += SIZE_WORD + size;
        if (hop == threadIdx.x) my_size = size, my_end = origin + offset;
      } while (++hop < hops && offset < limit);
      at = origin + offset;
    }
    const i64 row = first + threadIdx.x - chunk.first_block;
    if (threadIdx.x < hop && row >= 0 && my_end <= chunk.end)
      found(chunk, my_end - my_size, my_size, streams[row]);
    if (hop < hops) return;
  }
  if (threadIdx.x == 0 && chunk.end_block > blocks)
    find_rest(chunk, at, streams[blocks - chunk.first_block]);
}

// A thread block of `THREADS` takes one chunk. `data` starts and ends on a vector's boundary.
extern "C" __global__ void list_streams(const u8* __restrict__ data,
                                        const Chunk* __restrict__ chunks, Row* streams,
                                        Block* blocks) {
  Chunk chunk = chunks[blockIdx.x];
  chunk.first_row -= chunks[0].first_row;  // The tables start with this launch's first chunk.
  for (i64 number = chunk.first_block + threadIdx.x; number < chunk.end_block; number += THREADS) {
    const Block block = block_of(chunk, number);
    const i64 row = chunk.first_row + (number - chunk.first_block) * chunk.streams;
    lay_out(chunk, block, streams + row);
    for (i64 i = 0; i < chunk.streams; i++)
      blocks[row + i] = i ? Block{0, 0, 1, UNSHUFFLED} : block;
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
