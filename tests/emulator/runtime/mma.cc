#include <jax_cutlass/arch/mma.h>

#include "machine.h"
#include "tensor_core.h"

namespace jax_cutlass::emulator {

void mma(Type a, Type b, const MmaOperands& operands) {
  if (!converge("mma", &operands)) return;
  Line rows[16], columns[8];
  for (int lane = 0; lane < kWarpSize; ++lane) {
    const auto& held = operands_of<MmaOperands>(lane);
    for (int index = 0; index < 4; ++index) {
      decode_register(a, held.a, index, index / 2 * 4 + lane % 4, rows[index % 2 * 8 + lane / 4]);
    }
    for (int index = 0; index < 2; ++index) {
      decode_register(b, held.b, index, index * 4 + lane % 4, columns[lane / 4]);
    }
  }
  for (int lane = 0; lane < kWarpSize; ++lane) {
    for (int index = 0; index < 4; ++index) {
      const Line& row = rows[index / 2 * 8 + lane / 4];
      const Line& column = columns[lane % 4 * 2 + index % 2];
      void* sum = operands_of<MmaOperands>(lane).d[index];
      if (is_float8(a)) {
        // The real wrapper starts each of these from zero.
        *static_cast<float*>(sum) += truncating_dot(row, column, 0);
      } else {
        multiply_add(a, row, column, sum, true);
      }
    }
  }
}

}  // namespace jax_cutlass::emulator
