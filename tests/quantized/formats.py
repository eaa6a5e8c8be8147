"""Quantised arrays whose products are exact, and what they stand for, in NumPy."""

import math
from dataclasses import dataclass

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass import GemmConfig, QuantizedArray, cutlass_gemm
from tests.kernels.harness import E4M3, assert_matches, integers, recording, run

E2M1, E8M0 = "float4_e2m1fn", "float8_e8m0fnu"


@dataclass(frozen=True)
class Format:
    values: str = "uint4"
    block: tuple[int, int] = (128, 1)
    scale: str = "float32"
    zero_point: str | None = None
    # Whether it is the `.mT` of the array that is stored.
    transposed: bool = False
    has_codebook: bool = False
    has_tensor_scale: bool = False

    def __str__(self):
        parts = (name if own is True else str(own) for name, own in vars(self).items() if own)
        return "-".join(parts).replace(" ", "")

    def draw(self, shape, seed=0):
        """Small integers, at scales that are small powers of two."""
        block = self.block[:: -1 if self.transposed else 1]
        stored = (*shape[:-2], *shape[-2:][:: -1 if self.transposed else 1])
        counts = (*shape[:-2], *(-(-n // own) for n, own in zip(stored[-2:], block, strict=True)))
        scale = (2.0 ** integers(counts, "int8", seed + 1, 1)).astype(jnp.dtype(self.scale))
        zero_point = self.zero_point and integers(counts, self.zero_point, seed + 2)
        values, optional = integers(stored, self.values, seed), {}
        generator = np.random.default_rng(seed)
        if self.has_codebook or self.values in (E2M1, "uint8"):
            codes = generator.integers(0, 256 if self.values == "uint8" else 16, stored, np.uint8)
            values = codes.view(values.dtype)
        if self.has_codebook:
            entries = np.broadcast_to(np.arange(-7, 9, dtype=np.float32) / 2, (*shape[:-2], 16))
            optional["codebook"] = generator.permuted(entries, axis=-1)
        if self.has_tensor_scale:
            powers = np.arange(seed, seed + math.prod(shape[:-2])).reshape(shape[:-2]) % 2
            optional["tensor_scale"] = np.float32(0.25 * 8.0**powers)
        array = QuantizedArray(values, scale, block, zero_point, **optional)
        return array.mT if self.transposed else array


# As checkpoints have them: `[N, K]`, in blocks along K.
MXFP4 = Format(E2M1, (32, 1), E8M0, transposed=True)
NVFP4 = Format(E2M1, (16, 1), E4M3, transposed=True, has_tensor_scale=True)
NF4 = Format("uint4", (64, 1), transposed=True, has_codebook=True)


def exact(array):
    if not isinstance(array, QuantizedArray):
        return np.asarray(array).astype(np.float64)

    def spread(own):
        rows, columns = (
            np.arange(n) // k for n, k in zip(array.shape[-2:], array.block, strict=True)
        )
        return np.asarray(own).astype(np.float64)[..., rows[:, None], columns]

    zero_point = 0 if array.zero_point is None else spread(array.zero_point)
    values = np.asarray(array.values).astype(np.float64)
    if array.codebook is not None:
        entries = exact(array.codebook)[..., None, :]
        values = np.take_along_axis(entries, values.astype(int), -1)
    tensor_scale = 1 if array.tensor_scale is None else exact(array.tensor_scale)[..., None, None]
    return (values - zero_point) * spread(array.scale) * tensor_scale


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
