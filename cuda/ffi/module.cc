// The Python extension, which hands XLA the custom call's handlers.
#include <nanobind/nanobind.h>

#include "handler.h"

namespace jax_cutlass::ffi {
namespace {

// Never destroyed: XLA's threads may still launch while the process exits.
Launcher& cuda_launcher() {
  static Launcher* const launcher = new Launcher(open_driver());
  return *launcher;
}

xla::ffi::Error load(CUstream stream, int32_t device_ordinal, std::string_view plan,
                     std::string_view images, xla::ffi::RemainingArgs, xla::ffi::RemainingRets) {
  return error_from([&] { cuda_launcher().load(plan, images, device_ordinal, stream); });
}

xla::ffi::Error launch(CUstream stream, int32_t device_ordinal, std::string_view plan,
                       std::string_view images, xla::ffi::RemainingArgs operands,
                       xla::ffi::RemainingRets results) {
  return error_from([&] {
    cuda_launcher().run(parse_plan(plan, images), buffers_of(operands, results), device_ordinal,
                        stream);
  });
}

template <xla::ffi::ExecutionStage Stage>
auto signature() {
  return xla::ffi::Ffi::Bind<Stage>()
      .template Ctx<xla::ffi::PlatformStream<CUstream>>()
      .template Ctx<xla::ffi::DeviceOrdinal>()
      .template Attr<std::string_view>("plan")
      .template Attr<std::string_view>("images")
      .RemainingArgs()
      .RemainingRets();
}

// XLA initializes every call of a program before it executes the first.
XLA_FFI_DEFINE_HANDLER(kLoad, load, signature<xla::ffi::ExecutionStage::kInitialize>());
XLA_FFI_DEFINE_HANDLER(kLaunch, launch, signature<xla::ffi::ExecutionStage::kExecute>(),
                       {xla::ffi::Traits::kCmdBufferCompatible});

}  // namespace
}  // namespace jax_cutlass::ffi

NB_MODULE(_ffi, module) {
  module.def("handlers", [] {
    nanobind::dict stages;
    stages["initialize"] = nanobind::capsule(reinterpret_cast<void*>(jax_cutlass::ffi::kLoad));
    stages["execute"] = nanobind::capsule(reinterpret_cast<void*>(jax_cutlass::ffi::kLaunch));
    return stages;
  });
}
