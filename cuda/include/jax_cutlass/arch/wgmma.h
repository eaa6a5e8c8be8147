// Ordering for warpgroup matrix instructions.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::arch {

// A 64 x N x (32 bytes) product of operands in shared memory. Each specialisation has
//
//   static void multiply(Accumulator (&d)[N / 2], uint64 a, uint64 b, bool accumulate);
//
// where `a` and `b` are matrix descriptors, or `a` is the four registers that mma.sync takes. The
// instruction names every register, so only the specialisations in use are printed, into
// arch/wgmma_instructions.h.
template <class A, class B, int N, bool TransposeA, bool TransposeB>
struct Wgmma;

JC_DEVICE void wgmma_fence() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
JC_DEVICE void wgmma_commit() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

template <int Pending>
JC_DEVICE void wgmma_wait() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(Pending) : "memory");
}

// Keeps the compiler from moving a use of the register across a wgmma fence or wait.
JC_DEVICE void pin_register(float& value) { asm volatile("" : "+f"(value)::"memory"); }
JC_DEVICE void pin_register(int32& value) { asm volatile("" : "+r"(value)::"memory"); }
JC_DEVICE void pin_register(uint32& value) { asm volatile("" : "+r"(value)::"memory"); }

}  // namespace jax_cutlass::arch

#include <jax_cutlass/arch/wgmma_instructions.h>
