#include "plan.h"

#include <algorithm>
#include <bit>
#include <cstring>
#include <stdexcept>

#include "migration.h"

namespace jax_cutlass::ffi {
namespace {

static_assert(std::endian::native == std::endian::little);

constexpr int64_t kLaunchStep = 1;
constexpr int64_t kLargest = INT64_MAX;
constexpr int64_t kMostItems = 4096;

void require(bool condition, std::string_view what) {
  if (!condition) throw std::invalid_argument("malformed launch plan: " + std::string(what));
}

class Reader {
 public:
  explicit Reader(std::string_view bytes) : rest_(bytes) {}

  int64_t number(std::string_view what, int64_t lowest, int64_t highest) {
    int64_t value;
    std::memcpy(&value, take(8).data(), 8);
    if (value < lowest || value > highest) require(false, std::string(what) + " is out of range");
    return value;
  }

  // A length, then that many bytes padded to whole words.
  std::string_view text(std::string_view what) {
    const size_t size = number(what, 1, 8 * kMostItems);
    return take((size + 7) / 8 * 8).substr(0, size);
  }

  std::string_view rest() const { return rest_; }

 private:
  std::string_view take(size_t size) {
    require(size <= rest_.size(), "it ends early");
    const std::string_view taken = rest_.substr(0, size);
    rest_.remove_prefix(size);
    return taken;
  }

  std::string_view rest_;
};

// Until it is filled in, a slot's first word says how far into the buffer its tensor starts.
int64_t offset_at(std::string_view parameter, int64_t word, const BufferNeed& buffer) {
  const int64_t offset =
      Reader(parameter.substr(8 * word)).number("an offset", 0, buffer.bytes - 1);
  require(offset % buffer.alignment == 0, "an offset is not aligned");
  return offset;
}

TensorMapSlot read_tensor_map(Reader& reader, std::string_view parameter,
                              const std::vector<BufferNeed>& buffers) {
  TensorMapSlot map;
  map.word = reader.number("a tensor map's place", 0, std::ssize(parameter) / 8 - 16);
  require(map.word % 8 == 0, "a tensor map is not aligned");
  map.buffer = reader.number("a tensor map's buffer", 0, std::ssize(buffers) - 1);
  map.offset_bytes = offset_at(parameter, map.word, buffers[map.buffer]);
  map.element_bytes = reader.number("an element size", 1, 8);
  map.rounds_to_tf32 = reader.number("the TF32 flag", 0, map.element_bytes == 4);
  require(std::has_single_bit(uint64_t(map.element_bytes)),
          "an element size is not a power of two");
  for (auto& size : map.sizes) size = reader.number("a tensor's size", 1, int64_t{1} << 32);
  for (auto& stride : map.stride_bytes) stride = reader.number("a stride", 16, int64_t{1} << 40);
  map.box = {uint32_t(reader.number("a box", 1, 256)), uint32_t(reader.number("a box", 1, 256)), 1};
  map.swizzle_bytes = reader.number("a swizzle", 16, 128);
  require(std::has_single_bit(uint64_t(map.swizzle_bytes)), "a swizzle is not a power of two");

  using Wide = unsigned __int128;
  const Wide last_line = Wide(map.sizes[1] - 1) * map.stride_bytes[0];
  const Wide last_plane = Wide(map.sizes[2] - 1) * map.stride_bytes[1];
  // Where every line starts a plane, a kernel reads only lines that start one.
  const bool overlaps = map.stride_bytes[0] == map.stride_bytes[1];
  const Wide end = map.offset_bytes + Wide(map.sizes[0]) * map.element_bytes +
                   (overlaps ? std::max(last_line, last_plane) : last_line + last_plane);
  require(end <= Wide(buffers[map.buffer].bytes), "a tensor map reaches beyond its buffer");
  return map;
}

KernelLaunch read_launch(Reader& reader, int64_t version, std::string_view images,
                         const std::vector<BufferNeed>& buffers) {
  KernelLaunch launch;
  reader.number("a step's kind", kLaunchStep, kLaunchStep);
  launch.name = reader.text("a kernel's name");
  launch.digest = reader.text("a kernel's digest");
  const int64_t start = reader.number("a kernel's start", 0, std::ssize(images));
  launch.image =
      images.substr(start, reader.number("a kernel's size", 1, std::ssize(images) - start));
  launch.image_checksum = reader.number("a kernel's checksum", 0, UINT32_MAX);
  launch.blocks = reader.number("the grid", 1, INT32_MAX);
  launch.threads = reader.number("the block", 1, 1024);
  launch.cluster = reader.number("the cluster", 1, 8);
  require(launch.blocks % launch.cluster == 0, "the grid does not hold whole clusters");
  launch.shared_bytes = reader.number("the shared memory", 0, 1 << 20);

  launch.parameter = reader.text("the parameter");
  const int64_t words = std::ssize(launch.parameter) / 8;
  launch.pointers.resize(reader.number("the count of pointers", 0, words));
  for (PointerSlot& pointer : launch.pointers) {
    pointer.word = reader.number("a pointer's place", 0, words - 1);
    pointer.buffer = reader.number("a pointer's buffer", 0, std::ssize(buffers) - 1);
    pointer.offset_bytes = offset_at(launch.parameter, pointer.word, buffers[pointer.buffer]);
  }
  launch.maps.resize(reader.number("the count of tensor maps", 0, words / 16));
  for (TensorMapSlot& map : launch.maps) map = read_tensor_map(reader, launch.parameter, buffers);
  if (version > 2 && reader.number("the count of counters", 0, 1) == 1) {
    launch.counter_word = reader.number("a counter's place", 0, words - 1);
  }
  return launch;
}

}  // namespace

uint32_t checksum(std::string_view bytes) {
  static constexpr auto kTable = [] {
    std::array<uint32_t, 256> table{};
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t value = byte;
      for (int bit = 0; bit < 8; ++bit) value = value >> 1 ^ (value & 1 ? 0xedb88320 : 0);
      table[byte] = value;
    }
    return table;
  }();
  uint32_t value = ~0u;
  for (const unsigned char byte : bytes) value = value >> 8 ^ kTable[(value ^ byte) & 0xff];
  return ~value;
}

