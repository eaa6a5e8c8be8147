// The twin of arch/platform.h: the real one without CUDA's keywords. arch/types.h needs no twin.
#pragma once

#define __device__
#define __host__
#define __forceinline__ inline

extern "C" void* memcpy(void*, const void*, __SIZE_TYPE__) noexcept;

#include_next <jax_cutlass/arch/platform.h>

namespace jax_cutlass::emulator {

// What a compiled kernel exports under its name.
struct Kernel {
  void (*run)(const void* parameter);
  int parameter_bytes;
  int most_threads;
};

}  // namespace jax_cutlass::emulator

#undef JC_OFFSET
#define JC_OFFSET __builtin_offsetof

#undef JC_KERNEL
#define JC_KERNEL(name, Arguments, threads, resident_blocks)                                 \
  static void name##_body(const Arguments&);                                                 \
  extern "C" [[gnu::visibility("default")]] const jax_cutlass::emulator::Kernel name{        \
      [](const void* parameter) { name##_body(*static_cast<const Arguments*>(parameter)); }, \
      sizeof(Arguments), threads};                                                           \
  static void name##_body(const Arguments& arguments)
