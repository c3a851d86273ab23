// Mathematics. The C library's functions are declared as <math.h> does, and the overloads are
// templates, so that a source may still include that header.
#pragma once
#include "signature.h"
#include "traits.h"

#define SIMT_MATH(Result, name, parameters, arguments)                                       \
  extern "C" Result(double) name parameters(double) noexcept;                                \
  extern "C" Result(float) name##f parameters(float) noexcept;                               \
  template <class T> simt::If<simt::is_one_of<T, float>, Result(float)> name parameters(T) { \
    return name##f arguments;                                                                \
  }
#define SIMT_SAME(T) T
#define SIMT_INT(T) int
#define SIMT_LONG(T) long
#define SIMT_LONG_LONG(T) long long
#define SIMT_X(T) (T x)
#define SIMT_XY(T) (T x, T y)
#define SIMT_XYZ(T) (T x, T y, T z)
#define SIMT_X_INT(T) (T x, int y)
#define SIMT_X_INT_OUT(T) (T x, int* y)
#define SIMT_X_OUT(T) (T x, T* y)
#define SIMT_UNARY(name) SIMT_MATH(SIMT_SAME, name, SIMT_X, (x))
#define SIMT_BINARY(name) SIMT_MATH(SIMT_SAME, name, SIMT_XY, (x, y))

SIMT_UNARY(sqrt) SIMT_UNARY(cbrt) SIMT_UNARY(fabs)
SIMT_UNARY(exp) SIMT_UNARY(exp2) SIMT_UNARY(exp10) SIMT_UNARY(expm1)
SIMT_UNARY(log) SIMT_UNARY(log2) SIMT_UNARY(log10) SIMT_UNARY(log1p) SIMT_UNARY(logb)
SIMT_UNARY(sin) SIMT_UNARY(cos) SIMT_UNARY(tan)
SIMT_UNARY(asin) SIMT_UNARY(acos) SIMT_UNARY(atan)
SIMT_UNARY(sinh) SIMT_UNARY(cosh) SIMT_UNARY(tanh)
SIMT_UNARY(asinh) SIMT_UNARY(acosh) SIMT_UNARY(atanh)
SIMT_UNARY(erf) SIMT_UNARY(erfc) SIMT_UNARY(lgamma) SIMT_UNARY(tgamma)
SIMT_UNARY(floor) SIMT_UNARY(ceil) SIMT_UNARY(trunc)
SIMT_UNARY(round) SIMT_UNARY(rint) SIMT_UNARY(nearbyint)
SIMT_BINARY(pow) SIMT_BINARY(atan2) SIMT_BINARY(hypot)
SIMT_BINARY(fmin) SIMT_BINARY(fmax) SIMT_BINARY(fdim)
SIMT_BINARY(fmod) SIMT_BINARY(remainder) SIMT_BINARY(copysign) SIMT_BINARY(nextafter)
SIMT_MATH(SIMT_SAME, fma, SIMT_XYZ, (x, y, z))
SIMT_MATH(SIMT_SAME, ldexp, SIMT_X_INT, (x, y))
SIMT_MATH(SIMT_SAME, scalbn, SIMT_X_INT, (x, y))
SIMT_MATH(SIMT_SAME, frexp, SIMT_X_INT_OUT, (x, y))
SIMT_MATH(SIMT_SAME, modf, SIMT_X_OUT, (x, y))
SIMT_MATH(SIMT_INT, ilogb, SIMT_X, (x))
SIMT_MATH(SIMT_LONG, lrint, SIMT_X, (x))
SIMT_MATH(SIMT_LONG, lround, SIMT_X, (x))
SIMT_MATH(SIMT_LONG_LONG, llrint, SIMT_X, (x))
SIMT_MATH(SIMT_LONG_LONG, llround, SIMT_X, (x))

extern "C" {
int abs(int) noexcept;
long labs(long) noexcept;
long long llabs(long long) noexcept;
double nan(const char*) noexcept;
float nanf(const char*) noexcept;
void sincos(double x, double* sine, double* cosine) noexcept;
void sincosf(float x, float* sine, float* cosine) noexcept;
}

namespace simt {
template <class T> constexpr bool is_float = is_one_of<T, float, double>;
template <class T> constexpr bool is_number = Kind<T>::value != 'V';

// A GPU's conversions saturate. A NaN gives zero, or only the top bit if either type has 64 bits.
template <class Integer, class Float> SIMT_INLINE Integer saturate(Float x) {
  constexpr bool is_signed = Integer(-1) < 0;
  constexpr Integer highest = ~0ull >> (64 - 8 * sizeof(Integer) + is_signed), lowest = ~highest;
  constexpr Integer top_bit = 1ull << (8 * sizeof(Integer) - 1);
  if (x != x) return sizeof(Float) == 8 || sizeof(Integer) == 8 ? top_bit : 0;
  return x <= Float(lowest) ? lowest : x >= Float(highest) ? highest : Integer(x);
}
}  // namespace simt

