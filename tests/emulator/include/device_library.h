// What NVRTC declares without being asked. Every kernel is compiled with this in front of it.
#pragma once

#define JC_UNARY(name) \
  double name(double); \
  float name##f(float);
#define JC_BINARY(name)        \
  double name(double, double); \
  float name##f(float, float);

// clang-format off
extern "C" {
JC_UNARY(acos) JC_UNARY(acosh) JC_UNARY(asin) JC_UNARY(asinh) JC_UNARY(atan) JC_UNARY(atanh)
JC_UNARY(cbrt) JC_UNARY(ceil) JC_UNARY(cos) JC_UNARY(cosh) JC_UNARY(erf) JC_UNARY(erfc)
JC_UNARY(exp) JC_UNARY(exp2) JC_UNARY(expm1) JC_UNARY(fabs) JC_UNARY(floor) JC_UNARY(lgamma)
JC_UNARY(log) JC_UNARY(log1p) JC_UNARY(log2) JC_UNARY(rint) JC_UNARY(round) JC_UNARY(sin)
JC_UNARY(sinh) JC_UNARY(sqrt) JC_UNARY(tan) JC_UNARY(tanh) JC_UNARY(trunc)
JC_BINARY(atan2) JC_BINARY(copysign) JC_BINARY(fmax) JC_BINARY(fmin) JC_BINARY(fmod)
JC_BINARY(nextafter) JC_BINARY(pow)
double fma(double, double, double);
float fmaf(float, float, float);
}
// clang-format on

#undef JC_UNARY
#undef JC_BINARY

// The host's library lacks these.
double erfinv(double x);
inline float erfinvf(float x) { return erfinv(x); }
inline double rsqrt(double x) { return 1 / sqrt(x); }
inline float rsqrtf(float x) { return rsqrt(x); }
