// Loads, stores and asynchronous copies of 1 to 16 aligned bytes, and 8x8 matrix moves.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::arch {

// Reads memory that no thread of this kernel writes. Gives zeros, and reads nothing, unless
// `valid`.
template <int Bytes>
JC_DEVICE Words<Bytes> load_global(GlobalAddress address, bool valid) {
  Words<Bytes> data{};
  uint32* word = data.word;
#define JC_LOAD(instruction, ...)                                  \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, " instruction "; }" \
               : __VA_ARGS__                                       \
               : "r"(uint32(valid)), "l"(address))
  if constexpr (Bytes == 1) {
    JC_LOAD("%1, 0; @p ld.global.nc.u8 %0, [%2]", "+r"(word[0]));
  } else if constexpr (Bytes == 2) {
    JC_LOAD("%1, 0; @p ld.global.nc.u16 %0, [%2]", "+r"(word[0]));
  } else if constexpr (Bytes == 4) {
    JC_LOAD("%1, 0; @p ld.global.nc.u32 %0, [%2]", "+r"(word[0]));
  } else if constexpr (Bytes == 8) {
    JC_LOAD("%2, 0; @p ld.global.nc.v2.u32 {%0, %1}, [%3]", "+r"(word[0]), "+r"(word[1]));
  } else {
    static_assert(Bytes == 16);
    JC_LOAD("%4, 0; @p ld.global.nc.L2::128B.v4.u32 {%0, %1, %2, %3}, [%5]", "+r"(word[0]),
            "+r"(word[1]), "+r"(word[2]), "+r"(word[3]));
  }
#undef JC_LOAD
  return data;
}

template <int Bytes>
JC_DEVICE void store_global(GlobalAddress address, const Words<Bytes>& data, bool valid) {
  const uint32* word = data.word;
#define JC_STORE(instruction, ...)                                                                 \
  asm volatile("{ .reg .pred p; setp.ne.u32 p, %0, 0; @p " instruction "; }" ::"r"(uint32(valid)), \
               "l"(address), __VA_ARGS__)
  if constexpr (Bytes == 1) {
    JC_STORE("st.global.u8 [%1], %2", "r"(word[0]));
  } else if constexpr (Bytes == 2) {
    JC_STORE("st.global.u16 [%1], %2", "r"(word[0]));
  } else if constexpr (Bytes == 4) {
    JC_STORE("st.global.u32 [%1], %2", "r"(word[0]));
  } else if constexpr (Bytes == 8) {
    JC_STORE("st.global.v2.u32 [%1], {%2, %3}", "r"(word[0]), "r"(word[1]));
  } else {
    static_assert(Bytes == 16);
    JC_STORE("st.global.v4.u32 [%1], {%2, %3, %4, %5}", "r"(word[0]), "r"(word[1]), "r"(word[2]),
             "r"(word[3]));
  }
#undef JC_STORE
}

// Atomically adds 1 to a word, which goes from `last` back to 0. Returns what the word held before,
// and orders no other access.
JC_DEVICE uint32 increment_global(GlobalAddress address, uint32 last) {
  uint32 before;
  asm volatile("atom.relaxed.gpu.global.inc.u32 %0, [%1], %2;"
               : "=r"(before)
               : "l"(address), "r"(last));
  return before;
}

template <int Bytes>
JC_DEVICE Words<Bytes> load_shared(SharedAddress address) {
  Words<Bytes> data;
  uint32* word = data.word;
  if constexpr (Bytes == 1) {
    asm volatile("ld.shared.u8 %0, [%1];" : "=r"(word[0]) : "r"(address));
  } else if constexpr (Bytes == 2) {
    asm volatile("ld.shared.u16 %0, [%1];" : "=r"(word[0]) : "r"(address));
  } else if constexpr (Bytes == 4) {
    asm volatile("ld.shared.u32 %0, [%1];" : "=r"(word[0]) : "r"(address));
  } else if constexpr (Bytes == 8) {
    asm volatile("ld.shared.v2.u32 {%0, %1}, [%2];" : "=r"(word[0]), "=r"(word[1]) : "r"(address));
  } else {
    static_assert(Bytes == 16);
    asm volatile("ld.shared.v4.u32 {%0, %1, %2, %3}, [%4];"
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])
                 : "r"(address));
  }
  return data;
}

