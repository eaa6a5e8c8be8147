// Turns a warp's accumulators into results: reads operands, applies the functor and stores.
#pragma once

#include <jax_cutlass/arch/tma.h>
#include <jax_cutlass/epilogue/epilogue_traits.h>

namespace jax_cutlass {

// Takes an EpilogueTraits, or for short its first four arguments.
template <class... Traits>
class Epilogue;

template <class Fragments, class Functor, class... Operands, class... Results, class Staging,
          int... O, int... R>
class Epilogue<EpilogueTraits<Fragments, Functor, List<Operands...>, List<Results...>, Staging,
                              Indices<O...>, Indices<R...>>> {
  using Accumulators = typename Fragments::Accumulators;
  static constexpr int kOperands = sizeof...(Operands);

 public:
  static JC_CONSTEXPR int shared_bytes(int warps) {
    return Staging::shared_offset(kOperands + sizeof...(Results), warps);
  }

  template <class Arguments>
  JC_DEVICE Epilogue(const Arguments&, SharedAddress shared, int warps, int warp) {
    (attach<O>(get<O>(operands_), shared, warps, warp), ...);
    (attach<kOperands + R>(get<R>(results_), shared, warps, warp), ...);
  }

  template <class Arguments, class Tile>
  static JC_DEVICE auto place(const Arguments& arguments, const Tile& tile, Coord warp_origin) {
    return Place<Arguments::Desc::kBatchRank>{tile.origin + warp_origin,
                                              {tile.row_end, int(arguments.desc.n)},
                                              tile.batch,
                                              tile.regular_row + warp_origin.row};
  }

  JC_DEVICE void prefetch(const auto& arguments, const auto& place) {
    (get<O>(operands_).prefetch(access<O, Operands>(arguments, place),
                                Functor::template needs<O>(operands_)),
     ...);
    if constexpr (!Staging::kBeginsLate) begin_operands(arguments, place);
  }

  JC_DEVICE void store(const auto& arguments, const auto& place, Accumulators& sums) {
    store_first<kSlices>(arguments, place, sums);
  }

  // Finishes whatever `store` has left. It comes before the next `store`, and before `drain`.
  JC_DEVICE void resume(const auto& /*arguments*/) {}

  // Shared memory must outlive the stores that read it.
  JC_DEVICE void drain() const {
    if constexpr (Staging::kStoresByTma) {
      if (arch::elect_one()) arch::tma_store_wait<0>();
    }
  }

 protected:
  static constexpr int kSlices = Fragments::kSlices;
  using Outputs = Tuple<typename Fragments::template Values<typename Results::Value>...>;
  using Rounded = Tuple<decltype(Results::round(
      typename Fragments::template Values<typename Results::Value>()))...>;

  template <int Slices>
  JC_DEVICE void store_first(const auto& arguments, const auto& place, Accumulators& sums) {
    if constexpr (Staging::kBeginsLate) begin_operands(arguments, place);
    (get<R>(results_).begin(access<kOperands + R, Results>(arguments, place)), ...);
#pragma unroll
    for (int slice = 0; slice < Slices; ++slice) {
      const auto inputs = read(arguments, place, slice);
      if (is_typical(place, slice, inputs)) {
        constexpr bool kTypical = Functor::kHasTypicalCase;
        write<kTypical>(arguments, place, slice, round(apply<kTypical>(sums, slice, inputs)));
      } else {
        write(arguments, place, slice, round(apply(sums, slice, inputs)));
      }
      release(arguments, place, slice);
    }
  }

  JC_DEVICE Outputs compute(const auto& arguments, const auto& place, Accumulators& sums,
                            int slice) {
    return apply(sums, slice, read(arguments, place, slice));
  }

  static JC_DEVICE Rounded round(const Outputs& outputs) {
    return tuple_of(Results::round(get<R>(outputs))...);
  }

  template <bool IsInside = false>
  JC_DEVICE void write(const auto& arguments, const auto& place, int slice,
                       const Rounded& outputs) {
    if constexpr (Staging::kStoresByTma) {
      if (arch::elect_one()) arch::tma_store_wait<1>();
    }
    arch::sync_warp();
    (get<R>(results_).write(access<kOperands + R, Results>(arguments, place, IsInside), slice,
                            get<R>(outputs)),
     ...);
    fence<true>();

    if constexpr (Staging::kStoresByTma) {
      if (arch::elect_one()) {
        flush<true>(arguments, place, slice);
        arch::tma_store_commit();
      }
    }
    flush<false>(arguments, place, slice);
  }

  // TMA is about to overwrite the operands' slices, and to read those of any results.
  template <bool WroteResults>
  static JC_DEVICE void fence() {
    if constexpr (Staging::kLoadsByTma || (WroteResults && Staging::kStoresByTma))
      arch::fence_async_proxy();
    arch::sync_warp();
  }

  JC_DEVICE void release(const auto& arguments, const auto& place, int slice) {
    (get<O>(operands_).release(access<O, Operands>(arguments, place), slice), ...);
  }

 private:
  template <int Index, class P>
  static JC_DEVICE void attach(P& port, SharedAddress shared, int warps, int warp) {
    const SharedAddress start = shared + Staging::shared_offset(Index, warps);
    port.attach(start + warp * P::kBufferBytes,
                start + warps * P::kBufferBytes + warp * P::kBarrierBytes);
  }

  template <int Index, class P, class Arguments, int BatchRank>
  static JC_DEVICE Access<BatchRank> access(const Arguments& arguments,
                                            const Place<BatchRank>& place, bool is_inside = false) {
    const TensorMap* map = nullptr;
    if constexpr (P::kUsesTma) {
      constexpr int kMap = 1 + Accumulators::kProducts + Staging::maps_before(Index);
      map = &arguments.maps[kMap];
    }
    GlobalAddress indices = 0;
    if constexpr (P::kGathers)
      indices = arguments.desc.indices[1 + Accumulators::kProducts + Index];
    return {place, arguments.desc.epilogue[Index], map, is_inside, indices};
  }

  JC_DEVICE void begin_operands(const auto& arguments, const auto& place) {
    (get<O>(operands_).begin(access<O, Operands>(arguments, place)), ...);
    arch::sync_warp();
  }

  JC_DEVICE auto read(const auto& arguments, const auto& place, int slice) {
    return tuple_of(get<O>(operands_).read(access<O, Operands>(arguments, place), slice)...);
  }

  // Whether the whole slice lies inside the matrix, and the functor's typical case holds in it.
  static JC_DEVICE bool is_typical(const auto& place, int slice, const auto& inputs) {
    if constexpr (Functor::kHasTypicalCase) {
      constexpr Coord kLast = Fragments::step(Fragments::kElements - 1);
      const Coord first =
          Fragments::slice_origin(slice) + Fragments::lane_origin(arch::lane_index());
      bool holds = kLast.inside(place.remaining(first));
#pragma unroll
      for (int row = 0; row < Fragments::kRows; ++row) {
        const int element = Fragments::element_at(row, 0);
        holds &= get<0>(Functor::is_typical(get<O>(inputs)[element]..., kLast.column));
      }
      return arch::all_lanes(holds);
    } else {
      return false;
    }
  }

  template <bool IsTypical = false>
  static JC_DEVICE Outputs apply(Accumulators& sums, int slice, const auto& inputs) {
    Outputs outputs;
#pragma unroll
    for (int element = 0; element < Fragments::kElements; ++element) {
      const auto product = Fragments::at(sums, 0, slice, element);
      if constexpr (Accumulators::kProducts == 1) {
        const auto values = call<IsTypical>(product, get<O>(inputs)[element]...);
        ((get<R>(outputs)[element] = get<R>(values)), ...);
      } else {
        const auto second = Fragments::at(sums, 1, slice, element);
        const auto values = call<IsTypical>(product, second, get<O>(inputs)[element]...);
        ((get<R>(outputs)[element] = get<R>(values)), ...);
      }
    }
    return outputs;
  }

  template <bool IsTypical>
  static JC_DEVICE auto call(auto... values) {
    if constexpr (IsTypical) {
      return Functor::apply_typical(values...);
    } else {
      return Functor::apply(values...);
    }
  }

  template <bool ByTma>
  JC_DEVICE void flush(const auto& arguments, const auto& place, int slice) {
    ((Results::kUsesTma == ByTma
          ? get<R>(results_).flush(access<kOperands + R, Results>(arguments, place), slice)
          : void()),
     ...);
  }

  Tuple<Operands...> operands_;
  Tuple<Results...> results_;
};

template <class Fragments, class Functor, class Operands, class Results>
class Epilogue<Fragments, Functor, Operands, Results>
    : public Epilogue<EpilogueTraits<Fragments, Functor, Operands, Results>> {
 public:
  using Epilogue<EpilogueTraits<Fragments, Functor, Operands, Results>>::Epilogue;
};

}  // namespace jax_cutlass
