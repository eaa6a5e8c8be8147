// An epilogue that first adds up the sums of a cluster's blocks, which each took a range of K.
#pragma once

#include <jax_cutlass/arch/barrier.h>
#include <jax_cutlass/epilogue/epilogue.h>

namespace jax_cutlass {

// The tile's `Warps` are dealt out among the `Splits` blocks. A warp sends its sums straight into
// the shared memory of the block that owns its part. The same warp there adds them in the order of
// K, and alone runs the epilogue. Each block has just one tile, so nothing is ever reused.
template <class Epilogue, class Accumulators, int Warps, int Splits>
class SummingEpilogue : public Epilogue {
  using Value = typename Accumulators::Value;
  static_assert(sizeof(Value) == 4);
  static constexpr int kInAPair = sizeof(Accumulators::row_pairs[0]) / 16;
  static constexpr int kVectors = sizeof(Accumulators) / 16;
  static constexpr int kVectorBytes = 16 * kWarpSize;
  // What one warp receives, and then its barrier.
  static constexpr int kInboxBytes = (Splits - 1) * kVectors * kVectorBytes;
  static constexpr int kPitch = kInboxBytes + 128;
  static constexpr int kInboxes = divide_up(Warps, Splits);

 public:
  static JC_CONSTEXPR int shared_bytes(int warps) {
    return Epilogue::shared_bytes(warps) + kInboxes * kPitch;
  }

  // For one thread, before the fence that publishes the block's barriers.
  static JC_DEVICE void initialize(SharedAddress shared, int warps) {
#pragma unroll
    for (int index = 0; index < kInboxes; ++index) {
      arch::barrier_init(inbox(shared, warps, index) + kInboxBytes, 1);
    }
  }

  JC_DEVICE SummingEpilogue(const auto& arguments, SharedAddress shared, int warps, int warp)
      : Epilogue(arguments, shared, warps, warp),
        inbox_(inbox(shared, warps, warp / Splits)),
        owner_(warp % Splits) {}

  JC_DEVICE void prefetch(const auto& arguments, const auto& place) {
    if (rank() == owner_) Epilogue::prefetch(arguments, place);
  }

  JC_DEVICE void store(const auto& arguments, const auto& place, Accumulators& sums) {
    // With few rows, most warps hold only sums that the epilogue drops.
    if (place.origin.row < place.extent.row) rank() == owner_ ? receive(sums) : send(sums);
    if (rank() == owner_) Epilogue::store(arguments, place, sums);
  }

 private:
  static JC_DEVICE int rank() { return arch::block_index() % Splits; }

  static JC_DEVICE SharedAddress inbox(SharedAddress shared, int warps, int index) {
    return shared + Epilogue::shared_bytes(warps) + index * kPitch;
  }

  static JC_DEVICE Value& item(Accumulators& sums, int vector, int index) {
    return sums.row_pairs[vector / kInAPair][vector % kInAPair * 4 + index];
  }

  // Where this lane's first vector from another block lies.
  JC_DEVICE SharedAddress slot(int sender) const {
    const int place = sender - (sender > owner_);
    return inbox_ + place * kVectors * kVectorBytes + 16 * arch::lane_index();
  }

  JC_DEVICE void send(Accumulators& sums) const {
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      Words<16> data;
#pragma unroll
      for (int index = 0; index < 4; ++index) {
        data.word[index] = bit_cast<uint32>(item(sums, vector, index));
      }
      arch::barrier_deliver(inbox_ + kInboxBytes, owner_, slot(rank()) + vector * kVectorBytes,
                            data);
    }
  }

  JC_DEVICE void receive(Accumulators& sums) const {
    if (arch::elect_one()) arch::barrier_arrive_expecting(inbox_ + kInboxBytes, kInboxBytes);
    arch::barrier_wait(inbox_ + kInboxBytes, 0);
#pragma unroll
    for (int vector = 0; vector < kVectors; ++vector) {
      Value totals[4];
#pragma unroll
      for (int sender = 0; sender < Splits; ++sender) {
        Words<16> data = {};
        if (sender != owner_) data = arch::load_shared<16>(slot(sender) + vector * kVectorBytes);
#pragma unroll
        for (int index = 0; index < 4; ++index) {
          const Value part =
              sender == owner_ ? item(sums, vector, index) : bit_cast<Value>(data.word[index]);
          totals[index] = sender ? totals[index] + part : part;
        }
      }
#pragma unroll
      for (int index = 0; index < 4; ++index) item(sums, vector, index) = totals[index];
    }
  }

  SharedAddress inbox_;
  int owner_;
};

}  // namespace jax_cutlass
