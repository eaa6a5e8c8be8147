// Runs the launcher on a driver that starts nothing, so that any plan is safe to try.
#include <algorithm>
#include <ffi/aligned_copies.cc>
#include <ffi/buffers.cc>
#include <ffi/counters.cc>
#include <ffi/graph_memory.cc>
#include <ffi/launcher.cc>
#include <ffi/migration.cc>
#include <ffi/plan.cc>
#include <memory>

namespace {

using namespace jax_cutlass::ffi;

constexpr int kAccepted = 0;
constexpr int kRefused = 1;
constexpr int kEscaped = 2;
constexpr CUdeviceptr kFirstAllocation = CUdeviceptr{1} << 60;

std::vector<Buffer> buffers;
std::vector<Buffer> allocations;
bool escaped;
// A letter for each call of the driver that matters to loading or to copies.
std::string calls;
// Whether the stream records a graph, and how to drop each reference that graphs have been given.
bool is_recording;
std::vector<std::pair<CUhostFn, void*>> references;

CUresult encode_tensor_map(CUtensorMap*, CUtensorMapDataType, cuuint32_t, void* data,
                           const cuuint64_t* sizes, const cuuint64_t* strides, const cuuint32_t*,
                           const cuuint32_t*, CUtensorMapInterleave, CUtensorMapSwizzle,
                           CUtensorMapL2promotion, CUtensorMapFloatOOBfill) {
  const double lines = (sizes[1] - 1.0) * strides[0];
  const double planes = (sizes[2] - 1.0) * strides[1];
  // With equal strides the planes are windows onto the lines, which grouped products slide along.
  const double end =
      sizes[0] + (strides[0] == strides[1] ? std::max(lines, planes) : lines + planes);
  const auto holds = [&](const Buffer& own) { return own.data == data && end <= own.bytes(); };
  escaped |= std::ranges::none_of(buffers, holds) && std::ranges::none_of(allocations, holds);
  return CUDA_SUCCESS;
}

template <char Letter>
constexpr auto kNoted = [](auto...) {
  calls += Letter;
  return CUDA_SUCCESS;
};

CUresult allocate(CUdeviceptr* address, size_t bytes, CUstream) {
  static CUdeviceptr next = kFirstAllocation;
  *address = next += CUdeviceptr{1} << 40;
  allocations.push_back({reinterpret_cast<void*>(*address), int64_t(bytes), 8, true});
  calls += 'M';
  return CUDA_SUCCESS;
}

CUresult allocate_counters(CUdeviceptr* address, size_t) {
  static CUdeviceptr next = CUdeviceptr{1} << 59;
  *address = next += CUdeviceptr{1} << 40;
  calls += 'C';
  return CUDA_SUCCESS;
}

CUresult copy(CUdeviceptr, CUdeviceptr source, size_t, CUstream) {
  calls += source < kFirstAllocation ? '<' : '>';
  return CUDA_SUCCESS;
}

CUresult get_capture_info(CUstream, CUstreamCaptureStatus* status, cuuint64_t*, CUgraph* graph,
                          const CUgraphNode**, size_t*) {
  *status = is_recording ? CU_STREAM_CAPTURE_STATUS_ACTIVE : CU_STREAM_CAPTURE_STATUS_NONE;
  *graph = reinterpret_cast<CUgraph>(&references);
  return CUDA_SUCCESS;
}

CUresult create_user_object(CUuserObject*, void* object, CUhostFn drop, unsigned, unsigned) {
  references.emplace_back(drop, object);
  return CUDA_SUCCESS;
}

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
          .launch_kernel = kNoted<'K'>,
          .allocate_at_once = allocate_counters,
          .fill = kNoted<'0'>,
          .destroy_stream = succeed,
          .allocate = allocate,
          .free = kNoted<'X'>,
          .copy = copy,
          .create_stream = succeed,
          .synchronize_stream = kNoted<'S'>,
          .get_capture_info = get_capture_info,
          .exchange_capture_mode = kNoted<'~'>,
          .create_user_object = create_user_object,
          .retain_user_object = kNoted<'R'>};
}

// It lasts from one plan to the next only while graphs are recorded.
std::unique_ptr<Launcher> launcher;

void start_afresh() {
  references.clear();
  allocations.clear();
  launcher = std::make_unique<Launcher>(checking_driver());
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
    if (!is_recording) start_afresh();
    for (; loads > 0; --loads)
      launcher->load({plan, plan_bytes}, {images, image_bytes}, 0, nullptr);
    calls += '|';
    launcher->run(parse_plan({plan, plan_bytes}, {images, image_bytes}), buffers, 0, nullptr);
  } catch (const std::invalid_argument&) {
    return kRefused;
  }
  return escaped ? kEscaped : kAccepted;
}

// Fills in the counter that each pair of a device and a result's address gets.
extern "C" void find_counters(const int64_t (*owners)[2], size_t count, CUdeviceptr* found) {
  const Driver driver = checking_driver();
  Counters counters(driver);
  for (const auto& [device, address] : std::span(owners, count)) {
    *found++ = counters.owned_by(reinterpret_cast<void*>(address), device, nullptr);
  }
}

extern "C" const char* driver_calls() { return calls.c_str(); }

extern "C" void set_recording(bool value) {
  is_recording = value;
  start_afresh();
}

extern "C" void destroy_graphs() {
  for (const auto& [drop, object] : references) drop(object);
  references.clear();
}
