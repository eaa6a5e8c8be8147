"""Quantised arrays whose products are exact, and what they stand for, in NumPy."""

from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass import GemmConfig, QuantizedArray, cutlass_gemm
from tests.kernels.harness import assert_matches, integers, recording, run


@dataclass(frozen=True)
class Format:
    values: str = "uint4"
    block: tuple[int, int] = (128, 1)
    scale: str = "float32"
    zero_point: str | None = None
    # Whether it is the `.mT` of the array that is stored.
    transposed: bool = False

    def __str__(self):
        return "-".join(str(own).replace(" ", "") for own in vars(self).values() if own)

    def draw(self, shape, seed=0):
        """Small integers, at scales that are small powers of two."""
        block = self.block[:: -1 if self.transposed else 1]
        stored = (*shape[:-2], *shape[-2:][:: -1 if self.transposed else 1])
        counts = (*shape[:-2], *(-(-n // own) for n, own in zip(stored[-2:], block, strict=True)))
        scale = (2.0 ** integers(counts, "int8", seed + 1, 1)).astype(jnp.dtype(self.scale))
        zero_point = self.zero_point and integers(counts, self.zero_point, seed + 2)
        array = QuantizedArray(integers(stored, self.values, seed), scale, block, zero_point)
        return array.mT if self.transposed else array


def exact(array):
    if not isinstance(array, QuantizedArray):
        return np.asarray(array).astype(np.float64)

    def spread(own):
        rows, columns = (
            np.arange(n) // k for n, k in zip(array.shape[-2:], array.block, strict=True)
        )
        return np.asarray(own).astype(np.float64)[..., rows[:, None], columns]

    zero_point = 0 if array.zero_point is None else spread(array.zero_point)
    return (np.asarray(array.values).astype(np.float64) - zero_point) * spread(array.scale)


def factor(kind, shape, seed):
    """`kind` is a Format, or a dtype's name."""
    return kind.draw(shape, seed) if isinstance(kind, Format) else integers(shape, kind, seed)


def check_product(a, b, sizes, *, pair=False, **config):
    """On our kernels, and exactly. It returns the names of those that ran."""
    m, n, k = sizes
    arrays = [factor(a, (m, k), 0), *(factor(b, (k, n), 3 + 3 * i) for i in range(1 + pair))]

    def function(a, *matrices):
        return cutlass_gemm(
            a,
            matrices if pair else matrices[0],
            epilogue=lambda *products: [own.astype(jnp.float32) for own in products],
            config=GemmConfig(**config),
        )

    with recording() as launches, jax.enable_x64("float64" in (a, b)):
        first, *matrices = map(exact, arrays)
        assert_matches(run(function, *arrays), [first @ matrix for matrix in matrices])
    return [launch.source.kernel_name.split("_")[2] for launch in launches]
