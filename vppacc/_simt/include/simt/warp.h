// Barriers, and the functions that the lanes of a warp call together.
#pragma once
#include "thread.h"
#include "traits.h"

namespace simt {

template <class T> SIMT_INLINE Word to_word(T value) {
  static_assert(sizeof(T) <= sizeof(Word), "warp functions take at most 8 bytes");
  Word word = 0;
  __builtin_memcpy(&word, &value, sizeof value);
  return word;
}

// A lane outside the caller's segment of `width` lanes stands for the caller's own.
template <class T> SIMT_INLINE T shuffle(Lanes mask, T value, unsigned source, unsigned width) {
  if ((source ^ self->lane) >= width) source = self->lane;
  __builtin_memcpy(&value, &exchange(mask, to_word(value)).values[source], sizeof value);
  return value;
}

SIMT_INLINE Lanes match(Lanes mask, Word value) {
  const Warp& warp = exchange(mask, value);
  return warp.released & lanes_where([&](unsigned lane) { return warp.values[lane] == value; });
}

template <class T, class Combine>
SIMT_INLINE T reduce(Lanes mask, T value, T neutral, Combine combine) {
  const Warp& warp = exchange(mask, to_word(value));
  Lanes group = mask & warp.released;
  T result = neutral;
#pragma GCC unroll 1  // leaves the loop to the vectorizer
  for (unsigned lane = 0; lane < WARP_SIZE; lane++) {
    T present = -T((group & LANE_BITS.of[lane]) != 0);
    result = combine(result, (T(warp.values[lane]) & present) | (neutral & ~present));
  }
  return result;
}

}  // namespace simt

SIMT_INLINE void __syncthreads() { simt::barrier(false); }
SIMT_INLINE int __syncthreads_count(int vote) { return simt::barrier(vote); }
SIMT_INLINE int __syncthreads_or(int vote) { return simt::barrier(vote) != 0; }
SIMT_INLINE int __syncthreads_and(int vote) { return simt::barrier(!vote) == 0; }
SIMT_INLINE void __syncwarp(unsigned mask = ~0u) { simt::exchange(mask, 0); }
SIMT_INLINE void __nanosleep(unsigned) { simt::yield(); }

SIMT_INLINE unsigned __ballot_sync(unsigned mask, int vote) {
  const simt::Warp& warp = simt::exchange(mask, vote != 0);
  return mask & warp.released & warp.nonzero;
}
SIMT_INLINE int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
SIMT_INLINE int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
SIMT_INLINE int __uni_sync(unsigned mask, int vote) {
  unsigned votes = __ballot_sync(mask, vote);
  return votes == 0 || votes == (mask & simt::self->warp->released);
}

// The lanes that have reached the same call. Each use of the macro has a tag of its own.
#define __activemask() simt::match(0, 0xAC71'0000'0000'0000 + __COUNTER__)

template <class T> SIMT_INLINE unsigned __match_any_sync(unsigned mask, T value) {
  return mask & simt::match(mask, simt::to_word(value));
}
template <class T> SIMT_INLINE unsigned __match_all_sync(unsigned mask, T value, int* all_match) {
  unsigned matches = __match_any_sync(mask, value);
  *all_match = matches == (mask & simt::self->warp->released);
  return *all_match ? mask : 0;
}

// As CUDA's overloads do, these promote a type narrower than `int`.
template <class T> SIMT_INLINE auto __shfl_sync(unsigned mask, T value, int lane, int width = 32) {
  unsigned source = (simt::self->lane & -width) | (lane & (width - 1));
  return simt::shuffle(mask, +value, source, width);
}
template <class T>
SIMT_INLINE auto __shfl_up_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return simt::shuffle(mask, +value, simt::self->lane - delta % 32, width);
}
template <class T>
SIMT_INLINE auto __shfl_down_sync(unsigned mask, T value, unsigned delta, int width = 32) {
  return simt::shuffle(mask, +value, simt::self->lane + delta % 32, width);
}
template <class T>
SIMT_INLINE auto __shfl_xor_sync(unsigned mask, T value, int flip, int width = 32) {
  unsigned lane = simt::self->lane, source = lane ^ (flip & 31);
  // Unlike the others, it may read from an earlier segment.
  return simt::shuffle(mask, +value, source, source < lane ? 32 : width);
}

#define SIMT_REDUCE(name, T, neutral, result)                                         \
  SIMT_INLINE T __reduce_##name##_sync(unsigned mask, T value) {                      \
    return simt::reduce(mask, value, T(neutral), [](T a, T b) { return T(result); }); \
  }
SIMT_REDUCE(add, int, 0, unsigned(a) + unsigned(b))
SIMT_REDUCE(min, int, __INT_MAX__, a < b ? a : b)
SIMT_REDUCE(max, int, ~__INT_MAX__, a > b ? a : b)
SIMT_REDUCE(add, unsigned, 0, a + b)
SIMT_REDUCE(min, unsigned, ~0, a < b ? a : b)
SIMT_REDUCE(max, unsigned, 0, a > b ? a : b)
SIMT_REDUCE(and, unsigned, ~0, a & b)
SIMT_REDUCE(or, unsigned, 0, a | b)
SIMT_REDUCE(xor, unsigned, 0, a ^ b)
#undef SIMT_REDUCE
