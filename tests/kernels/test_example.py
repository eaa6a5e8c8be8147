"""examples/custom_functor.cu computes what it says."""

import jax
import numpy as np

from jax_cutlass._kernels.parameter import Pointer
from tests.kernels.example import EXAMPLE
from tests.kernels.harness import Product, assert_matches, integers, launch


def test_custom_functor():
    m, n, k = 150, 104, 80
    product = Product(m, n, k, "int8", transposes="nt")
    scales = integers((n,), "float32") / 16
    results = [jax.ShapeDtypeStruct((m, n), "float16"), jax.ShapeDtypeStruct((m, 4), "float32")]

    # GemmDesc, with the row, column and batch strides of each tensor; then SchedulerParams.
    fields = [m, n, k, 1]
    for buffer, strides in enumerate([(k, 1), (k, 1), (0, 1), (n, 1), (4, 1)]):
        fields += [Pointer(buffer), *strides, 0]
    fields += [6, 3, 2, 2, 0]
    shape = {"blocks": 6, "threads": 128, "shared_bytes": 48 << 10}
    clamped, partials = launch(EXAMPLE, [*product.stored(), scales], results, fields, **shape)

    expected = product.exact()[0] * scales
    assert_matches((clamped, partials.max(1)), (np.clip(expected, -6, 6), abs(expected).max(1)))
