// Streams the scales of each stage into shared memory, beside the values that TMA brings.
//
// TMA takes only a few layouts, and scales come in many. So the producer's three spare warps load
// them, and write each in 32 bits.
#pragma once

#include <jax_cutlass/arch/thread.h>
#include <jax_cutlass/core/scales.h>
#include <jax_cutlass/tile/look_up.h>

namespace jax_cutlass {

inline constexpr int kScaleLoadingWarps = 3;
// The stages whose scales they load at once, if they have the registers.
inline constexpr int kMostScaleSteps = 4;

// One factor's entries for a stage of `Rows` by `Depth` values: one for each `Scaling::Step`. Any
// codebook or tensor scale follows them.
template <class Scaling, int Rows, int Depth>
class ScaleTable {
  static constexpr int kThreads = kScaleLoadingWarps * kWarpSize;
  static constexpr int kRows = Rows / Scaling::Step::kRows;
  static constexpr int kColumns = Depth / Scaling::Step::kColumns;
  static constexpr int kEntries = Scaling::kHasScale ? kRows * kColumns : 0;
  static constexpr int kEntryBytes = Scaling::kHasZeroPoint ? 8 : 4;
  static constexpr int kVector = Scaling::kVector;
  static constexpr int kLoads = (kEntries / kVector + kThreads - 1) / kThreads;
  // Neighbouring threads take neighbours along the longer side.
  static constexpr bool kRowsFirst = kRows >= kColumns;

  static JC_CONSTEXPR int registers_for_a_load() {
    if constexpr (kVector > 1) {
      return divide_up(kVector * kBits<typename Scaling::Scale>, 32);
    } else {
      return kEntryBytes / 4;
    }
  }

  // Vectors are numbered as they lie in memory.
  static JC_DEVICE Coord vector_origin(uint32 vector) {
    constexpr uint32 kInRow = kColumns / kVector;
    return {int(vector / kInRow), int(vector % kInRow) * kVector * Scaling::Step::kColumns};
  }

  // Then a line's next stages may be one vector. The loading warps share their schedulers with the
  // multiplying ones, so fewer loads make an fp8 kernel several percent faster.
  static JC_CONSTEXPR bool has_one_scale_in_a_line() {
    if constexpr (!Scaling::kHasScale || Scaling::kHasZeroPoint) {
      return false;
    } else {
      constexpr int kWidth = kBits<typename Scaling::Scale>;
      return kColumns == 1 && Scaling::Block::kColumns == Depth && kWidth >= 8 && kWidth <= 32;
    }
  }

 public:
  using Step = typename Scaling::Step;
  static constexpr int kExtraAt = round_up(kEntries * kEntryBytes, 16);
  static constexpr int kExtras =
      Scaling::kHasCodebook ? kCodebookEntries : Scaling::kHasTensorScale;
  static constexpr int kBytes = kExtraAt + round_up(4 * kExtras, 16);
  static constexpr int kRegisters = kLoads * registers_for_a_load();
  // Whether a codebook lies as LookUpCodebook reads it. float16 lacks the range, and gets floats.
  static constexpr bool kHasPlanes =
      Scaling::kHasCodebook && kSame<typename Scaling::Dequantized, BFloat16>;
  // Whether each entry is its scale twice, in 16 bits. With short blocks, converting the scales
  // would otherwise be a good part of the multiplying warps' work.
  static constexpr bool kHasPairs = kVector > 1 && Step::kColumns > 1 && !Scaling::kHasCodebook &&
                                    kHolds<typename Scaling::Dequantized, typename Scaling::Scale>;

  // A thread's entries for several stages in a row.
  template <int Steps>
  struct Fragment {
    Conditional<(kVector > 1), Packed<typename Scaling::Scale, kVector>,
                typename ScalesRef<Scaling>::Pending>
        entries[larger(1, kLoads)][Steps];
    float extra;
  };

  template <int Steps>
  static JC_DEVICE void copy(const ScalesRef<Scaling>& scales, Coord origin, Coord extent,
                             int thread, Fragment<Steps>& fragment) {
    if constexpr (kExtras > 0) {
      // The rows beyond the last group have an empty K, and no matrix.
      fragment.extra = scales.extra.load({0, thread}, thread < kExtras && origin.inside(extent))[0];
    }
    if constexpr (kVector > 1) {
#pragma unroll
      for (int index = 0; index < Steps * kLoads; ++index) {
        const int step = index / kLoads, vector = index % kLoads * kThreads + thread;
        const Coord at = origin + vector_origin(vector) + Coord{0, step * Depth};
        fragment.entries[index % kLoads][step] =
            scales.load_vector(at, vector < kEntries / kVector && at.inside(extent));
      }
    } else if constexpr (Steps == kMostScaleSteps && has_one_scale_in_a_line()) {
      const Coord left = extent - origin;
#pragma unroll
      for (int load = 0; load < kLoads; ++load) {
        const int row = (load * kThreads + thread) * Step::kRows;
        scales.load_along_k(fragment.entries[load], origin + Coord{row, 0}, left.column,
                            row < smaller(Rows, left.row));
      }
    } else {
#pragma unroll
      for (int step = 0; step < Steps; ++step) {
#pragma unroll
        for (int load = 0; load < kLoads; ++load) {
          const uint32 entry = load * kThreads + thread;
          const int row = kRowsFirst ? entry % kRows : entry / kColumns;
          const int column = kRowsFirst ? entry / kRows : entry % kColumns;
          const Coord at =
              origin + Coord{row * Step::kRows, step * Depth + column * Step::kColumns};
          scales.load(fragment.entries[load][step], at, int(entry) < kEntries && at.inside(extent));
        }
      }
    }
  }

