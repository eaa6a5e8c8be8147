// The twin of arch/mma.h. runtime/mma.cc defines it.
#pragma once

#include <operand_type.h>

namespace jax_cutlass::emulator {

// One lane's registers.
struct MmaOperands {
  void* d[4];
  const void* a;
  const void* b;
};

void mma(Type a, Type b, const MmaOperands& operands);

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

template <class A, class B, class Sum, class Register>
void mma(Sum& d0, Sum& d1, Sum& d2, Sum& d3, const Register (&a)[4], const Register (&b)[2]) {
  emulator::mma(emulator::type_of<A>(), emulator::type_of<B>(), {{&d0, &d1, &d2, &d3}, a, b});
}

}  // namespace jax_cutlass::arch
