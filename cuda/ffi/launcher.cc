#include "launcher.h"

#include <bit>
#include <cstring>
#include <stdexcept>

#include "aligned_copies.h"

namespace jax_cutlass::ffi {

void Launcher::load(std::string_view plan, std::string_view images, int device_ordinal,
                    CUstream stream) {
  const std::pair key(std::hash<std::string_view>()(plan), device_ordinal);
  if (const std::lock_guard lock(mutex_); loaded_plans_.contains(key)) return;

  const Plan parsed = parse_plan(plan, images);
  for (const KernelLaunch& launch : parsed.steps) {
    const CUkernel kernel = prepare(launch, device_ordinal);
    if (launch.counter_word) counters_.prepare(device_ordinal, stream);
    // The driver puts off loading a kernel into a context until someone asks for its function.
    const StreamContext context(driver_, stream);
    CUfunction function;
    driver_.check(driver_.get_function(&function, kernel), "loading a kernel");
  }
  const std::lock_guard lock(mutex_);
  loaded_plans_.insert(key);
}

void Launcher::run(const Plan& plan, std::span<const Buffer> buffers, int device_ordinal,
                   CUstream stream) {
  check_buffers(plan, buffers);
  const auto start_all = [&](std::span<const Buffer> aligned) {
    for (const KernelLaunch& launch : plan.steps) {
      // Results come last, and a call has at least one.
      const CUdeviceptr counter =
          launch.counter_word ? counters_.owned_by(buffers.back().data, device_ordinal, stream) : 0;
      start(launch, prepare(launch, device_ordinal), aligned, counter, stream);
    }
  };
  for (size_t index = 0; index < buffers.size(); ++index) {
    if (is_aligned(plan, index, buffers[index])) continue;
    return with_aligned_copies(driver_, graph_memory_, plan, buffers, device_ordinal, stream,
                               start_all);
  }
  start_all(buffers);
}

CUkernel Launcher::prepare(const KernelLaunch& launch, int device_ordinal) {
  const std::lock_guard lock(mutex_);
  auto found = kernels_by_digest_.find(launch.digest);
  if (found == kernels_by_digest_.end()) {
    if (checksum(launch.image) != launch.image_checksum) {
      throw std::invalid_argument("the kernel in this launch plan is damaged");
    }
    // The attribute's bytes need not be aligned, and the driver reads them as ELF.
    const std::string image(launch.image);
    const std::string name(launch.name);
    CUlibrary library;
    CUkernel kernel;
    driver_.check(
        driver_.load_library(&library, image.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading a kernel");
    driver_.check(driver_.get_kernel(&kernel, library, name.c_str()), "finding a kernel");
    found = kernels_by_digest_.emplace(launch.digest, LoadedKernel{kernel, {}}).first;
  }

  LoadedKernel& loaded = found->second;
  uint32_t& limit = loaded.shared_limit_by_device[device_ordinal];
  if (limit < launch.shared_bytes) {
    CUdevice device;
    driver_.check(driver_.get_device(&device, device_ordinal), "finding the device");
    driver_.check(driver_.set_kernel_attribute(CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES,
                                               launch.shared_bytes, loaded.kernel, device),
                  "raising the shared-memory limit");
    limit = launch.shared_bytes;
  }
  return loaded.kernel;
}

void Launcher::encode(const TensorMapSlot& slot, void* data, CUtensorMap* map) const {
  static constexpr CUtensorMapDataType kTypes[] = {
      CU_TENSOR_MAP_DATA_TYPE_UINT8, CU_TENSOR_MAP_DATA_TYPE_UINT16, CU_TENSOR_MAP_DATA_TYPE_UINT32,
      CU_TENSOR_MAP_DATA_TYPE_UINT64};
  static constexpr CUtensorMapSwizzle kSwizzles[] = {
      CU_TENSOR_MAP_SWIZZLE_NONE, CU_TENSOR_MAP_SWIZZLE_32B, CU_TENSOR_MAP_SWIZZLE_64B,
      CU_TENSOR_MAP_SWIZZLE_128B};
  static constexpr cuuint32_t kElementStrides[] = {1, 1, 1};
  const CUtensorMapDataType type = slot.rounds_to_tf32
                                       ? CU_TENSOR_MAP_DATA_TYPE_TFLOAT32
                                       : kTypes[std::countr_zero(uint64_t(slot.element_bytes))];
  driver_.check(driver_.encode_tensor_map(
                    map, type, 3, data, slot.sizes.data(), slot.stride_bytes.data(),
                    slot.box.data(), kElementStrides, CU_TENSOR_MAP_INTERLEAVE_NONE,
                    kSwizzles[std::countr_zero(uint64_t(slot.swizzle_bytes / 16))],
                    CU_TENSOR_MAP_L2_PROMOTION_L2_128B, CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
                "encoding a tensor map");
}

void Launcher::start(const KernelLaunch& launch, CUkernel kernel, std::span<const Buffer> buffers,
                     CUdeviceptr counter, CUstream stream) const {
  struct alignas(128) Line {
    char bytes[128];
  };
  std::vector<Line> storage(launch.parameter.size() / sizeof(Line) + 1);
  char* parameter = reinterpret_cast<char*>(storage.data());
  std::memcpy(parameter, launch.parameter.data(), launch.parameter.size());
  const auto address = [&](const auto& slot) -> void* {
    return static_cast<char*>(buffers[slot.buffer].data) + slot.offset_bytes;
  };
  for (const PointerSlot& slot : launch.pointers) {
    const void* pointer = address(slot);
    std::memcpy(parameter + 8 * slot.word, &pointer, 8);
  }
  for (const TensorMapSlot& slot : launch.maps) {
    CUtensorMap map;
    encode(slot, address(slot), &map);
    std::memcpy(parameter + 8 * slot.word, &map, sizeof(map));
  }
  if (launch.counter_word) std::memcpy(parameter + 8 * *launch.counter_word, &counter, 8);

  CUlaunchAttribute cluster{};
  cluster.id = CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION;
  cluster.value.clusterDim = {launch.cluster, 1, 1};
  const CUlaunchConfig config{.gridDimX = launch.blocks,
                              .gridDimY = 1,
                              .gridDimZ = 1,
                              .blockDimX = launch.threads,
                              .blockDimY = 1,
                              .blockDimZ = 1,
                              .sharedMemBytes = launch.shared_bytes,
                              .hStream = stream,
                              .attrs = &cluster,
                              .numAttrs = launch.cluster > 1};
  void* parameters[] = {parameter};
  driver_.check(
      driver_.launch_kernel(&config, reinterpret_cast<CUfunction>(kernel), parameters, nullptr),
      "launching a kernel");
}

}  // namespace jax_cutlass::ffi
