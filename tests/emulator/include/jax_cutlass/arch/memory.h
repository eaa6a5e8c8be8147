// The twin of arch/memory.h. runtime/memory.cc defines it.
#pragma once

#include <jax_cutlass/arch/types.h>

namespace jax_cutlass::emulator {

void load_global(uint32* words, GlobalAddress address, int bytes);
void store_global(const uint32* words, GlobalAddress address, int bytes);
void load_shared(uint32* words, SharedAddress address, int bytes);
void store_shared(const uint32* words, SharedAddress address, int bytes);
void copy_async(SharedAddress destination, GlobalAddress source, int bytes, bool valid);
void copy_async_wait(int pending);
void load_matrix(uint32* words, SharedAddress address, int matrices, bool transpose);
void store_matrix(const uint32* words, SharedAddress address, int matrices, bool transpose);

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

template <int Bytes>
Words<Bytes> load_global(GlobalAddress address, bool valid) {
  Words<Bytes> data{};
  if (valid) emulator::load_global(data.word, address, Bytes);
  return data;
}

template <int Bytes>
void store_global(GlobalAddress address, const Words<Bytes>& data, bool valid) {
  if (valid) emulator::store_global(data.word, address, Bytes);
}

uint32 increment_global(GlobalAddress address, uint32 last);

template <int Bytes>
Words<Bytes> load_shared(SharedAddress address) {
  Words<Bytes> data{};
  emulator::load_shared(data.word, address, Bytes);
  return data;
}

template <int Bytes>
void store_shared(SharedAddress address, const Words<Bytes>& data) {
  emulator::store_shared(data.word, address, Bytes);
}

template <int Bytes, bool ReadsAhead = false>
void copy_async(SharedAddress destination, GlobalAddress source, bool valid) {
  static_assert(Bytes == 4 || Bytes == 8 || Bytes == 16);
  emulator::copy_async(destination, source, Bytes, valid);
}

void copy_async_commit();

template <int Pending>
void copy_async_wait() {
  emulator::copy_async_wait(Pending);
}

template <int Matrices, bool Transpose>
Words<4 * Matrices> load_matrix(SharedAddress address) {
  Words<4 * Matrices> data;
  emulator::load_matrix(data.word, address, Matrices, Transpose);
  return data;
}

template <int Matrices, bool Transpose>
void store_matrix(SharedAddress address, const Words<4 * Matrices>& data) {
  emulator::store_matrix(data.word, address, Matrices, Transpose);
}

}  // namespace jax_cutlass::arch
