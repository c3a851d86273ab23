// For narrow.h: the operators and functions of 16-bit floats and of their pairs.

// These macros apply a function of single values to both halves of a pair.
#define SIMT_PAIR_1(pair, single) \
  inline SIMT_TWO pair(SIMT_TWO a) { return {single(a.x), single(a.y)}; }
#define SIMT_PAIR_2(pair, single) \
  inline SIMT_TWO pair(SIMT_TWO a, SIMT_TWO b) { return {single(a.x, b.x), single(a.y, b.y)}; }
#define SIMT_PAIR_3(pair, single)                            \
  inline SIMT_TWO pair(SIMT_TWO a, SIMT_TWO b, SIMT_TWO c) { \
    return {single(a.x, b.x, c.x), single(a.y, b.y, c.y)};   \
  }

// The operators are templates, so that they take only operands of exactly these types. An
// expression that mixes a `half` with a `float` is then computed in `float`.
#define SIMT_IF_ONE(Result) template <class T> simt::If<simt::is_one_of<T, SIMT_ONE>, Result>
#define SIMT_OPERATOR(op, single, pair)                                                 \
  SIMT_PAIR_2(pair, single)                                                             \
  SIMT_IF_ONE(T) operator op(T a, T b) { return single(a, b); }                         \
  SIMT_IF_ONE(T&) operator op##=(T& a, simt::Exactly<T> b) { return a = single(a, b); } \
  inline SIMT_TWO operator op(SIMT_TWO a, SIMT_TWO b) { return pair(a, b); }            \
  inline SIMT_TWO& operator op##=(SIMT_TWO& a, SIMT_TWO b) { return a = pair(a, b); }
SIMT_OPERATOR(+, __hadd, __hadd2)
SIMT_OPERATOR(-, __hsub, __hsub2)
SIMT_OPERATOR(*, __hmul, __hmul2)
SIMT_OPERATOR(/, __hdiv, __h2div)
SIMT_PAIR_3(__hfma2, __hfma)

#define SIMT_FUNCTION(single, pair, result)                          \
  inline SIMT_ONE single(SIMT_ONE a) { float x = a; return result; } \
  SIMT_PAIR_1(pair, single)
SIMT_FUNCTION(__habs, __habs2, fabsf(x))
SIMT_FUNCTION(__hneg, __hneg2, -x)
SIMT_FUNCTION(hrcp, h2rcp, 1 / x)
SIMT_FUNCTION(htanh_approx, h2tanh_approx, tanhf(x))
#define SIMT_AS_IN_C(name) SIMT_FUNCTION(h##name, h2##name, name##f(x))
SIMT_AS_IN_C(sqrt) SIMT_AS_IN_C(rsqrt) SIMT_AS_IN_C(sin) SIMT_AS_IN_C(cos) SIMT_AS_IN_C(tanh)
SIMT_AS_IN_C(exp) SIMT_AS_IN_C(exp2) SIMT_AS_IN_C(exp10)
SIMT_AS_IN_C(log) SIMT_AS_IN_C(log2) SIMT_AS_IN_C(log10)
SIMT_AS_IN_C(floor) SIMT_AS_IN_C(ceil) SIMT_AS_IN_C(trunc) SIMT_AS_IN_C(rint)

SIMT_IF_ONE(T) operator+(T a) { return a; }
SIMT_IF_ONE(T) operator-(T a) { return __hneg(a); }
inline SIMT_TWO operator+(SIMT_TWO a) { return a; }
inline SIMT_TWO operator-(SIMT_TWO a) { return __hneg2(a); }

#define SIMT_STEP(op, T, step)                      \
  inline T& operator op(T& a) { return a += step; } \
  inline T operator op(T& a, int) { T old = a; op a; return old; }
SIMT_STEP(++, SIMT_ONE, 1)
SIMT_STEP(--, SIMT_ONE, -1)
SIMT_STEP(++, SIMT_TWO, SIMT_TWO(1, 1))
SIMT_STEP(--, SIMT_TWO, SIMT_TWO(-1, -1))

