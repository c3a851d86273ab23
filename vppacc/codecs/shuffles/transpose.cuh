// The heart of the shuffle of bits on a device. It is its own inverse.

#include "../common.cuh"

// Takes the word's bytes as the rows of an 8 x 8 matrix of bits. It exchanges the corners of every
// 2 x 2 square, then of every 4 x 4, and then of the whole.
__device__ inline u64 transposed(u64 bits) {
  const u64 corners[] = {0x00aa00aa00aa00aa, 0x0000cccc0000cccc, 0x00000000f0f0f0f0};
#pragma unroll
  for (int level = 0; level < 3; level++) {
    const int distance = 7 << level;
    const u64 different = (bits ^ bits >> distance) & corners[level];
    bits ^= different ^ different << distance;
  }
  return bits;
}
