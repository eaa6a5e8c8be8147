#include "driver.h"

#include <dlfcn.h>

#include <stdexcept>
#include <string>

namespace jax_cutlass::ffi {

Driver open_driver() {
  void* library = dlopen("libcuda.so.1", RTLD_NOW);
  if (library == nullptr) {
    throw std::runtime_error(std::string("cannot open the NVIDIA driver: ") + dlerror());
  }
  const auto find = [&]<class Function>(Function& function, const char* name) {
    function = reinterpret_cast<Function>(dlsym(library, name));
    if (function == nullptr) {
      throw std::runtime_error(std::string("the NVIDIA driver lacks ") + name +
                               ". Install a driver for CUDA 12.1 or later");
    }
  };
  Driver driver;
  find(driver.get_error_string, "cuGetErrorString");
  find(driver.get_stream_context, "cuStreamGetCtx");
  find(driver.push_context, "cuCtxPushCurrent_v2");
  find(driver.pop_context, "cuCtxPopCurrent_v2");
  find(driver.get_device, "cuDeviceGet");
  find(driver.load_library, "cuLibraryLoadData");
  find(driver.get_kernel, "cuLibraryGetKernel");
  find(driver.get_function, "cuKernelGetFunction");
  find(driver.set_kernel_attribute, "cuKernelSetAttribute");
  find(driver.encode_tensor_map, "cuTensorMapEncodeTiled");
  find(driver.launch_kernel, "cuLaunchKernelEx");
  find(driver.allocate_at_once, "cuMemAlloc_v2");
  find(driver.fill, "cuMemsetD32Async");
  find(driver.destroy_stream, "cuStreamDestroy_v2");
  find(driver.allocate, "cuMemAllocAsync");
  find(driver.free, "cuMemFreeAsync");
  find(driver.copy, "cuMemcpyDtoDAsync_v2");
  find(driver.create_stream, "cuStreamCreate");
  find(driver.synchronize_stream, "cuStreamSynchronize");
  find(driver.get_capture_info, "cuStreamGetCaptureInfo_v2");
  find(driver.exchange_capture_mode, "cuThreadExchangeStreamCaptureMode");
  find(driver.create_user_object, "cuUserObjectCreate");
  find(driver.retain_user_object, "cuGraphRetainUserObject");
  return driver;
}

}  // namespace jax_cutlass::ffi
