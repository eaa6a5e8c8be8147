#include "aligned_copies.h"

#include <algorithm>

namespace jax_cutlass::ffi {
namespace {

// Buffers that are the same memory, as an in-place pair's are, have one copy.
struct Copy {
  Buffer original;
  bool is_read = false;
  bool is_written = false;
  CUdeviceptr address = 0;

  bool stands_for(const Buffer& buffer) const {
    return buffer.data == original.data && buffer.bytes() == original.bytes();
  }
};

std::vector<Copy> needed_copies(const Plan& plan, std::span<const Buffer> buffers) {
  std::vector<Copy> copies;
  for (size_t index = 0; index < buffers.size(); ++index) {
    const Buffer& buffer = buffers[index];
    const auto is_its_copy = [&](const Copy& copy) { return copy.stands_for(buffer); };
    if (!is_aligned(plan, index, buffer) && std::ranges::none_of(copies, is_its_copy)) {
      copies.push_back({buffer});
    }
  }
  return copies;
}

// The graph that a stream records, or null if the stream runs its work.
CUgraph recorded_graph(const Driver& driver, CUstream stream) {
  CUstreamCaptureStatus status = CU_STREAM_CAPTURE_STATUS_NONE;
  CUgraph graph = nullptr;
  driver.check(driver.get_capture_info(stream, &status, nullptr, &graph, nullptr, nullptr),
               "asking whether a stream records a graph");
  return status == CU_STREAM_CAPTURE_STATUS_ACTIVE ? graph : nullptr;
}

// Memory that is freed on the stream at the end of the scope, behind the work that uses it.
class StreamMemory {
 public:
  StreamMemory(const Driver& driver, CUstream stream) : driver_(driver), stream_(stream) {}
  StreamMemory(const StreamMemory&) = delete;
  ~StreamMemory() {
    for (const CUdeviceptr address : addresses_) driver_.free(address, stream_);
  }

  CUdeviceptr reserve(const Buffer& original) {
    CUdeviceptr address;
    driver_.check(driver_.allocate(&address, original.bytes(), stream_),
                  "allocating an aligned copy of a slice outside XLA's memory pool");
    return addresses_.emplace_back(address);
  }

 private:
  const Driver& driver_;
  const CUstream stream_;
  std::vector<CUdeviceptr> addresses_;
};

}  // namespace

void with_aligned_copies(const Driver& driver, GraphMemory& graph_memory, const Plan& plan,
                         std::span<const Buffer> buffers, int device_ordinal, CUstream stream,
                         const std::function<void(std::span<const Buffer>)>& launch) {
  const StreamContext context(driver, stream);
  const CUgraph graph = recorded_graph(driver, stream);
  StreamMemory stream_memory(driver, stream);
  std::vector<Copy> copies = needed_copies(plan, buffers);
  std::vector<Buffer> aligned(buffers.begin(), buffers.end());
  for (Copy& copy : copies) {
    copy.address = graph ? graph_memory.reserve(copy.original, device_ordinal, graph)
                         : stream_memory.reserve(copy.original);
    for (size_t index = 0; index < buffers.size(); ++index) {
      if (!copy.stands_for(buffers[index])) continue;
      aligned[index].data = reinterpret_cast<void*>(copy.address);
      (buffers[index].is_result ? copy.is_written : copy.is_read) = true;
    }
  }

  for (const Copy& copy : copies) {
    if (!copy.is_read) continue;
    driver.check(driver.copy(copy.address, copy.original.address(), copy.original.bytes(), stream),
                 "copying an operand to aligned memory");
  }
  launch(aligned);
  for (const Copy& copy : copies) {
    if (!copy.is_written) continue;
    driver.check(driver.copy(copy.original.address(), copy.address, copy.original.bytes(), stream),
                 "copying a result from aligned memory");
  }
}

}  // namespace jax_cutlass::ffi
