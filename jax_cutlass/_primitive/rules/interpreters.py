"""The call spelled out in `lax`, for `checkify`, `jet` and `sparsify`."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_cutlass._primitive.core import gemm_p, in_own_dtypes
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.quantized import dequantized
from jax_cutlass._primitive.ragged import by_row
from jax_cutlass._primitive.reference import apply_epilogue, product
from jax_cutlass._primitive.sharding.assignment import partitioned_by_xla


def _spelled_out(*inputs: Any, spec: GemmSpec) -> Sequence[jax.Array]:
    def function(*inputs: Any) -> list[jax.Array]:
        dense, arrays = by_row(*dequantized(spec, inputs))
        (a, *matrices), group_sizes, _, operands = dense.named(arrays)
        widens = jax.default_backend() == "cpu"
        products = [product(dense, a, b, *group_sizes, widens=widens) for b in matrices]
        sizes = spec.sizes([array.shape for array in inputs])
        return apply_epilogue(dense, sizes, products, operands, pins_extrema=False)

    return partitioned_by_xla(function, spec, inputs)


gemm_p.spelled_out = in_own_dtypes(_spelled_out)
