// Runs the launcher on a driver that starts nothing, so that any plan is safe to try.
#include <algorithm>
#include <ffi/launcher.cc>
#include <ffi/plan.cc>

namespace {

using namespace jax_cutlass::ffi;

constexpr int kAccepted = 0;
constexpr int kRefused = 1;
constexpr int kEscaped = 2;

std::vector<Buffer> buffers;
bool escaped;

CUresult encode_tensor_map(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void* data,
                           const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t*,
                           const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                           CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  const double lines = (sizes[1] - 1.0) * strides[0];
  const double planes = (sizes[2] - 1.0) * strides[1];
  // With equal strides the planes are windows onto the lines, which grouped products slide along.
  const double end =
      sizes[0] + (strides[0] == strides[1] ? std::max(lines, planes) : lines + planes);
  escaped |= std::ranges::none_of(
      buffers, [&](const Buffer& buffer) { return buffer.data == data && end <= buffer.bytes; });
  return CUDA_SUCCESS;
}

Driver checking_driver() {
  const auto succeed = [](auto...) { return CUDA_SUCCESS; };
  return {succeed, succeed, succeed, succeed, succeed, encode_tensor_map, succeed};
}

}  // namespace

// Buffer i has the made-up address `first + (i << 40)`. Any other exception ends the process.
extern "C" int try_plan(const char* plan, size_t plan_bytes, const char* images, size_t image_bytes,
                        const int64_t* buffer_bytes, size_t buffer_count, uintptr_t first) {
  buffers.clear();
  for (size_t index = 0; index < buffer_count; ++index) {
    buffers.push_back({reinterpret_cast<void*>(first + (index << 40)), buffer_bytes[index]});
  }
  escaped = false;
  try {
    Launcher(checking_driver())
        .run(parse_plan({plan, plan_bytes}, {images, image_bytes}), buffers, 0, nullptr);
  } catch (const std::invalid_argument&) {
    return kRefused;
  }
  return escaped ? kEscaped : kAccepted;
}
