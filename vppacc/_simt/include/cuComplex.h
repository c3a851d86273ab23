// Complex numbers as pairs of floats or doubles.
#pragma once

using cuFloatComplex = float2;
using cuDoubleComplex = double2;
using cuComplex = cuFloatComplex;

#define SIMT_COMPLEX(C, T, f)                                                                 \
  inline C make_##C(T real, T imaginary) { return {real, imaginary}; }                        \
  inline T cuCreal##f(C a) { return a.x; }                                                    \
  inline T cuCimag##f(C a) { return a.y; }                                                    \
  inline T cuCabs##f(C a) { return hypot##f(a.x, a.y); }                                      \
  inline C cuConj##f(C a) { return {a.x, -a.y}; }                                             \
  inline C cuCadd##f(C a, C b) { return {a.x + b.x, a.y + b.y}; }                             \
  inline C cuCsub##f(C a, C b) { return {a.x - b.x, a.y - b.y}; }                             \
  inline C cuCmul##f(C a, C b) { return {a.x * b.x - a.y * b.y, a.x * b.y + a.y * b.x}; }     \
  inline C cuCfma##f(C a, C b, C c) { return cuCadd##f(cuCmul##f(a, b), c); }                 \
  inline C cuCdiv##f(C a, C b) {                                                              \
    T length = cuCabs##f(b); /* dividing by it twice avoids its square, which may overflow */ \
    return cuCmul##f({a.x / length, a.y / length}, {b.x / length, -b.y / length});            \
  }
SIMT_COMPLEX(cuFloatComplex, float, f)
SIMT_COMPLEX(cuDoubleComplex, double, )

inline cuComplex make_cuComplex(float real, float imaginary) { return {real, imaginary}; }
inline cuDoubleComplex cuComplexFloatToDouble(cuFloatComplex a) { return {a.x, a.y}; }
inline cuFloatComplex cuComplexDoubleToFloat(cuDoubleComplex a) { return {float(a.x), float(a.y)}; }
