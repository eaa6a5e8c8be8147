// Ports that read the epilogue's operands without TMA. Outside the matrix they give zeros.
#pragma once

#include <jax_cutlass/epilogue/fragment_iterator.h>
#include <jax_cutlass/epilogue/port.h>

namespace jax_cutlass {

// One value for each matrix of the batch.
template <class Fragments, class Element>
class ScalarOperand : public Port {
 public:
  static constexpr int kPrefetchRegisters = 1;

  JC_DEVICE void prefetch(const auto& access, bool) {
    packed_ = access.template matrix<Element, Strided>().load({0, 0}, true);
  }

  JC_DEVICE ValueOf<Element> value() const { return packed_[0]; }

  JC_DEVICE auto read(const auto&, int) const {
    typename Fragments::template Values<ValueOf<Element>> values;
#pragma unroll
    for (auto& item : values.items) item = value();
    return values;
  }

 private:
  Packed<Element, 1> packed_;
};

// One value for each row. A thread has few rows, so they stay in registers.
template <class Fragments, class Element>
class PerRowOperand : public Port {
 public:
  static constexpr int kPrefetchRegisters = Fragments::kStrips * Fragments::kRows;

  JC_DEVICE void prefetch(const auto& access, bool) {
    load(access, access.template matrix<Element, Strided>());
  }

  JC_DEVICE void load(const auto& access, const TensorRef<Element, Strided>& whole) {
    const int first = access.origin.row + Fragments::lane_origin(arch::lane_index()).row;
    const auto vector = whole.from({first, 0});
#pragma unroll
    for (int index = 0; index < kPrefetchRegisters; ++index) {
      const int row = Fragments::slice_origin(index / Fragments::kRows).row +
                      Fragments::step(Fragments::element_at(index % Fragments::kRows, 0)).row;
      rows_[index] = vector.load({row, 0}, row < access.extent.row - first);
    }
  }

  JC_DEVICE auto read(const auto&, int slice) const {
    typename Fragments::template Values<ValueOf<Element>> values;
#pragma unroll
    for (int element = 0; element < Fragments::kElements; ++element) {
      values[element] =
          rows_[Fragments::strip(slice) * Fragments::kRows + Fragments::row_of(element)][0];
    }
    return values;
  }

 private:
  Packed<Element, 1> rows_[kPrefetchRegisters];
};

// One value for each column, such as a bias. The warp fetches its columns once and keeps them,
// already converted, in shared memory.
template <class Fragments, class Element>
class PerColumnOperand : public Port {
  using Value = ValueOf<Element>;
  static constexpr int kRun = kVectorLength<Value, Fragments::kColumnRun>;

 public:
  static constexpr int kPrefetchRegisters = divide_up(Fragments::kWarpColumns, kWarpSize);
  static constexpr int kBufferBytes = kPrefetchRegisters * kWarpSize * sizeof(Value);

  JC_DEVICE void attach(SharedAddress buffer, SharedAddress) { buffer_ = buffer; }

  JC_DEVICE void prefetch(const auto& access, bool) {
    const int first = access.origin.column + arch::lane_index();
    const auto vector = access.template matrix<Element, Strided>().from({0, first});
#pragma unroll
    for (int index = 0; index < kPrefetchRegisters; ++index) {
      const int column = index * kWarpSize;
      fetched_[index] = vector.load({0, column}, column < access.extent.column - first);
    }
  }

  JC_DEVICE void begin(const auto&) {
#pragma unroll
    for (int index = 0; index < kPrefetchRegisters; ++index) {
      const Value value = fetched_[index][0];
      arch::store_shared(buffer_ + (index * kWarpSize + arch::lane_index()) * sizeof(Value),
                         Packed<Value, 1>::from(&value).words);
    }
  }

  JC_DEVICE auto read(const auto&, int slice) const {
    const int first =
        Fragments::slice_origin(slice).column + Fragments::lane_origin(arch::lane_index()).column;
    typename Fragments::template Values<Value> values;
#pragma unroll
    for (int column = 0; column < Fragments::kColumns; column += kRun) {
      const Packed<Value, kRun> run{arch::load_shared<kRun * sizeof(Value)>(
          buffer_ +
          (first + Fragments::step(Fragments::element_at(0, column)).column) * sizeof(Value))};
#pragma unroll
      for (int index = 0; index < kRun * Fragments::kRows; ++index) {
        values[Fragments::element_at(index / kRun, column + index % kRun)] = run[index % kRun];
      }
    }
    return values;
  }

