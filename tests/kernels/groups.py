"""Checks a grouped product and its gradients against NumPy, exactly."""

import jax
import numpy as np

from jax_cutlass import ragged_dot
from tests.kernels.harness import assert_matches, integers, run, widen

M, N, K = 300, 72, 88
LARGEST = 2**31 - 1
SIZES = np.int32(
    [
        [60, 60, 60, 60, 60],
        [0, 131, 1, 0, 129],
        [0, 0, 0, 0, 0],
        [0, 0, 0, 0, 300],
        [-5, 70, -LARGEST - 1, 3, 64],
        [200, 200, 200, 0, 1],
        [7, LARGEST, LARGEST, LARGEST, 9],
    ]
)


def ranges(sizes, rows):
    ends = np.minimum(np.cumsum(np.maximum(sizes, 0), dtype=np.int64), rows)
    return list(map(slice, [0, *ends], ends))


def exact(x, w, sizes, bias=None):
    result = np.zeros((len(x), w.shape[-1]))
    for group, rows in enumerate(ranges(sizes, len(x))):
        result[rows] = x[rows].astype(np.float64) @ w[group].astype(np.float64)
        result[rows] += 0 if bias is None else widen(bias[group])
    return result


def exact_gradients(x, w, sizes, cotangent):
    x, cotangent = widen(x), widen(cotangent)
    parts = ranges(sizes, len(x))
    return (
        exact(cotangent, w.mT, sizes),
        np.stack([x[rows].T @ cotangent[rows] for rows in parts]),
        np.stack([cotangent[rows].sum(0) for rows in parts]),
    )


def step(config):
    def both(x, w, bias, cotangent, sizes):
        def layer(x, w, bias):
            return ragged_dot(x, w, sizes, bias=bias, config=config)

        result, pull_back = jax.vjp(layer, x, w, bias)
        return result, pull_back(cotangent)

    return both


def data(m=M, n=N, k=K, groups=5, dtype="bfloat16"):
    shapes = [(m, k), (groups, k, n), (groups, n), (m, n)]
    return [integers(shape, dtype, seed) for seed, shape in enumerate(shapes)]


def check_step(config, arrays, all_sizes):
    """One program serves every set of sizes."""
    x, w, bias, cotangent = arrays

    def function(sizes, *arrays):
        return jax.lax.map(lambda own: step(config)(*arrays, own), sizes)

    actual = run(function, all_sizes, *arrays)
    for index, sizes in enumerate(all_sizes):
        expected = exact(x, w, sizes, bias), exact_gradients(x, w, sizes, cotangent)
        assert_matches(jax.tree.map(lambda leaf, index=index: leaf[index], actual), expected)
