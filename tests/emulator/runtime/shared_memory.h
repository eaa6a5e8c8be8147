// A block's shared memory, which remembers enough of each word's past to report races.
#pragma once

#include <jax_cutlass/arch/types.h>

#include <span>
#include <vector>

namespace jax_cutlass::emulator {

// Every access is on behalf of the running thread, and must be aligned and in bounds.
class SharedMemory {
 public:
  // The GPU reserves what lies below.
  static constexpr SharedAddress kBase = 1024;

  void allocate(int bytes);

  const char* read(const char* instruction, SharedAddress address, int bytes);
  char* write(const char* instruction, SharedAddress address, int bytes);

  // Between a begin and its end, any access that conflicts is a fault.
  const char* begin_async_read(const char* instruction, SharedAddress address, int bytes);
  void end_async_read(SharedAddress address, int bytes);
  void begin_async_write(const char* instruction, SharedAddress address, int bytes);
  void begin_tma_write(SharedAddress address, int bytes);
  // cp.async counts as a write by the thread that waits for it, and TMA as nobody's.
  char* end_async_write(SharedAddress address, int bytes, bool by_this_thread);

  void reserve_for_barrier(SharedAddress address);

 private:
  struct Access {
    // 0 if there was none.
    uint32 clock = 0;
    uint16 thread = 0;
  };

  struct Word {
    Access write;
    Access read;
    uint16 async_reads = 0;
    bool async_write = false;
    bool is_barrier = false;
  };

  std::span<Word> words(const char* instruction, SharedAddress address, int bytes);
  std::span<Word> words_to_read(const char* instruction, SharedAddress address, int bytes);
  std::span<Word> words_to_write(const char* instruction, SharedAddress address, int bytes);
  static Access now();
  static void check_order(const Access& earlier, const char* kind, const char* instruction,
                          SharedAddress address);

  std::vector<char> data_;
  std::vector<Word> words_;
};

// The swizzle of TMA and wgmma for lines of 16 (none), 32, 64 or 128 bytes. It acts on addresses.
inline SharedAddress swizzle(SharedAddress address, uint32 line_bytes) {
  return address ^ (address >> 7 & (line_bytes / 16 - 1)) << 4;
}

}  // namespace jax_cutlass::emulator