// The _rn forms are never fused with the next operation, and no form is here.
#define SIMT_ROUNDED_AND_CLAMPED(name)                                                   \
  inline SIMT_ONE name##_rn(SIMT_ONE a, SIMT_ONE b) { return name(a, b); }               \
  inline SIMT_ONE name##_sat(SIMT_ONE a, SIMT_ONE b) { return __saturatef(name(a, b)); } \
  SIMT_PAIR_2(name##2_rn, name##_rn)                                                     \
  SIMT_PAIR_2(name##2_sat, name##_sat)
SIMT_ROUNDED_AND_CLAMPED(__hadd)
SIMT_ROUNDED_AND_CLAMPED(__hsub)
SIMT_ROUNDED_AND_CLAMPED(__hmul)
inline SIMT_ONE __hfma_sat(SIMT_ONE a, SIMT_ONE b, SIMT_ONE c) {
  return __saturatef(__hfma(a, b, c));
}
inline SIMT_ONE __hfma_relu(SIMT_ONE a, SIMT_ONE b, SIMT_ONE c) {
  float result = __hfma(a, b, c);
  return result < 0 ? 0 : result;
}
SIMT_PAIR_3(__hfma2_sat, __hfma_sat)
SIMT_PAIR_3(__hfma2_relu, __hfma_relu)
inline SIMT_TWO __hcmadd(SIMT_TWO a, SIMT_TWO b, SIMT_TWO c) {  // each pair is a complex number
  return {__hfma(-a.y, b.y, __hfma(a.x, b.x, c.x)), __hfma(a.x, b.y, __hfma(a.y, b.x, c.y))};
}

inline bool __hisnan(SIMT_ONE a) { return __builtin_isnan(float(a)); }
inline int __hisinf(SIMT_ONE a) { return __builtin_isinf_sign(float(a)); }
SIMT_PAIR_1(__hisnan2, __hisnan)

// Of equal values, `a` wins if its sign is the right one: -0 counts as less than +0.
#define SIMT_EXTREME(name, op, sign)                                          \
  inline SIMT_ONE name(SIMT_ONE a, SIMT_ONE b) {                              \
    return a op b || __hisnan(b) || (a == b && a.bits >> 15 == sign) ? a : b; \
  }                                                                           \
  inline SIMT_ONE name##_nan(SIMT_ONE a, SIMT_ONE b) {                        \
    return __hisnan(a) ? a : __hisnan(b) ? b : name(a, b);                    \
  }                                                                           \
  SIMT_PAIR_2(name##2, name)                                                  \
  SIMT_PAIR_2(name##2_nan, name##_nan)
SIMT_EXTREME(__hmin, <, 1)
SIMT_EXTREME(__hmax, >, 0)

// A comparison of pairs gives 1.0 or 0.0 for each half, a mask of both, or whether both hold.
#define SIMT_TEST(name, result)                                               \
  inline bool __h##name(SIMT_ONE a, SIMT_ONE b) { return result; }            \
  SIMT_PAIR_2(__h##name##2, __h##name)                                        \
  inline unsigned __h##name##2_mask(SIMT_TWO a, SIMT_TWO b) {                 \
    return __h##name(a.x, b.x) * 0xFFFFu | __h##name(a.y, b.y) * 0xFFFF0000u; \
  }                                                                           \
  inline bool __hb##name##2(SIMT_TWO a, SIMT_TWO b) { return __h##name##2_mask(a, b) == ~0u; }
// The form that ends in u, for unordered, also holds if either value is a NaN.
#define SIMT_COMPARISON(name, op, for_pairs)               \
  SIMT_TEST(name, !__hisnan(a) && !__hisnan(b) && a op b)  \
  SIMT_TEST(name##u, __hisnan(a) || __hisnan(b) || a op b) \
  inline bool operator op(SIMT_TWO a, SIMT_TWO b) { return for_pairs(a, b); }
SIMT_COMPARISON(eq, ==, __hbeq2)
SIMT_COMPARISON(ne, !=, __hbneu2)
SIMT_COMPARISON(lt, <, __hblt2)
SIMT_COMPARISON(le, <=, __hble2)
SIMT_COMPARISON(gt, >, __hbgt2)
SIMT_COMPARISON(ge, >=, __hbge2)
