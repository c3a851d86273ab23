// Half precision. Arithmetic goes through float. On x86-64, _Float16 needs GCC 12 or Clang 15.
#pragma once

#if defined(__aarch64__)
using simt_half = __fp16;
#else
using simt_half = _Float16;
#endif

struct __half_raw {
  unsigned short x;
};

struct __half {
  simt_half value;
  __half() = default;
  __half(__half_raw raw) : value(simt::bit_cast<simt_half>(raw)) {}
  template <class T, class = simt::If<simt::is_number<T>, void>> __half(T x) : value(x) {}
  operator float() const { return value; }
  operator __half_raw() const { return simt::bit_cast<__half_raw>(value); }
};
using half = __half;

inline half __float2half(float x) { return x; }
inline half __float2half_rn(float x) { return x; }
inline half __double2half(double x) { return x; }
inline float __half2float(half x) { return x; }
inline half __ushort_as_half(unsigned short x) { return __half_raw{x}; }
inline unsigned short __half_as_ushort(half x) { return __half_raw(x).x; }

inline half __hadd(half a, half b) { return float(a) + float(b); }
inline half __hsub(half a, half b) { return float(a) - float(b); }
inline half __hmul(half a, half b) { return float(a) * float(b); }
inline half __hdiv(half a, half b) { return float(a) / float(b); }
inline half __hfma(half a, half b, half c) { return double(a.value) * b + c; }
