"""The quantising kernel, against the recipe in NumPy."""

import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass._base.dtypes import BFLOAT16, E4M3, FLOAT32
from jax_cutlass._epilogue.program import Builder
from jax_cutlass._kernels.quantizing import Copy
from jax_cutlass._primitive.float8.products import Layout, quantize
from jax_cutlass._primitive.float8.quantizer import Matrices, Quantizer, as_it_is
from tests.kernels.harness import integers, run

AXES = Matrices((0,), (1, 2), (3,))
LAYOUT = Layout(AXES.space, AXES, ((),) * 4)
EVERY_WAY = [(transposed, blocks) for transposed in (False, True) for blocks in (False, True)]


def check(quantizer, operands, outputs):
    """Each value is the nearest in float8, at a scale that takes the greatest to 448."""
    results = run(lambda *x: quantize(LAYOUT, quantizer, *x), operands, outputs)
    for copy, values, scales in zip(quantizer.copies, results[::2], results[1::2], strict=True):
        x = np.asarray(outputs[copy.output]).astype(np.float32)
        x = x.reshape(len(x), -1, x.shape[-1])
        x = x.mT if copy.is_transposed else x
        x = np.pad(x, [(0, 0), (0, 0), (0, -x.shape[-1] % 128)])
        x = x.reshape(*x.shape[:2], -1, 128 if copy.has_blocks else x.shape[-1])
        scales = np.asarray(scales).reshape(*x.shape[:3], 1)
        wanted = np.maximum(abs(x).max(-1, keepdims=True) / 448, np.finfo(np.float32).tiny)
        np.testing.assert_allclose(scales, wanted, rtol=1e-6)
        steps = x.astype(BFLOAT16).astype(np.float32) / scales
        least = abs(steps.clip(-448, 448).astype(E4M3).astype(np.float32) - steps)
        found = np.asarray(values).astype(np.float32).reshape(x.shape)
        assert (abs(found - steps) <= least + 1e-6 * abs(steps)).all()


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("dtype", "columns"), [("bfloat16", 264), ("float16", 131), ("float32", 132), ("bfloat16", 6)]
)
def test_every_way_at_any_alignment(dtype, columns):
    generator = np.random.default_rng(0)
    x = generator.normal(size=(2, 3, 50, columns)) * 10 ** generator.uniform(-3, 3, (50, 1))
    x[:, 1, 7] = 0
    x = x.astype(BFLOAT16).astype(jnp.dtype(dtype))
    copies = tuple(Copy(0, *way) for way in EVERY_WAY)
    check(Quantizer(AXES, as_it_is(x.dtype), (AXES.space,), copies), [x], [x])


@pytest.mark.usefixtures("kernels")
def test_a_prologue_with_every_kind_of_operand():
    shape, labels = (2, 3, 50, 136), ((0, 1, 2, 3), (1, 2, 3), (2,), (0, 3), ())
    dtypes = ["bfloat16", "int8", "float32", "float16", "float32"]
    operands = [
        integers([shape[x] for x in own], dtype, seed)
        for seed, (own, dtype) in enumerate(zip(labels, dtypes, strict=True))
    ]
    builder = Builder()
    x, matrix, row, column, number = (
        builder.convert(builder.add("operand", (), own.dtype, i), FLOAT32)
        for i, own in enumerate(operands)
    )
    # Beyond the edges these are not zero, and the padding must be.
    first = builder.apply("add", builder.apply("mul", x, row), builder.constant(9, FLOAT32))
    second = builder.apply("sub", builder.apply("add", matrix, column), number)
    program = builder.finish([builder.convert(own, BFLOAT16) for own in (first, second)])

    x, matrix, row, column, number = (np.asarray(own).astype(np.float32) for own in operands)
    outputs = [x * row[:, None] + 9, matrix + column[:, None, None] - number]
    copies = tuple(Copy(i % 2 ^ i // 2, *way) for i, way in enumerate(EVERY_WAY))
    check(Quantizer(AXES, program, labels, copies), operands, outputs)
