// The few entry points of the CUDA driver that the handler calls.
#pragma once

#include <cuda.h>

#include <stdexcept>
#include <string>
#include <string_view>

namespace jax_cutlass::ffi {

struct Driver {
  decltype(&cuGetErrorString) get_error_string;
  decltype(&cuStreamGetCtx) get_stream_context;
  decltype(&cuCtxPushCurrent) push_context;
  decltype(&cuCtxPopCurrent) pop_context;
  decltype(&cuDeviceGet) get_device;
  decltype(&cuLibraryLoadData) load_library;
  decltype(&cuLibraryGetKernel) get_kernel;
  decltype(&cuKernelGetFunction) get_function;
  decltype(&cuKernelSetAttribute) set_kernel_attribute;
  decltype(&cuTensorMapEncodeTiled) encode_tensor_map;
  decltype(&cuLaunchKernelEx) launch_kernel;

  // These are called once for each device, for its counters.
  decltype(&cuMemAlloc) allocate_at_once;
  decltype(&cuMemsetD32Async) fill;
  decltype(&cuStreamDestroy) destroy_stream;

  // The rest are called for those, or for a buffer that is not aligned.
  decltype(&cuMemAllocAsync) allocate;
  decltype(&cuMemFreeAsync) free;
  decltype(&cuMemcpyDtoDAsync) copy;
  decltype(&cuStreamCreate) create_stream;
  decltype(&cuStreamSynchronize) synchronize_stream;
  // cuStreamGetCaptureInfo_v2, which every driver has and CUDA 13's header no longer declares.
  CUresult (*get_capture_info)(CUstream, CUstreamCaptureStatus*, cuuint64_t* id, CUgraph*,
                               const CUgraphNode** dependencies, size_t* dependency_count);
  decltype(&cuThreadExchangeStreamCaptureMode) exchange_capture_mode;
  decltype(&cuUserObjectCreate) create_user_object;
  decltype(&cuGraphRetainUserObject) retain_user_object;

  // Throws std::runtime_error, which names the action, unless a call succeeded.
  void check(CUresult result, std::string_view action) const {
    if (result == CUDA_SUCCESS) return;
    const char* reason = nullptr;
    get_error_string(result, &reason);
    std::string message = std::string(action) + " failed: " + (reason ? reason : "unknown error");
    if (result == CUDA_ERROR_NO_BINARY_FOR_GPU) {
      message += ". It was compiled for another GPU: check JAX_CUTLASS_ARCH where it was lowered";
    }
    throw std::runtime_error(message);
  }
};

// Makes a stream's context the thread's current one, until the end of the scope.
class StreamContext {
 public:
  StreamContext(const Driver& driver, CUstream stream) : driver_(driver) {
    driver.check(driver.get_stream_context(stream, &context_), "finding the stream's context");
    driver.check(driver.push_context(context_), "entering the stream's context");
  }
  StreamContext(const StreamContext&) = delete;
  ~StreamContext() { driver_.pop_context(&context_); }

 private:
  const Driver& driver_;
  CUcontext context_ = nullptr;
};

// A thread that records a graph may otherwise neither allocate nor wait, even on another stream.
class RelaxedCapture {
 public:
  explicit RelaxedCapture(const Driver& driver) : driver_(driver) {
    driver.check(driver.exchange_capture_mode(&mode_), "relaxing the rules of graph capture");
  }
  RelaxedCapture(const RelaxedCapture&) = delete;
  ~RelaxedCapture() { driver_.exchange_capture_mode(&mode_); }

 private:
  const Driver& driver_;
  CUstreamCaptureMode mode_ = CU_STREAM_CAPTURE_MODE_RELAXED;
};

// Opens the installed driver, so that nothing links against it. Throws std::runtime_error.
Driver open_driver();

}  // namespace jax_cutlass::ffi
