// The few entry points of the CUDA driver that the handler calls.
#pragma once

#include <cuda.h>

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
};

// Opens the installed driver, so that nothing links against it. Throws std::runtime_error.
Driver open_driver();

}  // namespace jax_cutlass::ffi
