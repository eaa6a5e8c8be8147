// The problem that a kernel solves. Every field takes 8 bytes, so the host needs no padding rules.
#pragma once

#include <jax_cutlass/core/scales.h>
#include <jax_cutlass/core/tensor_ref.h>

namespace jax_cutlass {

// What a main loop knows of A or B at compile time. Both have K along their columns (A is M x K and
// B is N x K), so RowMajor means K-major. `Alignment` is as for PredicatedTileIterator.
template <class Element_, class Layout_, int Alignment = 128 / kBits<Element_>,
          class Scaling_ = Unscaled>
struct Factor {
  using Element = Element_;
  using Layout = Layout_;
  using Scaling = Scaling_;
  static constexpr int kAlignment = Alignment;
  static constexpr bool kIsQuantized = !kSame<Scaling, Unscaled>;
  static constexpr bool kIsGathered = false;
  static constexpr bool kAlternates = false;
  static constexpr bool kIsTrimmed = false;
  // What its values are once they are dequantised.
  using Nominal = Conditional<kIsQuantized, typename Scaling::Dequantized, Element>;
};

// A factor whose lines are picked from its matrix by indices. See WithIndices.
template <class Plain>
struct Gathered : Plain {
  static constexpr bool kIsGathered = true;
};

// The Bs of a pair, if they are the even and the odd rows of one matrix that is contiguous along N.
template <class Plain>
struct Alternating : Plain {
  static constexpr bool kAlternates = true;
};

// An A of 8 bits whose first and last steps hold elements outside the tile's range of K.
template <class Plain>
struct Trimmed : Plain {
  static constexpr bool kIsTrimmed = true;
};

template <int BatchRank, int Products, int EpilogueTensors>
struct GemmDesc {
  static constexpr int kBatchRank = BatchRank;
  static constexpr int kProducts = Products;

  int64 m;
  int64 n;
  int64 k;
  int64 batch_sizes[BatchRank];
  TensorDesc<BatchRank> a;
  // Two matrices make two products with the one A.
  TensorDesc<BatchRank> b[Products];
  // The epilogue's operands, then its results.
  TensorDesc<BatchRank> epilogue[EpilogueTensors];

  JC_DEVICE Coord extent() const { return {int(m), int(n)}; }
};

// A problem in which some factor has scales.
template <class Desc>
struct WithScales : Desc {
  // For A and then each B: the scales, with strides that count blocks, and then any zero points,
  // codebook or tensor scale.
  TensorDesc<Desc::kBatchRank> scales[1 + Desc::kProducts][2];
};

// A problem in which some factor or operand is gathered.
template <class Desc, int Tensors>
struct WithIndices : Desc {
  // For A, each B and the epilogue's tensors: null, or an int32 for each line, which is in bounds.
  GlobalAddress indices[Tensors];
};

}  // namespace jax_cutlass