  template <int Steps>
  static JC_DEVICE void commit(SharedAddress table, int thread, const Fragment<Steps>& fragment,
                               int step) {
#pragma unroll
    for (int load = 0; load < kLoads; ++load) {
      const int entry = load * kThreads + thread;
      if constexpr (kVector > 1) {
        if (entry >= kEntries / kVector) continue;
        const SharedAddress first = table + offset(vector_origin(entry));
#pragma unroll
        for (int index = 0; index < kVector; ++index) {
          float scale = element(fragment.entries[load][step], index);
          if constexpr (kHasPairs) {
            scale = bit_cast<float>(arch::pack_pair<typename Scaling::Dequantized>(scale, scale));
          }
          write(first + offset({0, index * Step::kColumns}), scale);
        }
      } else {
        const BlockScale block = fragment.entries[load][step].get();
        const float values[] = {block.scale, block.zero_point};
        if (entry < kEntries) {
          arch::store_shared(table + entry * kEntryBytes,
                             Packed<float, kEntryBytes / 4>::from(values).words);
        }
      }
    }
    if constexpr (kHasPlanes) {
      if (thread < kExtras) LookUpCodebook::write(table + kExtraAt, thread, fragment.extra);
    } else if constexpr (kExtras > 0) {
      if (thread < kExtras) write(table + kExtraAt + 4 * thread, fragment.extra);
    }
  }

  // For the value at `at` in the stage. Offsets add up, as long as only one of two places lies
  // inside a step.
  static JC_CONSTEXPR uint32 offset(Coord at) {
    const uint32 row = uint32(at.row) / Step::kRows;
    const uint32 column = uint32(at.column) / Step::kColumns;
    return (kRowsFirst ? column * kRows + row : row * kColumns + column) * kEntryBytes;
  }

  static JC_DEVICE BlockScale read(SharedAddress entry) {
    if constexpr (Scaling::kHasScale) {
      const Packed<float, kEntryBytes / 4> values{arch::load_shared<kEntryBytes>(entry)};
      return {values[0], Scaling::kHasZeroPoint ? values[kEntryBytes / 4 - 1] : 0};
    } else {
      return {1, 0};
    }
  }

  // The tensor scale, or an entry of a codebook that has no planes.
  static JC_DEVICE float read_extra(SharedAddress table, uint32 index = 0) {
    return Packed<float, 1>{arch::load_shared<4>(table + kExtraAt + 4 * index)}[0];
  }

 private:
  static JC_DEVICE float element(const auto& scales, int index) {
    if constexpr (kSame<typename Scaling::Scale, Float8E4M3>) {
      const uint32 bytes = scales.words.word[index / 4] >> index % 4 / 2 * 16;
      return Packed<Float16, 2>{{{arch::unpack_float8_pair(bytes)}}}[index % 2];
    } else {
      return scales[index];
    }
  }

  static JC_DEVICE void write(SharedAddress address, float value) {
    arch::store_shared(address, Packed<float, 1>::from(&value).words);
  }
};

// The tables of A and each B, for every stage of a ring.
template <class ScalingA, class ScalingB, int Products, class TileShape>
class ScaleTables {
 public:
  using OfA = ScaleTable<ScalingA, TileShape::kM, TileShape::kK>;
  using OfB = ScaleTable<ScalingB, TileShape::kN, TileShape::kK>;
  static constexpr int kStageBytes = OfA::kBytes + Products * OfB::kBytes;

  JC_DEVICE explicit ScaleTables(SharedAddress start) : start_(start) {}

  JC_DEVICE SharedAddress of_a(int stage) const { return start_ + stage * kStageBytes; }
  JC_DEVICE SharedAddress of_b(int stage, int product) const {
    return of_a(stage) + OfA::kBytes + product * OfB::kBytes;
  }

  // For the loading warps. Several steps are in flight at once, to hide the latency of memory.
  template <class Desc, class Tile, class Ring>
  JC_DEVICE void load(const Desc& desc, const Tile& tile, int thread, Ring& ring) const {
    const auto a = scales_of<ScalingA>(desc, 0, tile.batch);
    const ScalesRef<ScalingB> b[] = {scales_of<ScalingB>(desc, 1, tile.batch),
                                     scales_of<ScalingB>(desc, Products, tile.batch)};
    const Coord extent = desc.extent();
    int k = tile.k_begin;
#pragma unroll 1
    for (int left = divide_up(tile.k_end - k, TileShape::kK); left > 0; left -= kAhead) {
      typename OfA::template Fragment<kAhead> of_as;
      typename OfB::template Fragment<kAhead> of_bs[Products];
      OfA::copy(a, {tile.origin.row, k}, {extent.row, tile.k_end}, thread, of_as);
#pragma unroll
      for (int product = 0; product < Products; ++product) {
        OfB::copy(b[product], {tile.origin.column, k}, {extent.column, tile.k_end}, thread,
                  of_bs[product]);
      }
      k += kAhead * TileShape::kK;
#pragma unroll
      for (int step = 0; step < kAhead; ++step) {
        if (step >= left) break;
        ring.wait_until_empty();
        OfA::commit(of_a(ring.stage()), thread, of_as, step);
#pragma unroll
        for (int product = 0; product < Products; ++product) {
          OfB::commit(of_b(ring.stage(), product), thread, of_bs[product], step);
        }
        ring.fill();
        ring.advance();
      }
    }
  }

 private:
  // The rows of A's loads take registers too.
  static constexpr int kRoom = 19 - OfA::kRegisters;
  static constexpr int kAhead = larger(
      1, smaller(kMostScaleSteps, kRoom / larger(1, OfA::kRegisters + Products * OfB::kRegisters)));

  SharedAddress start_;
};

}  // namespace jax_cutlass
