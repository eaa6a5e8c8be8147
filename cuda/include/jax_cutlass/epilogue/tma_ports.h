// Ports that move full matrices by TMA, one slice at a time.
#pragma once

#include <jax_cutlass/arch/barrier.h>
#include <jax_cutlass/arch/tma.h>
#include <jax_cutlass/epilogue/port.h>
#include <jax_cutlass/epilogue/slice_buffer.h>
#include <jax_cutlass/tile/tma_tile_iterator.h>

namespace jax_cutlass {

// Reads through a ring of `Depth` slices. The first ones load during the main loop, and the rest
// wait in L2.
template <class Fragments, class Element, class Layout, int Depth>
class TmaOperand : public Port {
  using Buffer = SliceBuffer<Fragments, Element, Layout>;
  static_assert(Depth <= Fragments::kSlices);

 public:
  static constexpr bool kUsesTma = true;
  static constexpr int kBufferBytes = Depth * Buffer::kBytes;
  static constexpr int kBarrierBytes = Depth * 8;

  JC_DEVICE void attach(SharedAddress buffers, SharedAddress barriers) {
    buffers_ = buffers;
    barriers_ = barriers;
    parities_ = 0;
    if (arch::elect_one()) {
#pragma unroll
      for (int slot = 0; slot < Depth; ++slot) arch::barrier_init(barriers + 8 * slot, 1);
      arch::fence_barrier_init();
      arch::fence_async_proxy();
    }
    arch::sync_warp();
  }

  JC_DEVICE void prefetch(const auto& access, bool needed) {
    needed_ = needed;
    if (needed && arch::elect_one()) {
#pragma unroll
      for (int slice = 0; slice < Fragments::kSlices; ++slice) {
        if (slice < Depth) {
          load(access, slice);
        } else {
          arch::tma_prefetch(*access.map, box(access, slice));
        }
      }
    }
  }

  // The values mean nothing if the functor did not need them.
  JC_DEVICE auto read(const auto&, int slice) {
    const int slot = slice % Depth;
    if (needed_) {
      arch::barrier_wait(barriers_ + 8 * slot, parities_ >> slot & 1);
      parities_ ^= 1u << slot;
    }
    return Buffer::read(buffers_ + slot * Buffer::kBytes);
  }

  JC_DEVICE void release(const auto& access, int slice) const {
    if (slice + Depth < Fragments::kSlices && needed_ && arch::elect_one()) {
      load(access, slice + Depth);
    }
  }

 private:
  static JC_DEVICE TmaCoord box(const auto& access, int slice) {
    return TmaTileIterator<Layout>(access.tensor, access.batch, access.origin)
        .box(Fragments::slice_origin(slice));
  }

  JC_DEVICE void load(const auto& access, int slice) const {
    const int slot = slice % Depth;
    arch::barrier_arrive_expecting(barriers_ + 8 * slot, Buffer::kBytes);
    arch::tma_load(buffers_ + slot * Buffer::kBytes, *access.map, box(access, slice),
                   barriers_ + 8 * slot);
  }

  SharedAddress buffers_;
  SharedAddress barriers_;
  uint32 parities_;
  bool needed_;
};

// Writes through two slices in turn. The epilogue fences, commits and waits for all such ports
// together. A result that `Passes` through L2 does not push the factors out of it.
template <class Fragments, class Element, class Layout, bool Passes = false>
class TmaResult : public Port {
  using Buffer = SliceBuffer<Fragments, Element, Layout>;

 public:
  using Value = ValueOf<Element>;
  static constexpr bool kUsesTma = true;
  static constexpr int kBufferBytes = 2 * Buffer::kBytes;

  JC_DEVICE void attach(SharedAddress buffers, SharedAddress) {
    buffers_ = buffers;
    odd_tile_ = true;
  }

  JC_DEVICE void begin(const auto&) { odd_tile_ = !odd_tile_; }

  static JC_DEVICE auto round(const typename Buffer::Values& values) {
    return Buffer::round(values);
  }

  JC_DEVICE void write(const auto&, int slice, const typename Buffer::Rounded& rounded) const {
    Buffer::write(buffer(slice), rounded);
  }

  // For the warp's elected lane.
  JC_DEVICE void flush(const auto& access, int slice) const {
    const TmaTileIterator<Layout> destination(access.tensor, access.batch, access.origin);
    const TmaCoord box = destination.box(Fragments::slice_origin(slice));
    if constexpr (Passes) {
      arch::tma_store_passing(*access.map, box, buffer(slice));
    } else {
      arch::tma_store(*access.map, box, buffer(slice));
    }
  }

 private:
  JC_DEVICE SharedAddress buffer(int slice) const {
    return buffers_ + (slice + (Fragments::kSlices % 2 && odd_tile_)) % 2 * Buffer::kBytes;
  }

  SharedAddress buffers_;
  bool odd_tile_;
};

}  // namespace jax_cutlass
