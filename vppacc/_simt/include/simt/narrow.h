// A float of 16 bits. This is included once for `half` and once for `bfloat16`, with two macros
// that spell the names: SIMT_TYPE for types, and SIMT_NAMED for functions.
//
// Arithmetic is done in `float` and then rounded. A float has over twice the digits, so that gives
// the same result as a single rounding.

#define SIMT_ONE SIMT_TYPE()

struct SIMT_TYPE(_raw) {
  unsigned short x;
};

struct SIMT_ONE {
  using Format = simt::SIMT_NAMED(, _format);
  unsigned short bits;

  SIMT_ONE() = default;
  SIMT_ONE(SIMT_TYPE(_raw) raw) : bits(raw.x) {}
  template <class T, class = simt::If<simt::is_number<T> || __is_same(T, long double), void>>
  SIMT_ONE(T x) : bits(Format::encode(x)) {}
  operator float() const { return Format::decode(bits); }
  operator SIMT_TYPE(_raw)() const { return {bits}; }

  // For `volatile` arrays. The two templates leave the type trivial to copy.
  template <class = void> SIMT_ONE(const volatile SIMT_ONE& other) : bits(other.bits) {}
  template <class = void> void operator=(SIMT_ONE other) volatile { bits = other.bits; }
  operator float() const volatile { return Format::decode(bits); }
};

inline SIMT_ONE SIMT_NAMED(__float2, )(float x) { return x; }
inline SIMT_ONE SIMT_NAMED(__float2, _rn)(float x) { return x; }
inline SIMT_ONE SIMT_NAMED(__double2, )(double x) { return x; }
inline float SIMT_NAMED(__, 2float)(SIMT_ONE x) { return x; }
inline SIMT_ONE SIMT_NAMED(__ushort_as_, )(unsigned short x) { return SIMT_TYPE(_raw){x}; }
inline unsigned short SIMT_NAMED(__, _as_ushort)(SIMT_ONE x) { return x.bits; }

inline SIMT_ONE __hadd(SIMT_ONE a, SIMT_ONE b) { return float(a) + float(b); }
inline SIMT_ONE __hsub(SIMT_ONE a, SIMT_ONE b) { return float(a) - float(b); }
inline SIMT_ONE __hmul(SIMT_ONE a, SIMT_ONE b) { return float(a) * float(b); }
inline SIMT_ONE __hdiv(SIMT_ONE a, SIMT_ONE b) { return float(a) / float(b); }
inline SIMT_ONE __hfma(SIMT_ONE a, SIMT_ONE b, SIMT_ONE c) {
  return double(a) * double(b) + double(c);
}

#ifndef SIMT_CORE_ONLY
#define SIMT_TWO SIMT_TYPE(2)
#include "narrow_conversions.h"
#include "narrow_math.h"
#undef SIMT_TWO
#endif

#undef SIMT_ONE
#undef SIMT_TYPE
#undef SIMT_NAMED
