// Walks a whole tile of shared memory, which has no edges to guard.
#pragma once

#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/core/fragment.h>
#include <jax_cutlass/core/shared_layout.h>

namespace jax_cutlass {

// Visits the vectors that `Map` gives this thread. Where they run across the tile's lines, it moves
// them an element at a time, which transposes the tile.
template <class SharedLayout, class Map>
class SharedTileIterator {
 public:
  using Element = typename SharedLayout::Element;
  using Vector = Packed<Element, Map::kVector>;
  using Fragment = jax_cutlass::Fragment<Vector, Map::kAccesses>;

  JC_DEVICE explicit SharedTileIterator(int thread)
      : origin_(Map::origin(thread)), active_(Map::active(thread)) {}

  JC_DEVICE bool active() const { return active_; }

  JC_DEVICE SharedAddress address(SharedAddress tile, int access, int element = 0) const {
    return tile + SharedLayout::offset(origin_, Map::step(access) + Map::along(element));
  }

  JC_DEVICE void load(SharedAddress tile, Fragment& fragment) const {
    if (!active_) return;
#pragma unroll
    for (int access = 0; access < Map::kAccesses; ++access) {
      fragment[access] = {};
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        const auto words = arch::load_shared<kPieceBytes>(address(tile, access, piece * kPiece));
        const int byte = piece * kPieceBytes;
#pragma unroll
        for (int word = 0; word < words.kCount; ++word) {
          fragment[access].words.word[byte / 4 + word] |= words.word[word] << byte % 4 * 8;
        }
      }
    }
  }

  JC_DEVICE void store(SharedAddress tile, const Fragment& fragment) const {
    if (!active_) return;
#pragma unroll
    for (int access = 0; access < Map::kAccesses; ++access) {
#pragma unroll
      for (int piece = 0; piece < kPieces; ++piece) {
        Words<kPieceBytes> words;
        const int byte = piece * kPieceBytes;
#pragma unroll
        for (int word = 0; word < words.kCount; ++word) {
          words.word[word] = fragment[access].words.word[byte / 4 + word] >> byte % 4 * 8;
        }
        arch::store_shared(address(tile, access, piece * kPiece), words);
      }
    }
  }

 private:
  static constexpr bool kAlongLines = (Map::along(1).column == 1) == SharedLayout::kRowsContiguous;
  static constexpr int kPiece = kAlongLines ? kVectorLength<Element, Map::kVector> : 1;
  static constexpr int kPieces = Map::kVector / kPiece;
  static constexpr int kPieceBytes = kPiece * kBits<Element> / 8;

  Coord origin_;
  bool active_;
};

}  // namespace jax_cutlass
