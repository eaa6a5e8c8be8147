// Names the parts that an epilogue is built from.
#pragma once

#include <jax_cutlass/epilogue/functor.h>
#include <jax_cutlass/epilogue/port.h>

namespace jax_cutlass {

// How the ports' data waits between global memory and the functor: where each port finds its shared
// memory and its tensor map, and when the operands' loads must have arrived. Ports are numbered
// with the operands first.
template <class Operands, class Results>
struct PortStaging;

template <class... Operands, class... Results>
struct PortStaging<List<Operands...>, List<Results...>> {
  static constexpr bool kLoadsByTma = (Operands::kUsesTma || ...);
  static constexpr bool kStoresByTma = (Results::kUsesTma || ...);

  // A few operands can ride out the main loop in registers, which hides their latency.
  static constexpr bool kBeginsLate = (0 + ... + Operands::kPrefetchRegisters) <= 20;

  template <class P>
  static JC_CONSTEXPR int shared_bytes(int warps) {
    return round_up(warps * (P::kBufferBytes + P::kBarrierBytes), 1024);
  }

  static JC_CONSTEXPR int shared_offset(int port, int warps) {
    int offset = 0;
    ((offset += (port-- > 0) * shared_bytes<Operands>(warps)), ...);
    ((offset += (port-- > 0) * shared_bytes<Results>(warps)), ...);
    return offset;
  }

  static JC_CONSTEXPR int maps_before(int port) {
    const bool uses_tma[] = {Operands::kUsesTma..., Results::kUsesTma...};
    int maps = 0;
    for (int earlier = 0; earlier < port; ++earlier) maps += uses_tma[earlier];
    return maps;
  }
};

// `Fragments` is a FragmentIterator. `Functor` maps one element's sums and operands to its results.
// `Operands` and `Results` are Lists of ports, in the order of the problem's epilogue tensors.
template <class Fragments_, class Functor_, class Operands_, class Results_,
          class Staging_ = PortStaging<Operands_, Results_>, class = IndicesBelow<Operands_::kSize>,
          class = IndicesBelow<Results_::kSize>>
struct EpilogueTraits {
  using Fragments = Fragments_;
  using Functor = Functor_;
  using Operands = Operands_;
  using Results = Results_;
  using Staging = Staging_;
};

}  // namespace jax_cutlass
