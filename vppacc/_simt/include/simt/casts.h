// Notices a cast from a float to an integer that may give another value here than on a GPU.
//
// For `emu`, kernels are built with -fsanitize=float-cast-overflow. The compiler then calls
// `note_cast` for each value that does not fit.
#pragma once
#include "block.h"
#include "traits.h"

namespace simt {

struct CastType {  // the compiler fixes the layout of these two
  unsigned short kind;
  unsigned short size;  // of a float, in bits; of an integer, twice log2 of that, plus 1 if signed
};
struct Cast {
  const char* file;
  unsigned line, column;
  const CastType *from, *to;
};

static __thread const Cast* unlike_cast;
static bool keeps_conversions;  // see epilogue.h

// `value` does not fit the integer's type.
SIMT_INLINE bool converts_as_on_a_gpu(const Cast& cast, double value) {
  if (keeps_conversions) return false;
  bool is_signed = cast.to->size & 1;
  unsigned bits = 1 << cast.to->size / 2;
#ifdef __clang__
  if (bits < 32) return false;  // a GPU saturates at 32 bits, and then drops the upper ones
#endif
  // x86-64 converts to most unsigned types with a signed instruction, which x86.s cannot tell from
  // a signed cast. Arm has unsigned ones, but a mistake should show wherever it is tested.
  if (!is_signed) return value >= 0 && value < 0x1p31;
#if defined(__aarch64__) || defined(__clang__)
  if (value != value) return cast.from->size == 32 && bits <= 32;  // they turn every NaN to zero
#endif
  return true;
}

__attribute__((used, no_sanitize("thread"))) static void note_cast(const Cast* cast, Word bits)
    asm("__ubsan_handle_float_cast_overflow");
static void note_cast(const Cast* cast, Word bits) {
  double value = cast->from->size == 32 ? bit_cast<float>(unsigned(bits)) : bit_cast<double>(bits);
  if (!unlike_cast && !converts_as_on_a_gpu(*cast, value)) unlike_cast = cast;
}

// The first such cast on this thread since the last call, or null.
extern "C" __attribute__((visibility("default"))) const Cast* simt_take_unlike_cast() {
  const Cast* cast = unlike_cast;
  unlike_cast = nullptr;
  return cast;
}

}  // namespace simt
