// How the threads of a warp or block share a tile.
#pragma once

#include <jax_cutlass/core/shape.h>

namespace jax_cutlass {

// Cuts a tile into vectors of `Vector` elements along the layout's contiguous axis and deals them
// out in memory order. Access i of a thread is at origin(thread) + step(i). All sizes are powers
// of two.
template <class Tile, class Layout, int Threads, int Vector>
struct ThreadMap {
  static constexpr int kVector = Vector;
  static constexpr int kVectors = Tile::kCount / Vector;
  static constexpr int kAccesses = divide_up(kVectors, Threads);

  static JC_CONSTEXPR Coord origin(int thread) { return position(thread); }
  static JC_CONSTEXPR Coord step(int access) { return position(access * Threads); }

  // False for the threads that a small tile has no work for.
  static JC_CONSTEXPR bool active(int thread) { return kVectors >= Threads || thread < kVectors; }

  // From a vector's first element to another of its elements.
  static JC_CONSTEXPR Coord along(int element) {
    return Layout::kRowsContiguous ? Coord{0, element} : Coord{element, 0};
  }

 private:
  static JC_CONSTEXPR Coord position(uint32 vector) {
    constexpr uint32 kPerRow = larger(1, Tile::kColumns / Vector);
    constexpr uint32 kPerColumn = larger(1, Tile::kRows / Vector);
    if constexpr (!Layout::kLinear) {
      // In a narrow panel, the vector below is the nearest one in memory.
      return {int(vector % Tile::kRows), int(vector / Tile::kRows * Vector)};
    } else if constexpr (Layout::kRowsContiguous) {
      return {int(vector / kPerRow), int(vector % kPerRow * Vector)};
    } else {
      return {int(vector % kPerColumn * Vector), int(vector / kPerColumn)};
    }
  }
};

}  // namespace jax_cutlass
