// The Python extension, which hands XLA the custom call's handler.
#include <nanobind/nanobind.h>

#include "handler.h"

namespace jax_cutlass::ffi {
namespace {

// Never destroyed: XLA's threads may still launch while the process exits.
Launcher& cuda_launcher() {
  static Launcher* const launcher = new Launcher(open_driver());
  return *launcher;
}

xla::ffi::Error launch(CUstream stream, int32_t device_ordinal, std::string_view plan,
                       std::string_view images, xla::ffi::RemainingArgs operands,
                       xla::ffi::RemainingRets results) {
  return handle_call(cuda_launcher, stream, device_ordinal, plan, images, operands, results);
}

XLA_FFI_DEFINE_HANDLER(kLaunch, launch,
                       xla::ffi::Ffi::Bind()
                           .Ctx<xla::ffi::PlatformStream<CUstream>>()
                           .Ctx<xla::ffi::DeviceOrdinal>()
                           .Attr<std::string_view>("plan")
                           .Attr<std::string_view>("images")
                           .RemainingArgs()
                           .RemainingRets(),
                       {xla::ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_cutlass::ffi

NB_MODULE(_ffi, module) {
  module.def("handler",
             [] { return nanobind::capsule(reinterpret_cast<void*>(jax_cutlass::ffi::kLaunch)); });
}
