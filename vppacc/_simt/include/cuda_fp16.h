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
#define SIMT_ALIAS(after) half##after
#include "simt/narrow.h"