template <int Bytes>
JC_DEVICE void store_shared(SharedAddress address, const Words<Bytes>& data) {
  const uint32* word = data.word;
  if constexpr (Bytes == 1) {
    asm volatile("st.shared.u8 [%0], %1;" ::"r"(address), "r"(word[0]));
  } else if constexpr (Bytes == 2) {
    asm volatile("st.shared.u16 [%0], %1;" ::"r"(address), "r"(word[0]));
  } else if constexpr (Bytes == 4) {
    asm volatile("st.shared.u32 [%0], %1;" ::"r"(address), "r"(word[0]));
  } else if constexpr (Bytes == 8) {
    asm volatile("st.shared.v2.u32 [%0], {%1, %2};" ::"r"(address), "r"(word[0]), "r"(word[1]));
  } else {
    static_assert(Bytes == 16);
    asm volatile("st.shared.v4.u32 [%0], {%1, %2, %3, %4};" ::"r"(address), "r"(word[0]),
                 "r"(word[1]), "r"(word[2]), "r"(word[3]));
  }
}

// Starts a copy of 4, 8 or 16 bytes. Writes zeros, and reads nothing, unless `valid`. With
// `ReadsAhead`, 16 bytes bring the 256 around them into L2, and not only the 128.
template <int Bytes, bool ReadsAhead = false>
JC_DEVICE void copy_async(SharedAddress destination, GlobalAddress source, bool valid) {
  const uint32 source_bytes = valid ? Bytes : 0;
  if constexpr (Bytes == 16 && ReadsAhead) {
    asm volatile("cp.async.cg.shared.global.L2::256B [%0], [%1], 16, %2;" ::"r"(destination),
                 "l"(source), "r"(source_bytes));
  } else if constexpr (Bytes == 16) {
    asm volatile("cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;" ::"r"(destination),
                 "l"(source), "r"(source_bytes));
  } else {
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(destination), "l"(source),
                 "n"(Bytes), "r"(source_bytes));
  }
}

JC_DEVICE void copy_async_commit() { asm volatile("cp.async.commit_group;"); }

// Waits until at most `Pending` of this thread's committed groups are in flight.
template <int Pending>
JC_DEVICE void copy_async_wait() {
  asm volatile("cp.async.wait_group %0;" ::"n"(Pending) : "memory");
}

// Loads 2 or 4 matrices of 8x8 16-bit elements. Lane 8i + r gives the address of row r of matrix i.
template <int Matrices, bool Transpose>
JC_DEVICE Words<4 * Matrices> load_matrix(SharedAddress address) {
  Words<4 * Matrices> data;
  uint32* word = data.word;
#define JC_LOAD_MATRIX(modifier)                                                                \
  if constexpr (Matrices == 2) {                                                                \
    asm volatile("ldmatrix.sync.aligned.m8n8.x2" modifier ".shared.b16 {%0, %1}, [%2];"         \
                 : "=r"(word[0]), "=r"(word[1])                                                 \
                 : "r"(address));                                                               \
  } else {                                                                                      \
    asm volatile("ldmatrix.sync.aligned.m8n8.x4" modifier ".shared.b16 {%0, %1, %2, %3}, [%4];" \
                 : "=r"(word[0]), "=r"(word[1]), "=r"(word[2]), "=r"(word[3])                   \
                 : "r"(address));                                                               \
  }
  if constexpr (Transpose) {
    JC_LOAD_MATRIX(".trans")
  } else {
    JC_LOAD_MATRIX("")
  }
#undef JC_LOAD_MATRIX
  return data;
}

// The inverse of load_matrix.
template <int Matrices, bool Transpose>
JC_DEVICE void store_matrix(SharedAddress address, const Words<4 * Matrices>& data) {
  const uint32* word = data.word;
#define JC_STORE_MATRIX(modifier)                                         \
  if constexpr (Matrices == 2) {                                          \
    asm volatile("stmatrix.sync.aligned.m8n8.x2" modifier                 \
                 ".shared.b16 [%0], {%1, %2};" ::"r"(address),            \
                 "r"(word[0]), "r"(word[1]));                             \
  } else {                                                                \
    asm volatile("stmatrix.sync.aligned.m8n8.x4" modifier                 \
                 ".shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(address),    \
                 "r"(word[0]), "r"(word[1]), "r"(word[2]), "r"(word[3])); \
  }
  if constexpr (Transpose) {
    JC_STORE_MATRIX(".trans")
  } else {
    JC_STORE_MATRIX("")
  }
#undef JC_STORE_MATRIX
}

}  // namespace jax_cutlass::arch
