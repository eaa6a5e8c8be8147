"""Whole sharded steps need no more memory and no more communication under `fuse`."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from benchmarks.meshes import steps
from benchmarks.meshes.comparison import cases, compare
from jax_cutlass import fuse
from tests.compiled import needs_xla_for_gpus
from tests.fusion.checks import error


def name_of(case):
    return f"{case[0].name}, {case[1].name}"


CASES = pytest.mark.parametrize("case", list(cases()), ids=name_of)
TENSOR_CASES = pytest.mark.parametrize("case", [x for x in cases() if x[0].tensor], ids=name_of)
# Large enough that the cost model takes the gate and the loss.
SMALL = steps.Sizes(
    width=1024,
    hidden=4096,
    heads=8,
    vocabulary=32768,
    layers=4,
    experts=8,
    sequences=512,
    length=128,
)
# Wide enough that it chooses float8 for some of a layer's products, and not for others.
WIDE = replace(SMALL, width=2048, hidden=8192, heads=16, vocabulary=65536)
TINY = steps.Sizes(
    width=32, hidden=64, heads=4, vocabulary=96, layers=2, experts=8, sequences=8, length=16
)


@CASES
@needs_xla_for_gpus
@pytest.mark.slow
def test_no_more_memory_and_no_more_communication(case):
    found = compare(SMALL, *case)
    assert found.taken >= 4
    assert found.fused.temporaries <= found.xla.temporaries
    assert found.fused.collectives <= 1.02 * found.xla.collectives
    assert found.fused.passes < found.xla.passes


@TENSOR_CASES
@needs_xla_for_gpus
@pytest.mark.slow
def test_an_output_layer_scatters_its_sum_as_xla_does(case):
    """With one layer, the output layer is much of the step's communication."""
    found = compare(replace(SMALL, layers=1), *case)
    assert found.fused.collectives <= 1.005 * found.xla.collectives


def is_projection(gemm):
    """Attention's products are smaller, and the output layer's are wider."""
    least, middle, _ = sorted([gemm.m, gemm.n, gemm.k])
    return least > WIDE.length and middle <= WIDE.hidden


FLOAT8 = {"as priced": True, "every projection": is_projection}


@TENSOR_CASES
@needs_xla_for_gpus
@pytest.mark.slow
@pytest.mark.parametrize("float8", FLOAT8)
def test_float8_adds_no_communication(case, float8):
    found = compare(WIDE, *case, float8=FLOAT8[float8])
    assert found.in_float8 >= 8
    assert found.fused.temporaries <= 1.1 * found.xla.temporaries
    assert found.fused.collectives <= 1.02 * found.xla.collectives


def greatest_error(layout, kind, dtype, **options):
    """Of the loss and each gradient under `fuse`, on eight CPU devices."""
    sizes, names = tuple(layout.mesh.values()), tuple(layout.mesh)
    mesh = jax.make_mesh(sizes, names, (kind,) * len(names), devices=jax.devices("cpu"))
    (parameters, _), tokens, labels = steps.argument_types(TINY, layout, mesh)
    random = np.random.default_rng(0)

    def drawn(like):
        values = (
            random.normal(size=like.shape) / 6
            if like.dtype.kind == "f"
            else random.integers(96, size=like.shape)
        )
        return jax.device_put(values.astype(like.dtype), like.sharding)

    def gradient(*arguments):
        return jax.value_and_grad(steps.loss, 1)(layout, *arguments, dtype)

    arguments = jax.tree.map(drawn, (parameters, tokens, labels))
    with jax.set_mesh(mesh):
        expected = jax.jit(gradient)(*arguments)
        actual = jax.jit(fuse(gradient, take=lambda gemm: True, **options))(*arguments)
    return max(jax.tree.leaves(jax.tree.map(error, actual, expected)))


@CASES
def test_the_values_on_cpu_devices(case):
    """In float32, so that no rounding sends a token to another expert."""
    assert greatest_error(*case, np.float32) < 1e-4


@pytest.mark.parametrize("case", [case for case in cases() if not case[0].experts], ids=name_of)
@pytest.mark.slow
@pytest.mark.usefixtures("emulator")
def test_the_values_on_our_kernels(case):
    assert greatest_error(*case, "bfloat16") < 0.03


@TENSOR_CASES
@pytest.mark.slow
@pytest.mark.usefixtures("emulator")
def test_the_values_in_float8(case):
    """Attention stays in 16 bits."""
    found = greatest_error(*case, "bfloat16", float8=lambda gemm: gemm.batch == 1)
    assert 0.03 < found < 0.1