template <class T> simt::If<simt::is_float<T>, bool> isnan(T x) { return __builtin_isnan(x); }
template <class T> simt::If<simt::is_float<T>, bool> isinf(T x) { return __builtin_isinf(x); }
template <class T> simt::If<simt::is_float<T>, bool> isfinite(T x) { return __builtin_isfinite(x); }
template <class T> simt::If<simt::is_float<T>, bool> signbit(T x) { return __builtin_signbit(x); }
template <class T> simt::If<simt::is_float<T>, T> abs(T x) { return fabs(x); }
template <class T> simt::If<simt::is_one_of<T, long, long long>, T> abs(T x) { return llabs(x); }

// As on a GPU, a NaN loses.
#define SIMT_PICK(name, wins)                                                                   \
  template <class A, class B, class = simt::If<simt::is_number<A> && simt::is_number<B>, void>> \
  SIMT_INLINE constexpr auto name(A left, B right) {                                            \
    decltype(left + right) a = left, b = right;                                                 \
    return wins || b != b ? a : b;                                                              \
  }
SIMT_PICK(min, a < b)
SIMT_PICK(max, a > b)
SIMT_INLINE unsigned umin(unsigned a, unsigned b) { return min(a, b); }
SIMT_INLINE unsigned umax(unsigned a, unsigned b) { return max(a, b); }

SIMT_INLINE double rsqrt(double x) { return 1 / sqrt(x); }
SIMT_INLINE float rsqrtf(float x) { return 1 / sqrtf(x); }
SIMT_INLINE float rsqrt(float x) { return rsqrtf(x); }
SIMT_INLINE double normcdf(double x) { return erfc(-x / sqrt(2.0)) / 2; }
SIMT_INLINE float normcdff(float x) { return normcdf(x); }
SIMT_INLINE float fdividef(float x, float y) { return x / y; }
SIMT_INLINE float __fdividef(float x, float y) { return x / y; }
SIMT_INLINE float __saturatef(float x) { return min(max(x, 0.0f), 1.0f); }

// Macros, because glibc's <math.h> declares functions of these names and does not export them.
#define __expf expf
#define __exp10f exp10f
#define __logf logf
#define __log2f log2f
#define __log10f log10f
#define __powf powf
#define __sinf sinf
#define __cosf cosf
#define __tanf tanf
#define __sincosf sincosf

// The volatile result keeps an operation from being fused with the next.
#define SIMT_ROUNDED(name, parameters, result)                                                \
  SIMT_INLINE float __f##name##_rn parameters(float) { volatile float r = result; return r; } \
  SIMT_INLINE double __d##name##_rn parameters(double) { volatile double r = result; return r; }
SIMT_ROUNDED(add, SIMT_XY, x + y)
SIMT_ROUNDED(sub, SIMT_XY, x - y)
SIMT_ROUNDED(mul, SIMT_XY, x * y)
SIMT_ROUNDED(div, SIMT_XY, x / y)
SIMT_ROUNDED(rcp, SIMT_X, 1 / x)
SIMT_ROUNDED(sqrt, SIMT_X, sqrt(x))
SIMT_INLINE float __fmaf_rn(float x, float y, float z) { return fmaf(x, y, z); }
SIMT_INLINE double __fma_rn(double x, double y, double z) { return fma(x, y, z); }

#define SIMT_TO_INTEGER(name, Float, Integer, rounded) \
  SIMT_INLINE Integer name(Float x) { return simt::saturate<Integer>(rounded); }
#define SIMT_CONVERT(Float, name, Integer)                           \
  SIMT_TO_INTEGER(__##Float##2##name##_rn, Float, Integer, rint(x))  \
  SIMT_TO_INTEGER(__##Float##2##name##_rz, Float, Integer, x)        \
  SIMT_TO_INTEGER(__##Float##2##name##_ru, Float, Integer, ceil(x))  \
  SIMT_TO_INTEGER(__##Float##2##name##_rd, Float, Integer, floor(x)) \
  SIMT_INLINE Float __##name##2##Float##_rn(Integer x) { return x; }
SIMT_CONVERT(float, int, int)
SIMT_CONVERT(float, uint, unsigned)
SIMT_CONVERT(float, ll, long long)
SIMT_CONVERT(float, ull, unsigned long long)
SIMT_CONVERT(double, int, int)
SIMT_CONVERT(double, uint, unsigned)
SIMT_CONVERT(double, ll, long long)
SIMT_CONVERT(double, ull, unsigned long long)
SIMT_INLINE float __double2float_rn(double x) { return x; }

SIMT_INLINE float __int_as_float(int x) { return simt::bit_cast<float>(x); }
SIMT_INLINE float __uint_as_float(unsigned x) { return simt::bit_cast<float>(x); }
SIMT_INLINE int __float_as_int(float x) { return simt::bit_cast<int>(x); }
SIMT_INLINE unsigned __float_as_uint(float x) { return simt::bit_cast<unsigned>(x); }
SIMT_INLINE double __longlong_as_double(long long x) { return simt::bit_cast<double>(x); }
SIMT_INLINE long long __double_as_longlong(double x) { return simt::bit_cast<long long>(x); }
SIMT_INLINE int __double2hiint(double x) { return __double_as_longlong(x) >> 32; }
SIMT_INLINE int __double2loint(double x) { return __double_as_longlong(x); }
SIMT_INLINE double __hiloint2double(int high, int low) {
  return __longlong_as_double((unsigned long long)high << 32 | unsigned(low));
}
