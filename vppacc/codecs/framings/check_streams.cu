// Finds the first chunk with a stream that did not decode to its size.

#include "chunk.cuh"

// Each is 0, or counts the chunks from the culprit to the last, so that the first culprit wins.
struct Verdict {
  u64 damaged;
  u64 for_host;
};

// A thread block of any size takes one chunk. `remaining` counts from the first of these `chunks`.
extern "C" __global__ void check_streams(const Chunk* __restrict__ chunks, i64 remaining,
                                         const Row* __restrict__ streams,
                                         const i64* __restrict__ statuses, Verdict* verdict) {
  const Chunk& chunk = chunks[blockIdx.x];
  const i64 end = chunk.first_row + (chunk.end_block - chunk.first_block) * chunk.streams;
  for (i64 row = chunk.first_row + threadIdx.x; row < end; row += blockDim.x)
    if (statuses[row] != streams[row].room)
      atomicMax(statuses[row] == FOR_HOST ? &verdict->for_host : &verdict->damaged,
                u64(remaining - blockIdx.x));
}
