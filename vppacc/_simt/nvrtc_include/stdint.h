// NVRTC has no C library, so this folder gives it the headers that kernels commonly include.
//
// The types are those that libcu++ chooses, so that a source may include both. Such libraries
// also define some of the macros, in other words, which NVRTC only warns about.
#pragma once

#define SIMT_INTEGERS(bits, T)                                             \
  typedef signed T int##bits##_t, int_least##bits##_t, int_fast##bits##_t; \
  typedef unsigned T uint##bits##_t, uint_least##bits##_t, uint_fast##bits##_t;
SIMT_INTEGERS(8, char)
SIMT_INTEGERS(16, short)
SIMT_INTEGERS(32, int)
SIMT_INTEGERS(64, long long)
#undef SIMT_INTEGERS
typedef int64_t intptr_t, intmax_t;
typedef uint64_t uintptr_t, uintmax_t;

// On the host, int64_t is `long` and uint64_t is `size_t`. Here they only have the same sizes.
#define SIMT_MIXED(name, sign)                                           \
  __device__ inline sign long long name(sign long a, sign long long b) { \
    return name((sign long long)a, b);                                   \
  }                                                                      \
  __device__ inline sign long long name(sign long long a, sign long b) { return name(b, a); }
SIMT_MIXED(min, signed) SIMT_MIXED(min, unsigned)
SIMT_MIXED(max, signed) SIMT_MIXED(max, unsigned)
#undef SIMT_MIXED

#define INT8_MIN (-128)
#define INT8_MAX 127
#define UINT8_MAX 255
#define INT16_MIN (-32768)
#define INT16_MAX 32767
#define UINT16_MAX 65535
#define INT32_MIN (-INT32_MAX - 1)
#define INT32_MAX 2147483647
#define UINT32_MAX 4294967295U
#define INT64_MIN (-INT64_MAX - 1)
#define INT64_MAX 9223372036854775807LL
#define UINT64_MAX 18446744073709551615ULL

#define INTPTR_MIN INT64_MIN
#define INTPTR_MAX INT64_MAX
#define UINTPTR_MAX UINT64_MAX
#define INTMAX_MIN INT64_MIN
#define INTMAX_MAX INT64_MAX
#define UINTMAX_MAX UINT64_MAX
#define PTRDIFF_MIN (-PTRDIFF_MAX - 1)
#define PTRDIFF_MAX 9223372036854775807L
#define SIZE_MAX 18446744073709551615UL

#define INT8_C(n) n
#define INT16_C(n) n
#define INT32_C(n) n
#define INT64_C(n) n##LL
#define INTMAX_C(n) n##LL
#define UINT8_C(n) n
#define UINT16_C(n) n
#define UINT32_C(n) n##U
#define UINT64_C(n) n##ULL
#define UINTMAX_C(n) n##ULL
