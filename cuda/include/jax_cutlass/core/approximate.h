// Cheap functions for results of 16 bits or fewer. docs/numerics.md lists their errors.
#pragma once

#include <jax_cutlass/arch/arithmetic.h>

namespace jax_cutlass::approximate {

JC_DEVICE float tanh(float x) { return arch::approximate_tanh(x); }
JC_DEVICE float exp2(float x) { return arch::approximate_exp2(x); }
JC_DEVICE float log2(float x) { return arch::approximate_log2(x); }
JC_DEVICE float sqrt(float x) { return arch::approximate_sqrt(x); }
JC_DEVICE float rsqrt(float x) { return arch::approximate_rsqrt(x); }
JC_DEVICE float div(float a, float b) { return arch::approximate_divide(a, b); }

// By way of tanh it would be cheaper, but would lose the small values.
JC_DEVICE float logistic(float x) {
  return arch::approximate_reciprocal(1 + exp2(-1.44269504f * x));
}

// Near zero these two use their series, where the general form would cancel.
JC_DEVICE float expm1(float x) {
  const float series = x * (1 + x * (0.5f + x * (1.0f / 6)));
  const float general = exp2(1.44269504f * x) - 1;
  return fabsf(x) < 0.03125f ? series : general;
}

JC_DEVICE float log1p(float x) {
  const float series = x * (1 + x * (-0.5f + x * (1.0f / 3)));
  const float general = 0.693147181f * log2(1 + x);
  return fabsf(x) < 0.03125f ? series : general;
}

// The polynomial is a minimax fit to log2(erfc(x)) on [0, 9.3], beyond which erfc underflows. Its
// weight, 1 / (0.25 + 2 x^2), follows the error that rounding x to 16 bits would cause.
JC_DEVICE float erfc(float x) {
  const float a = fabsf(x);
  float power = -7.87766385e-6f;
  power = power * a + 2.67354451e-4f;
  power = power * a - 3.77304223e-3f;
  power = power * a + 2.94668172e-2f;
  power = power * a - 0.146211699f;
  power = power * a - 0.920522273f;
  power = power * a - 1.62753642f;
  const float tail = exp2(power * a);
  return x < 0 ? 2 - tail : tail;
}

}  // namespace jax_cutlass::approximate
