// The kernel for sm_80 and later, in which all warps load, multiply and store together.
#pragma once

#include <jax_cutlass/gemm/arguments.h>

namespace jax_cutlass {

// The main loop and the epilogue take turns with the same shared memory. The grid has one block for
// each tile: a loop over tiles would keep the epilogue's addresses in registers through the main
// loop.
template <class Mainloop, class Epilogue>
struct PortableKernel {
  static constexpr int kThreads = Mainloop::kWarps * kWarpSize;
  static constexpr int kSharedBytes =
      larger(Mainloop::kSharedBytes, Epilogue::shared_bytes(Mainloop::kWarps));

  template <class Arguments>
  static JC_DEVICE void run(const Arguments& arguments) {
    const int warp = arch::warp_index();
    const auto scheduler = arguments.template tiles<typename Mainloop::TileShape>();
    const auto tile = *scheduler.begin();
    typename Mainloop::Accumulators sums;
    Mainloop::multiply(arguments.desc, tile, warp, sums);
    arch::sync_block();

    Epilogue epilogue(arguments, arch::shared_base(), Mainloop::kWarps, warp);
    const auto place = Epilogue::place(arguments, tile, Mainloop::warp_origin(warp));
    epilogue.prefetch(arguments, place);
    epilogue.store(arguments, place, sums);
  }
};

}  // namespace jax_cutlass
