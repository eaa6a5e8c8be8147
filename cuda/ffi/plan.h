// A launch plan, as jax_cutlass/_kernels/plan.py writes it. docs/formats.md gives the format.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace jax_cutlass::ffi {

inline constexpr int64_t kPlanVersion = 3;

struct BufferNeed {
  int64_t bytes;
  int64_t alignment;
};

// A result that may lie exactly over an operand, as each element is read before it is written.
struct InPlacePair {
  int64_t operand;
  int64_t result;

  bool operator==(const InPlacePair&) const = default;
};

// A word of the kernel's parameter that receives an address in a buffer.
struct PointerSlot {
  int64_t word;
  int64_t buffer;
  int64_t offset_bytes;
};

// Sixteen words of the kernel's parameter that receive a tensor map of rank three.
struct TensorMapSlot {
  int64_t word;
  int64_t buffer;
  int64_t offset_bytes;
  int64_t element_bytes;
  bool rounds_to_tf32;
  std::array<uint64_t, 3> sizes;
  std::array<uint64_t, 2> stride_bytes;
  std::array<uint32_t, 3> box;
  int64_t swizzle_bytes;
};

struct KernelLaunch {
  std::string_view name;
  std::string_view digest;
  std::string_view image;
  uint32_t image_checksum;
  uint32_t blocks;
  uint32_t threads;
  uint32_t cluster;
  uint32_t shared_bytes;
  std::string_view parameter;
  std::vector<PointerSlot> pointers;
  std::vector<TensorMapSlot> maps;
  // The word of the parameter that receives the address of a counter.
  std::optional<int64_t> counter_word;
};

// Its views point into the two attributes that it was parsed from.
struct Plan {
  std::vector<BufferNeed> buffers;
  // Whether `buffers` gives a 4-bit element a whole byte.
  bool counts_nibbles_as_bytes = false;
  std::vector<InPlacePair> in_place;
  std::vector<KernelLaunch> steps;
};

// Throws std::invalid_argument unless the plan is whole and stays inside its own buffers.
Plan parse_plan(std::string_view plan, std::string_view images);

// The CRC-32 of zlib.
uint32_t checksum(std::string_view bytes);

}  // namespace jax_cutlass::ffi
