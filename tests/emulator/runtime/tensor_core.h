// The arithmetic that mma and wgmma share.
#pragma once

#include <algorithm>
#include <array>

#include "formats.h"

namespace jax_cutlass::emulator {

// One row of A or one column of B, along an instruction's K.
using Line = std::array<double, 32>;

// Lane t of a group of four holds registers t and 4 + t of a line's eight.
inline void decode_register(Type type, const void* registers, int index, int place, Line& line) {
  const int count = std::max(1, 4 / bytes_of(type));
  for (int item = 0; item < count; ++item) {
    line[place * count + item] = decode(type, registers, index * count + item);
  }
}

// The fp8 instructions align their terms to the largest, keep 14 bits of each, and drop the rest.
inline float truncating_dot(const Line& a, const Line& b, double start) {
  double largest = std::fabs(start);
  double exact = start;
  for (int k = 0; k < 32; ++k) {
    largest = std::max(largest, std::fabs(a[k] * b[k]));
    exact += a[k] * b[k];
  }
  if (largest == 0 || !std::isfinite(exact)) return exact;
  const double scale = std::ldexp(1.0, 13 - std::ilogb(largest));
  int32 units = start * scale;
  for (int k = 0; k < 32; ++k) units += int32(a[k] * b[k] * scale);
  return units / scale;
}

// Adds a dot product to an accumulator of the type that goes with `type`, or overwrites it.
inline void multiply_add(Type type, const Line& a, const Line& b, void* sum, bool accumulate) {
  if (is_float8(type)) {
    float& value = *static_cast<float*>(sum);
    value = truncating_dot(a, b, accumulate ? value : 0);
    return;
  }
  double parts[4] = {};
  for (int k = 0, depth = std::max(8, 32 / bytes_of(type)); k < depth; k += 4) {
    for (int part = 0; part < 4; ++part) parts[part] += a[k + part] * b[k + part];
  }
  const double dot = (parts[0] + parts[1]) + (parts[2] + parts[3]);
  const auto add = [&](auto* value, auto term) { *value = accumulate ? *value + term : term; };
  if (type == Type::kInt8) {
    add(static_cast<uint32*>(sum), uint32(int32(dot)));
  } else if (type == Type::kFloat64) {
    add(static_cast<double*>(sum), dot);
  } else {
    add(static_cast<float*>(sum), dot);
  }
}

}  // namespace jax_cutlass::emulator
