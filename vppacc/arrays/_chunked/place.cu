// Copies boxes of items out of decoded chunks, to their places in the output.

#include "../../codecs/common.cuh"

// The steps along one axis, in bytes.
struct Axis {
  i64 source;
  i64 target;
};

template <class Word> __device__ inline Word with_bytes_reversed(Word word) {
  Word reversed = 0;
#pragma unroll
  for (u32 i = 0; i < sizeof(Word); i++) reversed = reversed << 8 | (word >> 8 * i & 0xff);
  return reversed;
}

// A row of `boxes` has an offset in `source`, one in `target`, and a count for each of the `rank`
// axes. The grid's x is the row, and the thread blocks along y share it.
template <class Word>
__global__ void place(const u8* __restrict__ source, const i64* __restrict__ boxes,
                      const Axis* __restrict__ axes, int rank, bool swaps,
                      u8* __restrict__ target) {
  const i64* box = boxes + i64(blockIdx.x) * (2 + rank);
  const i64* counts = box + 2;
  i64 words = 1;
  for (int axis = 0; axis < rank; axis++) words *= counts[axis];
  for (i64 i = blockIdx.y * blockDim.x + threadIdx.x; i < words; i += gridDim.y * blockDim.x) {
    i64 from = box[0], to = box[1], rest = i;
    for (int axis = rank - 1; rest; axis--) {
      if (counts[axis] == 1) continue;  // a division takes a GPU far longer than this test
      const i64 position = rest % counts[axis];
      rest /= counts[axis];
      from += position * axes[axis].source;
      to += position * axes[axis].target;
    }
    const Word word = *reinterpret_cast<const Word*>(source + from);
    *reinterpret_cast<Word*>(target + to) = swaps ? with_bytes_reversed(word) : word;
  }
}
