// How functions and kernels are declared, and what the target architecture offers.
#pragma once

#define JC_DEVICE __device__ __forceinline__
#define JC_CONSTEXPR __host__ __device__ __forceinline__ constexpr

// Declares a kernel whose one parameter is called `arguments`. It stays in constant memory, where
// TMA can read the tensor maps in it.
#define JC_KERNEL(name, Arguments, threads, resident_blocks) \
  extern "C" __global__ __launch_bounds__(                   \
      threads, resident_blocks) void name(const __grid_constant__ Arguments arguments)

// NVRTC has no offsetof, but folds an address into a constant.
#define JC_OFFSET(Type, member) __INTADDR__(&static_cast<Type*>(nullptr)->member)

namespace jax_cutlass::arch {

#if __CUDA_ARCH__ >= 900
inline constexpr bool kHasStoreMatrix = true;
#else
inline constexpr bool kHasStoreMatrix = false;
#endif

#if __CUDA_ARCH__ >= 890
inline constexpr bool kHasFloat8 = true;
#else
inline constexpr bool kHasFloat8 = false;
#endif

// Before CUDA 12.9, the assembler serialises a loop of wgmma whose accumulators start undefined,
// even though the first instruction ignores them.
#if __CUDACC_VER_MAJOR__ == 12 && __CUDACC_VER_MINOR__ < 9
inline constexpr bool kWgmmaNeedsClearing = true;
#else
inline constexpr bool kWgmmaNeedsClearing = false;
#endif

}  // namespace jax_cutlass::arch
