// Runs the launcher on a driver that starts nothing, so that any plan is safe to try.
#include <algorithm>
#include <ffi/buffers.cc>
#include <ffi/launcher.cc>
#include <ffi/migration.cc>
#include <ffi/plan.cc>

namespace {

using namespace jax_cutlass::ffi;

constexpr int kAccepted = 0;
constexpr int kRefused = 1;
constexpr int kEscaped = 2;

std::vector<Buffer> buffers;
bool escaped;
// A letter for each call of the driver that matters to loading.
std::string calls;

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
      buffers, [&](const Buffer& buffer) { return buffer.data == data && end <= buffer.bytes(); });
  return CUDA_SUCCESS;
}

template <char Letter>
constexpr auto kNoted = [](auto...) {
  calls += Letter;
  return CUDA_SUCCESS;
};

Driver checking_driver() {
  const auto succeed = [](auto...) { return CUDA_SUCCESS; };
  return {.get_error_string = succeed,
          .get_stream_context = succeed,
          .push_context = kNoted<'('>,
          .pop_context = kNoted<')'>,
          .get_device = succeed,
          .load_library = kNoted<'L'>,
          .get_kernel = succeed,
          .get_function = kNoted<'F'>,
          .set_kernel_attribute = kNoted<'A'>,
          .encode_tensor_map = encode_tensor_map,
          .launch_kernel = kNoted<'K'>};
}

}  // namespace

// Loads the plan `loads` times, and then runs it. Each buffer is four numbers, as the fields of
// Buffer are. Any other exception ends the process.
extern "C" int try_plan(const char* plan, size_t plan_bytes, const char* images, size_t image_bytes,
                        const int64_t (*fields)[4], size_t buffer_count, size_t loads) {
  buffers.clear();
  for (const auto& [address, elements, bits, is_result] : std::span(fields, buffer_count)) {
    buffers.push_back({reinterpret_cast<void*>(address), elements, int(bits), is_result != 0});
  }
  escaped = false;
  calls.clear();
  try {
    Launcher launcher(checking_driver());
    for (; loads > 0; --loads) launcher.load({plan, plan_bytes}, {images, image_bytes}, 0, nullptr);
    calls += '|';
    launcher.run(parse_plan({plan, plan_bytes}, {images, image_bytes}), buffers, 0, nullptr);
  } catch (const std::invalid_argument&) {
    return kRefused;
  }
  return escaped ? kEscaped : kAccepted;
}

extern "C" const char* driver_calls() { return calls.c_str(); }
