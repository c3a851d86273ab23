// Conversions and arithmetic that round towards zero (_rz), up (_ru) or down (_rd).
#pragma once
#include <fenv.h>

#include "floats.h"

namespace simt {

// Converts to the nearest value, and steps to its neighbour if that was the wrong direction. A
// `long double` holds any 64-bit integer exactly.
template <class Float> Float round_towards(int direction, long double exact) {
  Float nearest(exact);
  if (direction == FE_TONEAREST) return nearest;
  bool outwards = direction == (exact > 0 ? FE_UPWARD : FE_DOWNWARD);
  long double excess = __builtin_fabsl(nearest) - __builtin_fabsl(exact);
  Word bits = 0;  // those of a float's neighbours differ from its own by one
  __builtin_memcpy(&bits, &nearest, sizeof nearest);
  bits += outwards ? excess < 0 : -(excess > 0);
  __builtin_memcpy(&nearest, &bits, sizeof nearest);
  return nearest;
}

// The volatile copies keep the compiler from moving the operation out from between the two calls.
template <class Float, class Operation>
Float compute_towards(int direction, Operation operation, Float x, Float y = 0, Float z = 0) {
  volatile Float operands[] = {x, y, z};
  fesetround(direction);
  volatile Float result = operation(operands[0], operands[1], operands[2]);
  fesetround(FE_TONEAREST);
  return result;
}

}  // namespace simt

#define SIMT_EACH_DIRECTION(X, ...)                                 \
  X(_rz, FE_TOWARDZERO, __VA_ARGS__) X(_ru, FE_UPWARD, __VA_ARGS__) \
  X(_rd, FE_DOWNWARD, __VA_ARGS__)

#define SIMT_ROUND(suffix, direction, name, From, To) \
  inline To name##suffix(From x) { return simt::round_towards<To>(direction, x); }
SIMT_EACH_DIRECTION(SIMT_ROUND, __double2float, double, float)
SIMT_EACH_DIRECTION(SIMT_ROUND, __int2float, int, float)
SIMT_EACH_DIRECTION(SIMT_ROUND, __uint2float, unsigned, float)
SIMT_EACH_DIRECTION(SIMT_ROUND, __ll2float, long long, float)
SIMT_EACH_DIRECTION(SIMT_ROUND, __ull2float, unsigned long long, float)
SIMT_EACH_DIRECTION(SIMT_ROUND, __ll2double, long long, double)
SIMT_EACH_DIRECTION(SIMT_ROUND, __ull2double, unsigned long long, double)

#define SIMT_COMPUTE(suffix, direction, name, T, parameters, result, ...)                       \
  inline T name##suffix parameters(T) {                                                         \
    return simt::compute_towards(direction, [](T x, T y, T z) { return result; }, __VA_ARGS__); \
  }
#define SIMT_DIRECTED(for_float, for_double, ...)                  \
  SIMT_EACH_DIRECTION(SIMT_COMPUTE, for_float, float, __VA_ARGS__) \
  SIMT_EACH_DIRECTION(SIMT_COMPUTE, for_double, double, __VA_ARGS__)
SIMT_DIRECTED(__fadd, __dadd, SIMT_XY, x + y, x, y)
SIMT_DIRECTED(__fsub, __dsub, SIMT_XY, x - y, x, y)
SIMT_DIRECTED(__fmul, __dmul, SIMT_XY, x * y, x, y)
SIMT_DIRECTED(__fdiv, __ddiv, SIMT_XY, x / y, x, y)
SIMT_DIRECTED(__frcp, __drcp, SIMT_X, 1 / x, x)
SIMT_DIRECTED(__fsqrt, __dsqrt, SIMT_X, sqrt(x), x)
SIMT_DIRECTED(__fmaf, __fma, SIMT_XYZ, fma(x, y, z), x, y, z)
