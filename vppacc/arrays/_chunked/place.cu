// Copies boxes of items out of decoded chunks, to their places in the output.

#include "../../codecs/common.cuh"

// The steps along one axis, in bytes.
struct Steps {
  i64 source;
  i64 target;
};

// Evenly spaced runs of bytes, each of which is in one piece in both arrays.
struct Box {
  const u8* source;
  u8* target;
  const i64* counts;
  const Steps* steps;
  int rank;
  i64 run;

  // Makes the runs as long as they can be, which leaves fewer axes and allows wider words.
  __device__ void join_runs() {
    for (; rank; run *= counts[--rank]) {
      const Steps last = steps[rank - 1];
      if (counts[rank - 1] > 1 && (last.source != run || last.target != run)) return;
    }
  }

  // The size of the widest word that every run can be moved in.
  __device__ u32 widest_word() const {
    u32 bits = sizeof(uint4) | run | u64(source) | u64(target);
#pragma unroll 1
    for (int axis = 0; axis < rank; axis++)
      if (counts[axis] > 1) bits |= steps[axis].source | steps[axis].target;
    return bits & -bits;
  }
};

template <class Word> __device__ inline Word with_bytes_reversed(Word word) {
  Word reversed = 0;
#pragma unroll
  for (u32 i = 0; i < sizeof(Word); i++) reversed = reversed << 8 | (word >> 8 * i & 0xff);
  return reversed;
}

// Finding a word takes divisions, so a thread moves a batch of words along one axis for each that
// it finds. That is the first long axis, so that neighbouring threads move neighbouring words.
template <class Word, bool SWAPS = false> __device__ inline void copy(const Box& box) {
  constexpr int BATCH = sizeof(Word) < 8 ? 8 : 4;
  // The words of a run are one more axis.
  const auto count_of = [&](int axis) -> u64 {
    return axis < box.rank ? box.counts[axis] : u64(box.run) / sizeof(Word);
  };
  const auto steps_of = [&](int axis) {
    return axis < box.rank ? box.steps[axis] : Steps{sizeof(Word), sizeof(Word)};
  };

  int along = 0;
  u64 length = count_of(0), across = 1;
#pragma unroll 1
  for (int axis = 1; axis <= box.rank; axis++) {
    const u64 count = count_of(axis);
    const bool is_better = length < BATCH && count > length;
    across *= is_better ? length : count;
    if (is_better) along = axis, length = count;
  }
  const u64 gap = (length + BATCH - 1) / BATCH;  // between the words of a batch
  const Steps leap = {i64(gap) * steps_of(along).source, i64(gap) * steps_of(along).target};

  for (u64 i = blockIdx.y * blockDim.x + threadIdx.x; i < gap * across;
       i += gridDim.y * blockDim.x) {
    const u8* from = box.source;
    u8* to = box.target;
    u64 rest = i, first = 0;
    for (int axis = box.rank; rest; axis--) {
      const u64 count = axis == along ? gap : count_of(axis);
      if (count == 1) continue;  // a division takes a GPU far longer than this test
      const u64 quotient = rest < count ? 0 : rest / count, position = rest - quotient * count;
      from += position * steps_of(axis).source;
      to += position * steps_of(axis).target;
      if (axis == along) first = position;
      rest = quotient;
    }
    Word words[BATCH];
#pragma unroll
    for (int k = 0; k < BATCH; k++)
      if (first + k * gap < length)
        words[k] = *reinterpret_cast<const Word*>(from + k * leap.source);
#pragma unroll
    for (int k = 0; k < BATCH; k++) {
      if (first + k * gap >= length) break;
      if constexpr (SWAPS) words[k] = with_bytes_reversed(words[k]);
      *reinterpret_cast<Word*>(to + k * leap.target) = words[k];
    }
  }
}

// `table` has the `Steps` of the `rank` axes, and then a row for each box: an offset in `source`,
// one in `target`, and a count for each axis. The grid's x is the row, and the thread blocks along
// y share it. Unless `swapped` is 0, it is the size of the words whose bytes are to be reversed.
extern "C" __global__ void place(const u8* __restrict__ source, const i64* __restrict__ table,
                                 int rank, i64 item_size, u32 swapped, u8* __restrict__ target) {
  const i64* row = table + 2 * rank + i64(blockIdx.x) * (2 + rank);
  const Steps* steps = reinterpret_cast<const Steps*>(table);
  Box box = {source + row[0], target + row[1], row + 2, steps, rank, item_size};
  box.join_runs();
  switch (swapped) {
    case 2: return copy<u16, true>(box);
    case 4: return copy<u32, true>(box);
    case 8: return copy<u64, true>(box);
  }
  switch (box.widest_word()) {
    case 1: return copy<u8>(box);
    case 2: return copy<u16>(box);
    case 4: return copy<u32>(box);
    case 8: return copy<u64>(box);
    default: return copy<uint4>(box);
  }
}
