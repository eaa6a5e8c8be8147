// The CPU's custom call: the product's own handler and launcher, on the emulator's driver.
#include <ffi/handler.h>

#include <algorithm>
#include <ffi/buffers.cc>
#include <ffi/launcher.cc>
#include <ffi/migration.cc>
#include <ffi/plan.cc>

#include "runtime/driver.h"

namespace jax_cutlass::emulator {
namespace {

using xla::ffi::AnyBuffer;

ffi::Launcher& emulated_launcher() {
  static ffi::Launcher* const launcher = new ffi::Launcher(emulated_driver());
  return *launcher;
}

GlobalBuffer describe(const AnyBuffer& buffer, bool writable) {
  const size_t bytes = ffi::describe(buffer, writable).bytes();
  return {static_cast<char*>(buffer.untyped_data()), bytes, writable};
}

xla::ffi::Error call(int32_t device, std::string_view plan, std::string_view images,
                     xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results) {
  Stream stream{device, {}};
  for (size_t index = 0; index < operands.size(); ++index) {
    stream.buffers.push_back(describe(*operands.get<AnyBuffer>(index), false));
  }
  for (size_t index = 0; index < results.size(); ++index) {
    const GlobalBuffer result = describe(**results.get<AnyBuffer>(index), true);
    const auto alias = std::ranges::find(stream.buffers, result.data, &GlobalBuffer::data);
    if (alias == stream.buffers.end()) {
      poison(result.data, result.bytes);
    } else {
      alias->writable = true;
    }
    stream.buffers.push_back(result);
  }
  return ffi::handle_call(emulated_launcher, reinterpret_cast<CUstream>(&stream), device, plan,
                          images, operands, results);
}

}  // namespace
}  // namespace jax_cutlass::emulator

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_cutlass_emulate, jax_cutlass::emulator::call,
                              xla::ffi::Ffi::Bind()
                                  .Ctx<xla::ffi::DeviceOrdinal>()
                                  .Attr<std::string_view>("plan")
                                  .Attr<std::string_view>("images")
                                  .RemainingArgs()
                                  .RemainingRets());
