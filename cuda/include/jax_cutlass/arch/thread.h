// Who a thread is, and how it meets others.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::arch {

JC_DEVICE int thread_index() { return threadIdx.x; }
JC_DEVICE uint32 block_index() { return blockIdx.x; }
JC_DEVICE uint32 block_count() { return gridDim.x; }
JC_DEVICE int lane_index() { return threadIdx.x % kWarpSize; }

// The shuffle tells the compiler that the value is uniform, which frees vector registers.
JC_DEVICE int warp_index() { return __shfl_sync(~0u, threadIdx.x / kWarpSize, 0); }

// The block's dynamic shared memory, aligned for the widest swizzle.
JC_DEVICE SharedAddress shared_base() {
  extern __shared__ __align__(1024) unsigned char dynamic_shared[];
  return static_cast<SharedAddress>(__cvta_generic_to_shared(dynamic_shared));
}

JC_DEVICE void sync_warp() { __syncwarp(); }
JC_DEVICE void sync_block() { __syncthreads(); }

JC_DEVICE uint32 shuffle_xor(uint32 value, int lane_mask) {
  return __shfl_xor_sync(~0u, value, lane_mask);
}

JC_DEVICE uint32 shuffle(uint32 value, int lane) { return __shfl_sync(~0u, value, lane); }

JC_DEVICE bool all_lanes(bool holds) { return __all_sync(~0u, holds); }

// The compiler knows that the result is uniform.
JC_DEVICE uint32 or_of_lanes(uint32 bits) { return __reduce_or_sync(~0u, bits); }

JC_DEVICE void named_barrier_sync(int barrier, int threads) {
  asm volatile("bar.sync %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

JC_DEVICE void named_barrier_arrive(int barrier, int threads) {
  asm volatile("bar.arrive %0, %1;" ::"r"(barrier), "r"(threads) : "memory");
}

// True in one lane of a converged warp, and always the same one.
JC_DEVICE bool elect_one() {
  uint32 elected;
  asm volatile("{ .reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p; }"
               : "=r"(elected));
  return elected;
}

// Orders nothing but the barrier initialisations that fence_barrier_init() published.
JC_DEVICE void cluster_arrive() { asm volatile("barrier.cluster.arrive.relaxed;" ::: "memory"); }
JC_DEVICE void cluster_wait() { asm volatile("barrier.cluster.wait;" ::: "memory"); }

template <int Registers>
JC_DEVICE void shrink_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(Registers));
}

template <int Registers>
JC_DEVICE void grow_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(Registers));
}

}  // namespace jax_cutlass::arch
