// Between XLA's foreign function interface and the launcher.
#pragma once

#include <stdexcept>

#include "launcher.h"
#include "xla/ffi/api/ffi.h"

namespace jax_cutlass::ffi {

// XLA packs 4-bit elements. Its own size_bytes() allows for that in some versions only.
inline Buffer describe(const xla::ffi::AnyBuffer& buffer, bool is_result) {
  using xla::ffi::DataType;
  const DataType type = buffer.element_type();
  const bool is_packed = type == DataType::S4 || type == DataType::U4 || type == DataType::F4E2M1FN;
  const int bits = is_packed ? 4 : 8 * xla::ffi::ByteWidth(type);
  return {buffer.untyped_data(), int64_t(buffer.element_count()), bits, is_result};
}

// No exception may leave a handler.
inline xla::ffi::Error error_from(const auto& action) {
  using xla::ffi::Error;
  try {
    action();
    return Error::Success();
  } catch (const std::invalid_argument& error) {
    return Error::InvalidArgument(std::string("jax_cutlass: ") + error.what());
  } catch (const std::exception& error) {
    return Error::Internal(std::string("jax_cutlass: ") + error.what());
  }
}

// A call's buffers are its operands and then its results.
inline std::vector<Buffer> buffers_of(xla::ffi::RemainingArgs operands,
                                      xla::ffi::RemainingRets results) {
  using xla::ffi::AnyBuffer;
  std::vector<Buffer> buffers;
  for (size_t index = 0; index < operands.size(); ++index) {
    auto operand = operands.get<AnyBuffer>(index);
    if (operand.has_error()) throw std::invalid_argument(operand.error().message());
    buffers.push_back(describe(*operand, false));
  }
  for (size_t index = 0; index < results.size(); ++index) {
    auto result = results.get<AnyBuffer>(index);
    if (result.has_error()) throw std::invalid_argument(result.error().message());
    buffers.push_back(describe(**result, true));
  }
  return buffers;
}

}  // namespace jax_cutlass::ffi
