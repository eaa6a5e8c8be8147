// Layouts of shared memory: each maps a Coord in a static tile to an offset in bytes, and keeps the
// accesses of a warp in different banks.
#pragma once

#include <jax_cutlass/core/element.h>
#include <jax_cutlass/core/layout.h>

namespace jax_cutlass {

// A tile as lines of contiguous elements, which run the way they do in the layout `Order`.
template <class Element_, class Tile, class Order>
struct Lines {
  using Element = Element_;
  static constexpr bool kRowsContiguous = Order::kRowsContiguous;
  static constexpr int kLines = kRowsContiguous ? Tile::kRows : Tile::kColumns;
  static constexpr int kLineBytes = Tile::kCount / kLines * kBits<Element> / 8;

  static JC_CONSTEXPR uint32 line(Coord at) { return kRowsContiguous ? at.row : at.column; }
  static JC_CONSTEXPR uint32 byte_in_line(Coord at) {
    return uint32(kRowsContiguous ? at.column : at.row) * kBits<Element> / 8;
  }
};

// Pads every line. Offsets are linear, so constant steps become immediates.
template <class Element, class Tile, class Order, int PaddingBytes>
struct Skewed : Lines<Element, Tile, Order> {
  static constexpr int kPitch = Skewed::kLineBytes + PaddingBytes;
  static constexpr int kBytes = Skewed::kLines * kPitch;

  static JC_CONSTEXPR uint32 offset(Coord at) {
    return Skewed::line(at) * kPitch + Skewed::byte_in_line(at);
  }
  static JC_CONSTEXPR uint32 offset(Coord at, Coord step) { return offset(at) + offset(step); }
  static JC_CONSTEXPR uint32 moved(uint32 start, Coord step) { return start + offset(step); }
};

// Permutes the 16-byte chunks of each line. With a `Period` of 128 bytes this is the swizzle that
// TMA and wgmma apply to lines of 32, 64 or 128 bytes, in a tile aligned to eight lines.
template <class Element, class Tile, class Order, int Period = 128>
struct Swizzled : Lines<Element, Tile, Order> {
  static constexpr int kBytes = Swizzled::kLines * Swizzled::kLineBytes;
  static constexpr uint32 kChunkMask = smaller(Swizzled::kLineBytes, 128) / 16 - 1;

  static JC_CONSTEXPR uint32 offset(Coord at) {
    const uint32 plain = Swizzled::line(at) * Swizzled::kLineBytes + Swizzled::byte_in_line(at);
    return plain ^ (plain / Period & kChunkMask) * 16;
  }
  static JC_CONSTEXPR uint32 offset(Coord at, Coord step) { return offset(at + step); }

  // From an offset, by a multiple of eight lines and by bytes that carry into no higher bit.
  static JC_CONSTEXPR uint32 moved(uint32 start, Coord step) {
    const uint32 byte = Swizzled::byte_in_line(step);
    return (start ^ byte / 16 * 16) + byte % 16 + Swizzled::line(step) * Swizzled::kLineBytes;
  }
};

}  // namespace jax_cutlass