Plan parse_plan(std::string_view bytes, std::string_view images) {
  Reader reader(bytes);
  const int64_t version = reader.number("", INT64_MIN, kLargest);
  if (version < 1 || version > kPlanVersion) {
    throw std::invalid_argument(
        "this launch plan has version " + std::to_string(version) +
        ", but this installation reads versions 1 to " + std::to_string(kPlanVersion) +
        ". Upgrade jax_cutlass, or export the function again with this installation");
  }
  const int64_t expected = reader.number("the checksum", 0, UINT32_MAX);
  require(checksum(reader.rest()) == expected, "its checksum does not match");

  Plan plan;
  plan.buffers.resize(reader.number("the count of buffers", 1, kMostItems));
  for (BufferNeed& buffer : plan.buffers) {
    buffer.bytes = reader.number("a buffer's size", 1, kLargest);
    buffer.alignment = reader.number("a buffer's alignment", 1, 256);
  }
  if (version > 1) {
    plan.in_place.resize(reader.number("the count of in-place pairs", 0, kMostItems));
    for (InPlacePair& pair : plan.in_place) {
      pair.operand = reader.number("an in-place operand", 0, std::ssize(plan.buffers) - 1);
      pair.result = reader.number("an in-place result", 0, std::ssize(plan.buffers) - 1);
    }
  }
  plan.steps.resize(reader.number("the count of steps", 1, 16));
  for (KernelLaunch& step : plan.steps) step = read_launch(reader, version, images, plan.buffers);
  require(reader.rest().empty(), "it goes on after its last step");
  if (version == 1) migrate_version_1(plan);
  return plan;
}

}  // namespace jax_cutlass::ffi
