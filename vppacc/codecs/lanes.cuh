// The lanes of a warp.

#include "common.cuh"

__device__ inline u32 lane() { return threadIdx.x % WARP; }

// The sum of `value` over this lane and those before it.
__device__ inline u32 running_sum(u32 value) {
#pragma unroll
  for (u32 distance = 1; distance < WARP; distance *= 2) {
    const u32 before = __shfl_up_sync(ALL_LANES, value, distance);
    if (lane() >= distance) value += before;
  }
  return value;
}
