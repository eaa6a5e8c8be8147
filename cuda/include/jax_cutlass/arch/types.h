// The plain types that instructions take. No standard header is available under NVRTC.
#pragma once

#include <jax_cutlass/arch/platform.h>

namespace jax_cutlass {

using int8 = signed char;
using int16 = short;
using int32 = int;
using int64 = long long;
using uint8 = unsigned char;
using uint16 = unsigned short;
using uint32 = unsigned int;
using uint64 = unsigned long long;

// Element formats that C++ lacks. They only name a format: core/element.h gives their values.
struct Float16;
struct BFloat16;
struct TFloat32;
struct Float8E4M3;
struct Float8E5M2;
struct Float8E8M0;
struct Float4E2M1;
struct Int4;
struct UInt4;

using SharedAddress = uint32;
using GlobalAddress = uint64;

inline constexpr int kWarpSize = 32;
inline constexpr int kWarpgroupSize = 128;

// The registers of one memory access. One of under four bytes fills the low end of a word.
template <int Bytes>
struct Words {
  static constexpr int kCount = (Bytes + 3) / 4;
  uint32 word[kCount];
};

// A CUtensorMap, which the host encodes.
struct alignas(64) TensorMap {
  uint64 opaque[16];
};

// A position in a tensor map: along the contiguous axis, across lines, and across planes.
struct TmaCoord {
  int inner;
  int outer;
  int plane;
};

template <class A, class B>
inline constexpr bool kSame = false;
template <class A>
inline constexpr bool kSame<A, A> = true;

template <class To, class From>
JC_DEVICE To bit_cast(const From& from) {
  static_assert(sizeof(To) == sizeof(From));
  To to;
  memcpy(&to, &from, sizeof(To));
  return to;
}

}  // namespace jax_cutlass
