// Compresses the streams of an array's chunks, each with one warp.

#include "compress.cuh"

// Every chunk has the same `count` streams, of at most BLOCK_BYTES. The pitches are the distances
// from one chunk to the next.
extern "C" __global__ void __launch_bounds__(WARP, RESIDENT_WARPS)
lz4_compress_streams(const u8* __restrict__ source, i64 source_pitch,
                     const Row* __restrict__ streams, u32 count, u8* target, i64 target_pitch,
                     i64* sizes) {
  const i64 chunk = blockIdx.x / count;
  const Row stream = streams[blockIdx.x % count];
  const u8* in = source + chunk * source_pitch + stream.start;
  // Small numbers have few different words, so a fifth byte leads to longer matches.
  const u32 size = encode<5>(in, stream.size(), target + chunk * target_pitch + stream.place);
  if (threadIdx.x == 0) sizes[blockIdx.x] = size;
}
