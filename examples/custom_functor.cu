// A kernel put together by hand from the headers, around a functor written in C++:
//
//   d = clamp(scale[n] * (a @ b^T), -6, 6) in float16, and the largest magnitude in each row,
//
// for an int8 `a` of M x K and an int8 `b` of N x K. K is a multiple of 16, and N of 8.
//
// Compile it as C++20 for sm_80 or later, with cuda/include on the include path. Launch a block of
// Kernel::kThreads for each tile, with Kernel::kSharedBytes of dynamic shared memory.
// tests/kernels/test_example.py fills in the Arguments and runs it.
#include <jax_cutlass/core/math.h>
#include <jax_cutlass/epilogue/epilogue.h>
#include <jax_cutlass/epilogue/matrix_result.h>
#include <jax_cutlass/epilogue/operands.h>
#include <jax_cutlass/epilogue/reductions.h>
#include <jax_cutlass/gemm/portable_kernel.h>
#include <jax_cutlass/gemm/warp_mainloop.h>

using namespace jax_cutlass;

// Takes one element's sum and operands, and returns one value for each result.
struct Dequantize : Functor {
  static JC_DEVICE Tuple<float, float> apply(int32 sum, float scale) {
    const float value = scale * float(sum);
    return tuple_of(math::minimum(math::maximum(value, -6.0f), 6.0f), fabsf(value));
  }
};

// Both operands are K-major. Four warps share a tile of 64 x 64, through three stages.
using Operand = Factor<int8, RowMajor>;
using Mainloop = WarpMainloop<Operand, Operand, int8, int8, /*Products=*/1, GemmShape<64, 64, 64>,
                              /*Warps=*/Shape<2, 2>, /*Stages=*/3>;

// A port for each of the functor's operands and results. The reduction leaves one partial result
// for every 32 columns, which are a warp's.
using Fragments = FragmentIterator<Mainloop::Accumulators, /*SliceColumns=*/32>;
using Operands = List<PerColumnOperand<Fragments, float>>;
using Results = List<MatrixResult<Fragments, Float16, RowMajor, /*Alignment=*/8>,
                     PerRowReduction<Fragments, Maximum<float>>>;

using Traits = EpilogueTraits<Fragments, Dequantize, Operands, Results>;
using Kernel = PortableKernel<Mainloop, Epilogue<Traits>>;
using Arguments = GemmArguments<GemmDesc</*BatchRank=*/1, /*Products=*/1, /*EpilogueTensors=*/3>>;

static_assert(Kernel::kThreads == 128 && Kernel::kSharedBytes <= 48 * 1024);

JC_KERNEL(dequantizing_gemm, Arguments, Kernel::kThreads, 1) { Kernel::run(arguments); }
