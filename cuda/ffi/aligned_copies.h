// Aligned stand-ins for the buffers of one call that start where its kernels cannot.
#pragma once

#include <functional>

#include "graph_memory.h"

namespace jax_cutlass::ffi {

// XLA passes a slice as a pointer into the larger array, wherever the slice starts. The lowering
// has XLA copy those that it can foresee. It cannot foresee the ones that XLA makes itself, or that
// a caller hands to an exported function.
//
// Calls `launch` with buffers that have the plan's alignments. Operands are copied on the stream
// before it, and results are copied back after it.
void with_aligned_copies(const Driver& driver, GraphMemory& graph_memory, const Plan& plan,
                         std::span<const Buffer> buffers, int device_ordinal, CUstream stream,
                         const std::function<void(std::span<const Buffer>)>& launch);

}  // namespace jax_cutlass::ffi
