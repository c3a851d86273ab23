// Half precision. On x86-64, _Float16 needs GCC 12 or Clang 15.
#pragma once

namespace simt {
struct half_format {
#if defined(__aarch64__)
  using Native = __fp16;
#else
  using Native = _Float16;
#endif
  template <class T> static unsigned short encode(T x) {
    return bit_cast<unsigned short>(Native(x));
  }
  static float decode(unsigned short bits) { return bit_cast<Native>(bits); }
};
}  // namespace simt

#define SIMT_NAMED(before, after) before##half##after
#define SIMT_TYPE(after) __half##after
#include "simt/narrow.h"
using half = __half;

#ifndef SIMT_CORE_ONLY
using half2 = __half2;
inline half2 __half2half2(half x) { return {x, x}; }

#define CUDART_ZERO_FP16 __ushort_as_half(0x0000)
#define CUDART_NEG_ZERO_FP16 __ushort_as_half(0x8000)
#define CUDART_MIN_DENORM_FP16 __ushort_as_half(0x0001)
#define CUDART_ONE_FP16 __ushort_as_half(0x3C00)
#define CUDART_MAX_NORMAL_FP16 __ushort_as_half(0x7BFF)
#define CUDART_INF_FP16 __ushort_as_half(0x7C00)
#define CUDART_NAN_FP16 __ushort_as_half(0x7FFF)
#endif
