#include <jax_cutlass/arch/memory.h>

#include <cstring>
#include <utility>

#include "machine.h"

namespace jax_cutlass::emulator {
namespace {

char* global_vector(const char* instruction, GlobalAddress address, int bytes, bool writes) {
  if (address & (bytes - 1)) fault("%s of %d bytes is misaligned", instruction, bytes);
  return global_bytes(instruction, address, bytes, writes);
}

struct MatrixOperands {
  uint32* words;
  char* row;
};

// Lane 8i + r gives row r of matrix i. Element (r, c) is half c % 2 of lane 4r + c / 2's word i.
void move_matrices(int matrices, bool transpose, bool loads) {
  for (int lane = 0; lane < 8 * matrices; ++lane) {
    for (int place = 0; place < 8; ++place) {
      const int row = transpose ? place : lane % 8;
      const int column = transpose ? lane % 8 : place;
      uint32* word = operands_of<MatrixOperands>(4 * row + column / 2).words + lane / 8;
      char* in_register = reinterpret_cast<char*>(word) + column % 2 * 2;
      char* in_memory = operands_of<MatrixOperands>(lane).row + 2 * place;
      std::memcpy(loads ? in_register : in_memory, loads ? in_memory : in_register, 2);
    }
  }
}

}  // namespace

void load_global(uint32* words, GlobalAddress address, int bytes) {
  std::memcpy(words, global_vector("ld.global", address, bytes, false), bytes);
}

void store_global(const uint32* words, GlobalAddress address, int bytes) {
  std::memcpy(global_vector("st.global", address, bytes, true), words, bytes);
}

void load_shared(uint32* words, SharedAddress address, int bytes) {
  std::memcpy(words, self->block->shared.read("ld.shared", address, bytes), bytes);
}

void store_shared(const uint32* words, SharedAddress address, int bytes) {
  std::memcpy(self->block->shared.write("st.shared", address, bytes), words, bytes);
}

void copy_async(SharedAddress destination, GlobalAddress source, int bytes, bool valid) {
  static constexpr char kZeros[16] = {};
  const char* data = valid ? global_vector("cp.async", source, bytes, false) : kZeros;
  self->block->shared.begin_async_write("cp.async", destination, bytes);
  self->uncommitted_copies.push_back({&self->block->shared, destination, data, bytes});
}

void Copy::land(bool by_this_thread) const {
  std::memcpy(memory->end_async_write(destination, bytes, by_this_thread), source, bytes);
}

void copy_async_wait(int pending) { self->copies.wait(pending); }

// Each lane counts as the one that accesses the row whose address it gives.
void load_matrix(uint32* words, SharedAddress address, int matrices, bool transpose) {
  MatrixOperands own{words, nullptr};
  if (self->lane() < 8 * matrices) {
    own.row = const_cast<char*>(self->block->shared.read("ldmatrix", address, 16));
  }
  if (converge("ldmatrix", &own)) move_matrices(matrices, transpose, true);
}

void store_matrix(const uint32* words, SharedAddress address, int matrices, bool transpose) {
  MatrixOperands own{const_cast<uint32*>(words), nullptr};
  if (self->lane() < 8 * matrices) own.row = self->block->shared.write("stmatrix", address, 16);
  if (converge("stmatrix", &own)) move_matrices(matrices, transpose, false);
}

}  // namespace jax_cutlass::emulator

namespace jax_cutlass::arch {

uint32 increment_global(GlobalAddress address, uint32 last) {
  uint32& counter = emulator::meet_at_counter(address);
  return std::exchange(counter, counter >= last ? 0 : counter + 1);
}

void copy_async_commit() {
  emulator::Thread& thread = *emulator::self;
  for (const auto& copy : std::exchange(thread.uncommitted_copies, {})) {
    thread.copies.add([copy] { copy.land(true); });
  }
  thread.copies.commit();
}

}  // namespace jax_cutlass::arch
