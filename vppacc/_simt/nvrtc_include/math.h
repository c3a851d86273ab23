// NVRTC knows the functions, for `float` and for `double`. This adds the macros, and the
// overloads that take integers or a mix of types. The odd names keep clear of a source's macros.
#pragma once
#include "../include/simt/signature.h"

#define HUGE_VALF __builtin_bit_cast(float, 0x7F800000)
#define HUGE_VAL ((double)HUGE_VALF)
#define INFINITY HUGE_VALF
#define NAN __builtin_bit_cast(float, 0x7FC00000)

#define M_E 2.718281828459045
#define M_LOG2E 1.4426950408889634
#define M_LOG10E 0.4342944819032518
#define M_LN2 0.6931471805599453
#define M_LN10 2.302585092994046
#define M_PI 3.141592653589793
#define M_PI_2 1.5707963267948966
#define M_PI_4 0.7853981633974483
#define M_1_PI 0.3183098861837907
#define M_2_PI 0.6366197723675814
#define M_2_SQRTPI 1.1283791670955126
#define M_SQRT2 1.4142135623730951
#define M_SQRT1_2 0.7071067811865476

#define SIMT_EACH_UNARY(X)                                                                 \
  X(sqrt) X(cbrt) X(fabs) X(exp) X(exp2) X(expm1) X(log) X(log2) X(log10) X(log1p) X(logb) \
  X(sin) X(cos) X(tan) X(asin) X(acos) X(atan) X(sinh) X(cosh) X(tanh) X(asinh) X(acosh)   \
  X(atanh) X(erf) X(erfc) X(lgamma) X(tgamma) X(floor) X(ceil) X(trunc) X(round) X(rint)   \
  X(nearbyint)
#define SIMT_EACH_BINARY(X) \
  X(pow) X(atan2) X(hypot) X(fmin) X(fmax) X(fdim) X(fmod) X(remainder) X(copysign) X(nextafter)

namespace simt {
// `double`, if the types are built-in numbers.
template <bool SimtAreNumbers> struct Promotion {};
template <> struct Promotion<true> { typedef double type; };
template <class SimtLeft, class SimtRight = SimtLeft>
using Promoted =
    typename Promotion<Kind<SimtLeft>::value != 'V' && Kind<SimtRight>::value != 'V'>::type;
}  // namespace simt

#define SIMT_PROMOTE_ONE(name) \
  template <class SimtNumber>  \
  __device__ simt::Promoted<SimtNumber> name(SimtNumber x) { return name(double(x)); }
#define SIMT_PROMOTE_TWO(name)                                                   \
  template <class SimtLeft, class SimtRight>                                     \
  __device__ simt::Promoted<SimtLeft, SimtRight> name(SimtLeft x, SimtRight y) { \
    return name(double(x), double(y));                                           \
  }
SIMT_EACH_UNARY(SIMT_PROMOTE_ONE)
SIMT_EACH_BINARY(SIMT_PROMOTE_TWO)
#undef SIMT_PROMOTE_ONE
#undef SIMT_PROMOTE_TWO
