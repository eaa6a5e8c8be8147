// The twin of arch/wgmma.h and of the printed instructions. runtime/wgmma.cc defines it.
#pragma once

#include <operand_type.h>

namespace jax_cutlass::emulator {

struct WgmmaForm {
  Type a;
  Type b;
  int n;
  bool transposes_a;
  bool transposes_b;
};

// One lane's registers. A is in shared memory if `a_registers` is null.
struct WgmmaOperands {
  void* d;
  const uint32* a_registers;
  uint64 a;
  uint64 b;
  bool accumulate;
};

void wgmma(const WgmmaForm& form, const WgmmaOperands& operands);
void wgmma_wait(int pending);

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

template <class A, class B, int N, bool TransposeA, bool TransposeB>
struct Wgmma {
  static constexpr emulator::WgmmaForm kForm{emulator::type_of<A>(), emulator::type_of<B>(), N,
                                             TransposeA, TransposeB};

  template <class Sum>
  static void multiply(Sum (&d)[N / 2], uint64 a, uint64 b, bool accumulate) {
    emulator::wgmma(kForm, {d, nullptr, a, b, accumulate});
  }

  template <class Sum>
  static void multiply(Sum (&d)[N / 2], const uint32 (&a)[4], uint64 b, bool accumulate) {
    emulator::wgmma(kForm, {d, a, 0, b, accumulate});
  }
};

void wgmma_fence();
void wgmma_commit();

template <int Pending>
void wgmma_wait() {
  emulator::wgmma_wait(Pending);
}

template <class T>
void pin_register(T&) {}

}  // namespace jax_cutlass::arch
