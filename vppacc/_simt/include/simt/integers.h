// The integer intrinsics.
#pragma once
#include "block.h"

SIMT_INLINE int __popc(unsigned x) { return __builtin_popcount(x); }
SIMT_INLINE int __popcll(unsigned long long x) { return __builtin_popcountll(x); }
SIMT_INLINE int __ffs(int x) { return __builtin_ffs(x); }
SIMT_INLINE int __ffsll(long long x) { return __builtin_ffsll(x); }
SIMT_INLINE int __clz(int x) { return x ? __builtin_clz(x) : 32; }
SIMT_INLINE int __clzll(long long x) { return x ? __builtin_clzll(x) : 64; }

SIMT_INLINE unsigned long long __brevll(unsigned long long x) {
  x = (x & 0x5555555555555555) << 1 | (x >> 1 & 0x5555555555555555);
  x = (x & 0x3333333333333333) << 2 | (x >> 2 & 0x3333333333333333);
  x = (x & 0x0F0F0F0F0F0F0F0F) << 4 | (x >> 4 & 0x0F0F0F0F0F0F0F0F);
  return __builtin_bswap64(x);
}
SIMT_INLINE unsigned __brev(unsigned x) { return __brevll(x) >> 32; }

namespace simt {
SIMT_INLINE Word join(unsigned low, unsigned high) { return Word(high) << 32 | low; }
}

SIMT_INLINE unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  unsigned result = 0;
  for (int i = 0; i < 4; i++) {
    unsigned byte = selector >> 4 * i & 7;
    result |= (simt::join(low, high) >> 8 * byte & 0xFF) << 8 * i;
  }
  return result;
}

SIMT_INLINE unsigned __funnelshift_lc(unsigned low, unsigned high, unsigned shift) {
  return simt::join(low, high) << (shift < 32 ? shift : 32) >> 32;
}
SIMT_INLINE unsigned __funnelshift_rc(unsigned low, unsigned high, unsigned shift) {
  return simt::join(low, high) >> (shift < 32 ? shift : 32);
}
SIMT_INLINE unsigned __funnelshift_l(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_lc(low, high, shift % 32);
}
SIMT_INLINE unsigned __funnelshift_r(unsigned low, unsigned high, unsigned shift) {
  return __funnelshift_rc(low, high, shift % 32);
}

SIMT_INLINE int __mulhi(int a, int b) { return (long long)a * b >> 32; }
SIMT_INLINE unsigned __umulhi(unsigned a, unsigned b) { return simt::Word(a) * b >> 32; }
SIMT_INLINE long long __mul64hi(long long a, long long b) { return (__int128)a * b >> 64; }
SIMT_INLINE unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return (unsigned __int128)a * b >> 64;
}
SIMT_INLINE int __mul24(int a, int b) {
  return (long long)(int(unsigned(a) << 8) >> 8) * (int(unsigned(b) << 8) >> 8);
}
SIMT_INLINE unsigned __umul24(unsigned a, unsigned b) { return (a & 0xFFFFFF) * (b & 0xFFFFFF); }
SIMT_INLINE int __hadd(int a, int b) { return ((long long)a + b) >> 1; }
SIMT_INLINE int __rhadd(int a, int b) { return ((long long)a + b + 1) >> 1; }
SIMT_INLINE unsigned __uhadd(unsigned a, unsigned b) { return (simt::Word(a) + b) >> 1; }
SIMT_INLINE unsigned __urhadd(unsigned a, unsigned b) { return (simt::Word(a) + b + 1) >> 1; }
SIMT_INLINE unsigned __sad(int a, int b, unsigned sum) {
  return sum + (a > b ? unsigned(a) - b : unsigned(b) - a);
}
SIMT_INLINE unsigned __usad(unsigned a, unsigned b, unsigned sum) {
  return sum + (a > b ? a - b : b - a);
}

// The position of the `offset`th set bit from `base`, upwards or downwards; all ones if none.
inline unsigned __fns(unsigned mask, unsigned base, int offset) {
  if (offset == 0) return mask >> base & 1 ? base : ~0u;
  int step = offset > 0 ? 1 : -1;
  for (unsigned bit = base; bit < 32; bit += step)
    if (mask >> bit & 1 && (offset -= step) == 0) return bit;
  return ~0u;
}

SIMT_INLINE int __dp4a(int a, int b, int sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += (signed char)(a >> bit) * (signed char)(b >> bit);
  return sum;
}
SIMT_INLINE unsigned __dp4a(unsigned a, unsigned b, unsigned sum) {
  for (int bit = 0; bit < 32; bit += 8) sum += (a >> bit & 0xFF) * (b >> bit & 0xFF);
  return sum;
}

// Four bytes or two half-words at once.
#define SIMT_PACKED_AS(name, bits, result)                      \
  SIMT_INLINE unsigned name(unsigned left, unsigned right) {    \
    constexpr unsigned ones = (1u << bits) - 1;                 \
    unsigned packed = 0;                                        \
    for (int bit = 0; bit < 32; bit += bits) {                  \
      unsigned a = left >> bit & ones, b = right >> bit & ones; \
      packed |= ((result) & ones) << bit;                       \
    }                                                           \
    return packed;                                              \
  }
#define SIMT_PACKED(name, result) \
  SIMT_PACKED_AS(name##4, 8, result) SIMT_PACKED_AS(name##2, 16, result)
SIMT_PACKED(__vadd, a + b)
SIMT_PACKED(__vsub, a - b)
SIMT_PACKED(__vminu, a < b ? a : b)
SIMT_PACKED(__vmaxu, a > b ? a : b)
SIMT_PACKED(__vabsdiffu, a > b ? a - b : b - a)
SIMT_PACKED(__vcmpeq, a == b ? ones : 0)
SIMT_PACKED(__vcmpne, a != b ? ones : 0)
SIMT_PACKED(__vseteq, a == b)
SIMT_PACKED(__vsetne, a != b)
#undef SIMT_PACKED
#undef SIMT_PACKED_AS
