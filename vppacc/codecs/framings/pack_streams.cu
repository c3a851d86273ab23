// Makes whole chunks of the streams that a codec has left in their slots, with no gaps between.
//
// Every chunk has the same `count` streams. The host adds up the chunks' sizes between the two
// kernels, since it has to allocate the output.

#include "../lanes.cuh"
#include "plan.cuh"

// What a chunk holds of one stream.
struct Entry {
  bool is_raw;
  u32 word_size;  // the few bytes after bitshuffle's last block have no size before them
  u32 size;
};

__device__ inline Entry entry_of(const Chunk& chunk, const Row& stream, i64 compressed_size) {
  const bool is_rest = stream.start >= chunk.blocked_bytes;
  const bool is_raw = is_rest || stays_raw(chunk, compressed_size, stream.size());
  return {is_raw, u32(is_rest ? 0 : SIZE_WORD), u32(is_raw ? stream.size() : compressed_size)};
}

// One warp finds where in its chunk each stream goes, and the size of that chunk.
extern "C" __global__ void place_streams(const Plan* __restrict__ plan,
                                         const Row* __restrict__ streams, u32 count,
                                         const i64* __restrict__ sizes, i64* __restrict__ places,
                                         i64* __restrict__ chunk_sizes) {
  const Chunk chunk = plan->chunk;
  const i64 first = i64(blockIdx.x) * count;
  i64 at = start_of_streams(chunk);
  for (u32 done = 0; done < count; done += WARP) {
    const u32 i = done + threadIdx.x;
    const Entry entry = i < count ? entry_of(chunk, streams[i], sizes[first + i]) : Entry{};
    const u32 taken = entry.word_size + entry.size, end = running_sum(taken);
    if (i < count) places[first + i] = at + end - taken;
    at += __shfl_sync(ALL_LANES, end, WARP - 1);
  }
  if (threadIdx.x == 0)
    chunk_sizes[blockIdx.x] = must_be_stored(chunk, at) ? size_if_stored(chunk) : at;
}

__device__ inline void copy_together(u8* __restrict__ to, const u8* __restrict__ from, u32 size) {
#pragma unroll 8
  for (u32 i = threadIdx.x; i < size; i += blockDim.x) to[i] = from[i];
}

// A thread block of any size moves one stream. Chunk n lies from `bounds[n]` to `bounds[n + 1]`.
extern "C" __global__ void pack_streams(const Plan* __restrict__ plan,
                                        const Row* __restrict__ streams, u32 count,
                                        const i64* __restrict__ sizes,
                                        const i64* __restrict__ places,
                                        const i64* __restrict__ bounds, const u8* unshuffled,
                                        const u8* shuffled, const u8* slots, i64 slots_pitch,
                                        u8* target) {
  const Chunk& chunk = plan->chunk;
  const u32 number = blockIdx.x / count, i = blockIdx.x % count;
  const Row stream = streams[i];
  const i64 chunk_size = bounds[number + 1] - bounds[number];
  const i64 raw_start = number * chunk.nbytes + stream.start;
  u8* const out = target + bounds[number];
  if (i == 0 && threadIdx.x == 0) put_header(*plan, chunk_size, out);
  if (must_be_stored(chunk, chunk_size))
    return copy_together(out + chunk.header_size + stream.start, unshuffled + raw_start,
                         stream.size());

  const Entry entry = entry_of(chunk, stream, sizes[blockIdx.x]);
  const i64 at = places[blockIdx.x];
  if (threadIdx.x == 0) {
    if (i % chunk.streams == 0) put_block_offset(chunk, i / chunk.streams, at, out);
    if (entry.word_size) put_size_word(chunk, entry.size, out + at);
  }
  const u8* from =
      entry.is_raw ? shuffled + raw_start : slots + number * slots_pitch + stream.place;
  copy_together(out + at + entry.word_size, from, entry.size);
}
