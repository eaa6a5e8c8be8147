// Names an element format at run time, so that one compiled instruction serves all of them.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::emulator {

enum class Type { kFloat16, kBFloat16, kTFloat32, kFloat64, kInt8, kE4M3, kE5M2 };

template <class Element>
consteval Type type_of() {
  if constexpr (kSame<Element, Float16>) return Type::kFloat16;
  if constexpr (kSame<Element, BFloat16>) return Type::kBFloat16;
  if constexpr (kSame<Element, TFloat32>) return Type::kTFloat32;
  if constexpr (kSame<Element, double>) return Type::kFloat64;
  if constexpr (kSame<Element, int8>) return Type::kInt8;
  if constexpr (kSame<Element, Float8E4M3>) return Type::kE4M3;
  if constexpr (kSame<Element, Float8E5M2>) return Type::kE5M2;
}

}  // namespace jax_cutlass::emulator
