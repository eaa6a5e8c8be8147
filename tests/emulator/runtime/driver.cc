#include "driver.h"

#include <dlfcn.h>
#include <ffi/counters.h>

#include <algorithm>
#include <atomic>
#include <cstring>
#include <mutex>
#include <new>
#include <string>

#include "tensor_map.h"

namespace jax_cutlass::emulator {
namespace {

constexpr int kDefaultSharedLimit = 48 << 10;
constexpr int kMostSharedBytes = 227 << 10;
constexpr int kMostParameterBytes = 32764;
constexpr std::align_val_t kAllocationAlignment{256};

thread_local std::string last_error;
std::mutex limits_mutex;
std::map<std::pair<const void*, int>, int> shared_limits;
// The handler's allocations for counters, which lie end to end in the order that it made them.
std::array<uint32, 32 * ffi::Counters::kPerDevice> counters;
std::atomic<size_t> allocated_counters;

CUresult refuse(std::string reason) {
  last_error = std::move(reason);
  return CUDA_ERROR_INVALID_VALUE;
}

CUresult get_error_string(CUresult, const char** text) {
  *text = last_error.c_str();
  return CUDA_SUCCESS;
}

CUresult get_device(CUdevice* device, int ordinal) {
  *device = ordinal;
  return CUDA_SUCCESS;
}

CUresult load_library(CUlibrary* library, const void* image, CUjit_option*, void**, unsigned,
                      CUlibraryOption*, void**, unsigned) {
  *library = static_cast<CUlibrary>(dlopen(static_cast<const char*>(image), RTLD_NOW));
  return *library ? CUDA_SUCCESS : refuse(dlerror());
}

CUresult get_kernel(CUkernel* kernel, CUlibrary library, const char* name) {
  *kernel = static_cast<CUkernel>(dlsym(library, name));
  return *kernel ? CUDA_SUCCESS : refuse(std::string("no kernel is called ") + name);
}

CUresult set_kernel_attribute(CUfunction_attribute attribute, int value, CUkernel kernel,
                              CUdevice device) {
  if (attribute != CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES) return CUDA_SUCCESS;
  if (value > kMostSharedBytes) return refuse("no GPU has that much shared memory");
  const std::lock_guard lock(limits_mutex);
  shared_limits[{kernel, device}] = value;
  return CUDA_SUCCESS;
}

int shared_limit(const void* kernel, int device) {
  const std::lock_guard lock(limits_mutex);
  return shared_limits.try_emplace({kernel, device}, kDefaultSharedLimit).first->second;
}

int bytes_of(CUtensorMapDataType type) {
  switch (type) {
    case CU_TENSOR_MAP_DATA_TYPE_UINT8:
      return 1;
    case CU_TENSOR_MAP_DATA_TYPE_UINT16:
      return 2;
    case CU_TENSOR_MAP_DATA_TYPE_UINT32:
    case CU_TENSOR_MAP_DATA_TYPE_TFLOAT32:
      return 4;
    case CU_TENSOR_MAP_DATA_TYPE_UINT64:
      return 8;
    default:
      return 0;
  }
}

CUresult encode_tensor_map(CUtensorMap* map, CUtensorMapDataType type, cuuint32_t rank, void* data,
                           const cuuint64_t* sizes, const cuuint64_t* strides,
                           const cuuint32_t* box, const cuuint32_t* element_strides,
                           CUtensorMapInterleave interleave, CUtensorMapSwizzle swizzle,
                           CUtensorMapL2promotion, CUtensorMapFloatOOBfill fill) {
  if (rank != 3 || bytes_of(type) == 0 || interleave != CU_TENSOR_MAP_INTERLEAVE_NONE ||
      swizzle > CU_TENSOR_MAP_SWIZZLE_128B || fill != CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE) {
    return refuse("the emulator lacks this kind of tensor map");
  }
  if (uint64(map) % 64 != 0 || uint64(data) % 16 != 0) return refuse("an address is misaligned");
  EncodedMap encoded{};
  encoded.signature = EncodedMap::kSignature;
  encoded.data = uint64(data);
  encoded.element_bytes = bytes_of(type);
  encoded.swizzle_bytes = 16 << swizzle;
  encoded.rounds_to_tf32 = type == CU_TENSOR_MAP_DATA_TYPE_TFLOAT32;
  for (int axis = 0; axis < 3; ++axis) {
    if (sizes[axis] == 0 || sizes[axis] > 1ull << 32) return refuse("a size is out of range");
    if (box[axis] == 0 || box[axis] > 256) return refuse("a box is out of range");
    if (element_strides[axis] != 1) return refuse("the emulator lacks element strides");
    encoded.sizes[axis] = sizes[axis];
    encoded.box[axis] = box[axis];
  }
  for (int axis = 0; axis < 2; ++axis) {
    if (strides[axis] % 16 != 0 || strides[axis] >= 1ull << 40) return refuse("a stride is unfit");
    encoded.stride_bytes[axis] = strides[axis];
  }
  const uint32 line_bytes = box[0] * encoded.element_bytes;
  if (line_bytes % 16 != 0) return refuse("a box's lines are not multiples of 16 bytes");
  if (swizzle != CU_TENSOR_MAP_SWIZZLE_NONE && line_bytes != encoded.swizzle_bytes) {
    return refuse("a box's lines are not as long as its swizzle");
  }
  *map = {};
  std::memcpy(map, &encoded, sizeof(encoded));
  return CUDA_SUCCESS;
}

CUresult launch_kernel(const CUlaunchConfig* config, CUfunction function, void** parameters,
                       void**) {
  const Stream& stream = *reinterpret_cast<const Stream*>(config->hStream);
  Launch launch{.kernel = reinterpret_cast<const Kernel*>(function),
                .parameter = parameters[0],
                .blocks = config->gridDimX,
                .threads = int(config->blockDimX),
                .cluster = 1,
                .shared_bytes = int(config->sharedMemBytes),
                .buffers = stream.buffers,
                .counters = std::span(counters).first(allocated_counters)};
  for (const CUlaunchAttribute& attribute : std::span(config->attrs, config->numAttrs)) {
    if (attribute.id == CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION) {
      launch.cluster = attribute.value.clusterDim.x;
    }
  }
  if (launch.threads > launch.kernel->most_threads) return refuse("the block is too large");
  if (launch.threads % kWarpSize != 0) return refuse("the emulator needs whole warps");
  if (launch.blocks % launch.cluster != 0) return refuse("the grid splits a cluster");
  if (launch.kernel->parameter_bytes > kMostParameterBytes) return refuse("too large a parameter");
  if (launch.shared_bytes > shared_limit(function, stream.device)) {
    return refuse("the kernel's shared-memory limit on this device is too low");
  }
  try {
    run(launch);
    return CUDA_SUCCESS;
  } catch (const std::exception& error) {
    return refuse(error.what());
  }
}

CUresult allocate(CUdeviceptr* address, size_t bytes, CUstream stream) {
  char* data = new (kAllocationAlignment) char[bytes];
  poison(data, bytes);
  reinterpret_cast<Stream*>(stream)->buffers.push_back({data, bytes, true});
  *address = CUdeviceptr(data);
  return CUDA_SUCCESS;
}

CUresult allocate_counters(CUdeviceptr* address, size_t bytes) {
  const size_t count = bytes / sizeof(uint32), first = allocated_counters.fetch_add(count);
  if (first + count > counters.size()) {
    allocated_counters -= count;
    return refuse("the emulator has no room for more counters");
  }
  poison(&counters[first], bytes);
  *address = CUdeviceptr(&counters[first]);
  return CUDA_SUCCESS;
}

CUresult fill(CUdeviceptr address, unsigned value, size_t count, CUstream) {
  std::fill_n(reinterpret_cast<uint32*>(address), count, value);
  return CUDA_SUCCESS;
}

CUresult free_memory(CUdeviceptr address, CUstream stream) {
  std::erase_if(reinterpret_cast<Stream*>(stream)->buffers,
                [&](const GlobalBuffer& buffer) { return CUdeviceptr(buffer.data) == address; });
  operator delete[](reinterpret_cast<char*>(address), kAllocationAlignment);
  return CUDA_SUCCESS;
}

CUresult copy(CUdeviceptr destination, CUdeviceptr source, size_t bytes, CUstream) {
  std::memcpy(reinterpret_cast<void*>(destination), reinterpret_cast<void*>(source), bytes);
  return CUDA_SUCCESS;
}

CUresult get_capture_info(CUstream, CUstreamCaptureStatus* status, cuuint64_t*, CUgraph*,
                          const CUgraphNode**, size_t*) {
  *status = CU_STREAM_CAPTURE_STATUS_NONE;
  return CUDA_SUCCESS;
}

}  // namespace

ffi::Driver emulated_driver() {
  // XLA's CPU runtime has no stage before execution, so nothing asks for a function. It records no
  // graphs, and the emulator needs no contexts.
  const auto succeed = [](auto...) { return CUDA_SUCCESS; };
  return {.get_error_string = get_error_string,
          .get_stream_context = succeed,
          .push_context = succeed,
          .pop_context = succeed,
          .get_device = get_device,
          .load_library = load_library,
          .get_kernel = get_kernel,
          .set_kernel_attribute = set_kernel_attribute,
          .encode_tensor_map = encode_tensor_map,
          .launch_kernel = launch_kernel,
          .allocate_at_once = allocate_counters,
          .fill = fill,
          .destroy_stream = succeed,
          .allocate = allocate,
          .free = free_memory,
          .copy = copy,
          .create_stream = succeed,
          .synchronize_stream = succeed,
          .get_capture_info = get_capture_info,
          .exchange_capture_mode = succeed};
}

}  // namespace jax_cutlass::emulator
