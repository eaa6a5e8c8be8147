// Between XLA's foreign function interface and the launcher.
#pragma once

#include <stdexcept>

#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cutlass::ffi {

// Runs one custom call, whose buffers are its operands and then its results. No exception leaves.
inline xla::ffi::Error handle_call(Launcher& (*launcher)(), CUstream stream, int device_ordinal,
                                   std::string_view plan, std::string_view images,
                                   xla::ffi::RemainingArgs operands,
                                   xla::ffi::RemainingRets results) {
  using xla::ffi::AnyBuffer;
  using xla::ffi::Error;
  std::vector<Buffer> buffers;
  for (size_t index = 0; index < operands.size(); ++index) {
    auto operand = operands.get<AnyBuffer>(index);
    if (operand.has_error()) return operand.error();
    buffers.push_back({operand->untyped_data(), int64_t(operand->size_bytes())});
  }
  for (size_t index = 0; index < results.size(); ++index) {
    auto result = results.get<AnyBuffer>(index);
    if (result.has_error()) return result.error();
    buffers.push_back({(*result)->untyped_data(), int64_t((*result)->size_bytes())});
  }
  try {
    launcher().run(parse_plan(plan, images), buffers, device_ordinal, stream);
    return Error::Success();
  } catch (const std::invalid_argument& error) {
    return Error::InvalidArgument(std::string("jax_cutlass: ") + error.what());
  } catch (const std::exception& error) {
    return Error::Internal(std::string("jax_cutlass: ") + error.what());
  }
}

}  // namespace jax_cutlass::ffi
