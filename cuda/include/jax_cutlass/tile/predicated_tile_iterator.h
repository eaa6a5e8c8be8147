// Walks a tile of global memory in vector accesses, and guards the matrix's edges.
#pragma once

#include <jax_cutlass/core/tensor_ref.h>
#include <jax_cutlass/tile/thread_map.h>

namespace jax_cutlass {

// `Alignment` elements must divide the matrix's start, its leading dimension and its contiguous
// extent. A vector is then wholly inside or wholly outside.
template <class Element_, class Layout, class Tile, int Threads, int Alignment>
class PredicatedTileIterator {
 public:
  using Element = Element_;
  using Map = ThreadMap<Tile, Layout, Threads, kVectorLength<Element, Alignment>>;
  using Vector = Packed<Element, Map::kVector>;
  using Fragment = jax_cutlass::Fragment<Vector, Map::kAccesses>;

 private:
  // Positions count bytes, or half bytes where an access is one 4-bit element.
  static constexpr int kUnitBits = smaller(8, Map::kVector* kBits<Element>);

  static JC_DEVICE int64 units(int64 elements) {
    if constexpr (kBits<Element> < kUnitBits) {
      return elements >> 1;
    } else {
      return elements * (kBits<Element> / kUnitBits);
    }
  }

 public:
  // The increments, which depend on the layout alone.
  struct Params {
    Layout layout;
    int64 next_tile;

    JC_DEVICE explicit Params(Layout layout)
        : layout(layout), next_tile(units(layout({0, Tile::kColumns}))) {}
  };

  JC_DEVICE PredicatedTileIterator(const TensorRef<Element, Layout>& matrix, Coord origin,
                                   Coord extent, int thread)
      : params_(matrix.layout), first_(origin + Map::origin(thread)), remaining_(extent - first_) {
    if (!Map::active(thread)) remaining_.row = 0;
    const int64 offset = matrix.start + (Layout::kLinear ? matrix.layout(first_) : 0);
    position_ = matrix.data * (8 / kUnitBits) + units(offset);
  }

  JC_DEVICE bool valid(int access) const { return Map::step(access).inside(remaining_); }
  JC_DEVICE GlobalAddress address(int access) const { return position(access) / (8 / kUnitBits); }

  // What lies outside the matrix reads as zero.
  JC_DEVICE void load(Fragment& fragment) const {
#pragma unroll
    for (int access = 0; access < Map::kAccesses; ++access) {
      auto& words = fragment[access].words;
      words = arch::load_global<Vector::kBytes>(address(access), valid(access));
      if constexpr (kUnitBits == 4) words.word[0] >>= position(access) % 2 * 4;
    }
  }

  JC_DEVICE void store(const Fragment& fragment) const {
#pragma unroll
    for (int access = 0; access < Map::kAccesses; ++access) {
      arch::store_global(address(access), fragment[access].words, valid(access));
    }
  }

  // Moves one tile to the right.
  JC_DEVICE void advance() {
    static_assert(Layout::kLinear);
    position_ += params_.next_tile;
    remaining_.column -= Tile::kColumns;
  }

 private:
  JC_DEVICE uint64 position(int access) const {
    const Coord step = Map::step(access);
    return position_ + units(params_.layout(Layout::kLinear ? step : first_ + step));
  }

  Params params_;
  Coord first_;
  Coord remaining_;
  uint64 position_;
};

}  // namespace jax_cutlass
