// The CPU's custom call: the product's own handler and launcher, on the emulator's driver.
#include <ffi/handler.h>

#include <algorithm>
#include <ffi/aligned_copies.cc>
#include <ffi/buffers.cc>
#include <ffi/counters.cc>
#include <ffi/graph_memory.cc>
#include <ffi/launcher.cc>
#include <ffi/migration.cc>
#include <ffi/plan.cc>
#include <map>

#include "runtime/driver.h"

namespace jax_cutlass::emulator {
namespace {

ffi::Launcher& emulated_launcher() {
  static ffi::Launcher* const launcher = new ffi::Launcher(emulated_driver());
  return *launcher;
}

void run_plan(int device, const ffi::Plan& plan, std::span<const ffi::Buffer> buffers) {
  Stream stream{device, {}};
  for (const ffi::Buffer& buffer : buffers) {
    const GlobalBuffer own{static_cast<char*>(buffer.data), size_t(buffer.bytes()),
                           buffer.is_result};
    if (buffer.is_result) {
      const auto alias = std::ranges::find(stream.buffers, own.data, &GlobalBuffer::data);
      if (alias == stream.buffers.end()) {
        poison(own.data, own.bytes);
      } else {
        alias->writable = true;
      }
    }
    stream.buffers.push_back(own);
  }
  emulated_launcher().run(plan, buffers, device, reinterpret_cast<CUstream>(&stream));
}

// Moves every buffer to one element after an aligned address, where a slice on a GPU may start.
void run_plan_on_slices(int device, const ffi::Plan& plan, std::span<const ffi::Buffer> buffers) {
  std::map<void*, std::vector<char>> arrays;
  std::vector<ffi::Buffer> slices(buffers.begin(), buffers.end());
  for (ffi::Buffer& slice : slices) {
    const int start = std::max(1, slice.element_bits / 8);
    std::vector<char>& array = arrays[slice.data];
    array.resize(start + slice.bytes());
    slice.data = std::memcpy(array.data() + start, slice.data, slice.bytes());
  }
  run_plan(device, plan, slices);
  for (size_t index = 0; index < buffers.size(); ++index) {
    const ffi::Buffer& buffer = buffers[index];
    if (buffer.is_result) std::memcpy(buffer.data, slices[index].data, buffer.bytes());
  }
}

template <auto Run>
xla::ffi::Error call(int32_t device, std::string_view plan, std::string_view images,
                     xla::ffi::RemainingArgs operands, xla::ffi::RemainingRets results) {
  return ffi::error_from(
      [&] { Run(device, ffi::parse_plan(plan, images), ffi::buffers_of(operands, results)); });
}

auto signature() {
  return xla::ffi::Ffi::Bind()
      .Ctx<xla::ffi::DeviceOrdinal>()
      .Attr<std::string_view>("plan")
      .Attr<std::string_view>("images")
      .RemainingArgs()
      .RemainingRets();
}

}  // namespace

XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_cutlass_emulate, call<run_plan>, signature());
XLA_FFI_DEFINE_HANDLER_SYMBOL(jax_cutlass_emulate_on_slices, call<run_plan_on_slices>, signature());

}  // namespace jax_cutlass::emulator