 private:
  SharedAddress buffer_;
  Packed<Element, 1> fetched_[kPrefetchRegisters];
};

// A full matrix of any strides and alignment, loaded straight into the accumulators' order.
template <class Fragments, class Element, class Layout, int Alignment>
class MatrixOperand : public Port {
  static constexpr int kRun =
      Layout::kRowsContiguous ? kVectorLength<Element, smaller(Alignment, Fragments::kColumnRun)>
                              : 1;
  using Run = Packed<Element, kRun>;

 public:
  JC_DEVICE void prefetch(const auto&, bool needed) { needed_ = needed; }

  JC_DEVICE auto read(const auto& access, int slice) const {
    const auto matrix = access.template matrix<Element, Layout>();
    const Coord first = Fragments::slice_origin(slice) + Fragments::lane_origin(arch::lane_index());
    const Coord remaining = needed_ ? access.remaining(first) : Coord{0, 0};
    const GlobalAddress start = matrix.address(access.origin + first);
    typename Fragments::template Values<ValueOf<Element>> values;
#pragma unroll
    for (int element = 0; element < Fragments::kElements; element += kRun) {
      const Coord step = Fragments::step(element);
      const Run run{arch::load_global<Run::kBytes>(
          start + matrix.layout(step) * (kBits<Element> / 8), step.inside(remaining))};
#pragma unroll
      for (int index = 0; index < kRun; ++index) values[element + index] = run[index];
    }
    return values;
  }

 private:
  bool needed_;
};

// A row-major matrix whose rows are picked by indices, such as the bias of each row's expert.
template <class Fragments, class Element, int Alignment>
class GatheredOperand : public Port {
  static constexpr int kRun = kVectorLength<Element, smaller(Alignment, Fragments::kColumnRun)>;
  using Run = Packed<Element, kRun>;
  using Rows = PerRowOperand<Fragments, int32>;

 public:
  static constexpr bool kGathers = true;
  static constexpr int kPrefetchRegisters = Rows::kPrefetchRegisters;

  JC_DEVICE void prefetch(const auto& access, bool) {
    rows_.load(access, {access.indices, 0, Strided::from_strides(1, 0)});
  }

  JC_DEVICE auto read(const auto& access, int slice) const {
    const auto matrix = access.template matrix<Element, RowMajor>();
    const Coord first = Fragments::slice_origin(slice) + Fragments::lane_origin(arch::lane_index());
    const auto rows = rows_.read(access, slice);
    typename Fragments::template Values<ValueOf<Element>> values;
#pragma unroll
    for (int element = 0; element < Fragments::kElements; element += kRun) {
      const Coord step = Fragments::step(element);
      const GlobalAddress line =
          matrix.address({rows[element], access.origin.column + first.column});
      const Run run{arch::load_global<Run::kBytes>(line + step.column * (kBits<Element> / 8),
                                                   step.inside(access.remaining(first)))};
#pragma unroll
      for (int index = 0; index < kRun; ++index) values[element + index] = run[index];
    }
    return values;
  }

 private:
  Rows rows_;
};

// An element's own index along one axis: its offset in a tensor whose one stride is 1.
template <class Fragments>
struct IndexOperand : Port {
  JC_DEVICE auto read(const auto& access, int slice) const {
    const auto indices = access.template matrix<int32, Strided>();
    const Coord first =
        access.origin + Fragments::slice_origin(slice) + Fragments::lane_origin(arch::lane_index());
    const uint32 start = indices.start + indices.layout(first);
    typename Fragments::template Values<int32> values;
#pragma unroll
    for (int element = 0; element < Fragments::kElements; ++element) {
      values[element] = start + uint32(indices.layout(Fragments::step(element)));
    }
    return values;
  }
};

// An element's own row or column. Unlike IndexOperand, it needs no multiplication.
template <class Fragments, bool IsRow>
struct PositionOperand : Port {
  JC_DEVICE auto read(const auto& access, int slice) const {
    const Coord first =
        access.origin + Fragments::slice_origin(slice) + Fragments::lane_origin(arch::lane_index());
    typename Fragments::template Values<int32> values;
#pragma unroll
    for (int element = 0; element < Fragments::kElements; ++element) {
      const Coord at = first + Fragments::step(element);
      values[element] = IsRow ? at.row : at.column;
    }
    return values;
  }
};

}  // namespace jax_cutlass
