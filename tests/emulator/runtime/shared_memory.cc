#include "shared_memory.h"

#include <algorithm>

#include "machine.h"

namespace jax_cutlass::emulator {

void SharedMemory::allocate(int bytes) {
  data_.resize(bytes);
  poison(data_.data(), bytes);
  words_.resize((bytes + 3) / 4);
}

SharedMemory::Access SharedMemory::now() { return {self->clock(), uint16(self->index_in_cluster)}; }

void SharedMemory::check_order(const Access& earlier, const char* kind, const char* instruction,
                               SharedAddress address) {
  if (earlier.clock == 0 || earlier.thread == self->index_in_cluster) return;
  if (earlier.clock >= self->warp->clocks[earlier.thread / kWarpSize]) {
    fault("%s at shared address %u races with a %s by thread %d: no barrier lies between them",
          instruction, address, kind, cluster->threads[earlier.thread].index);
  }
}

std::span<SharedMemory::Word> SharedMemory::words(const char* instruction, SharedAddress address,
                                                  int bytes) {
  if (address < kBase || uint64(address - kBase) + bytes > data_.size()) {
    fault("%s of %d bytes at shared address %u is out of bounds: the block has %zu from %u",
          instruction, bytes, address, data_.size(), kBase);
  }
  if (address & (std::min(bytes, 16) - 1)) {
    fault("%s of %d bytes at shared address %u is misaligned", instruction, bytes, address);
  }
  return {&words_[(address - kBase) / 4], size_t(bytes + 3) / 4};
}

std::span<SharedMemory::Word> SharedMemory::words_to_read(const char* instruction,
                                                          SharedAddress address, int bytes) {
  const auto found = words(instruction, address, bytes);
  for (const Word& word : found) {
    if (word.is_barrier) fault("%s at shared address %u hits an mbarrier", instruction, address);
    if (word.async_write) {
      fault("%s at shared address %u races with a copy in flight", instruction, address);
    }
    // Threads may write different bytes of one word, which has room for only one writer.
    if (bytes >= 4) check_order(word.write, "write", instruction, address);
  }
  return found;
}

std::span<SharedMemory::Word> SharedMemory::words_to_write(const char* instruction,
                                                           SharedAddress address, int bytes) {
  const auto found = words_to_read(instruction, address, bytes);
  for (const Word& word : found) {
    if (word.async_reads > 0) {
      fault("%s at shared address %u races with a wgmma or a TMA store that still reads it",
            instruction, address);
    }
    check_order(word.read, "read", instruction, address);
  }
  return found;
}

const char* SharedMemory::read(const char* instruction, SharedAddress address, int bytes) {
  for (Word& word : words_to_read(instruction, address, bytes)) {
    if (bytes < 4) check_order(word.write, "write", instruction, address);
    word.read = now();
  }
  return &data_[address - kBase];
}

char* SharedMemory::write(const char* instruction, SharedAddress address, int bytes) {
  for (Word& word : words_to_write(instruction, address, bytes)) word.write = now();
  return &data_[address - kBase];
}

const char* SharedMemory::begin_async_read(const char* instruction, SharedAddress address,
                                           int bytes) {
  for (Word& word : words_to_read(instruction, address, bytes)) {
    const Thread& writer = cluster->threads[word.write.thread];
    if (word.write.clock != 0 && word.write.clock >= writer.fenced_before) {
      fault(
          "%s reads shared address %u, but thread %d has run no fence.proxy.async since writing it",
          instruction, address, writer.index);
    }
    ++word.async_reads;
  }
  return &data_[address - kBase];
}

void SharedMemory::end_async_read(SharedAddress address, int bytes) {
  for (Word& word : words("", address, bytes)) --word.async_reads;
}

void SharedMemory::begin_async_write(const char* instruction, SharedAddress address, int bytes) {
  for (Word& word : words_to_write(instruction, address, bytes)) word.async_write = true;
}

void SharedMemory::begin_tma_write(SharedAddress address, int bytes) {
  begin_async_write("a TMA load", address, bytes);
  for (const Word& word : words("", address, bytes)) {
    const Thread& reader = cluster->threads[word.read.thread];
    if (word.read.clock != 0 && word.read.clock >= reader.fenced_before) {
      fault(
          "a TMA load overwrites shared address %u, but thread %d has run no fence.proxy.async "
          "since reading it",
          address, reader.index);
    }
  }
}

char* SharedMemory::end_async_write(SharedAddress address, int bytes, bool by_this_thread) {
  for (Word& word : words("", address, bytes)) word = {by_this_thread ? now() : Access{}, {}};
  return &data_[address - kBase];
}

void SharedMemory::reserve_for_barrier(SharedAddress address) {
  for (Word& word : words_to_write("mbarrier.init", address, 8)) word.is_barrier = true;
}

}  // namespace jax_cutlass::emulator
