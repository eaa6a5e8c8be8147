"""GPUs whose tensor cores our kernels cannot fill leave large products to XLA."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from jax_cutlass import GemmConfig, cutlass_gemm, explain, fuse, quantize, ragged_dot
from jax_cutlass._kernels.outpaced import OUTPACED
from jax_cutlass._runtime import target
from tests import emulator
from tests.fusion.checks import halves
from tests.kernels.harness import assert_matches, integers
from tests.primitive.meshes import EVERY, make_mesh

X, ROWS, SMALL = halves((4096, 4096), (8, 4096), (128, 128))


def layer(x, w, **options):
    return cutlass_gemm(x, w, activation="gelu", **options)


def gradient(x, w, **options):
    return jax.grad(lambda *own: layer(*own, **options).sum(), (0, 1))(x, w)


def experts(x, w):
    return ragged_dot(x, w.reshape(4, -1, 1024), jnp.full(4, 1024))


# Each has a function, its arguments, and how many of its products XLA and we run.
CASES = {
    "large": (layer, (X, X), 1, 0),
    "gradient": (gradient, (X, X), 3, 0),
    "int8": (cutlass_gemm, (X.update(dtype=jnp.int8),) * 2, 1, 0),
    "float32": (lambda *x: layer(*x, precision="highest"), (X.update(dtype="float32"),) * 2, 1, 0),
    "config": (lambda *x: gradient(*x, config=GemmConfig(kernel="warp")), (X, X), 0, 3),
    "few rows": (layer, (ROWS, X), 0, 1),
    "decoding": (lambda x, w: layer(x, quantize(w, "int4", (128, 1))), (ROWS, X), 0, 1),
    "small": (layer, (SMALL, SMALL), 0, 1),
    "groups": (experts, (X, X), 0, 1),
}


@pytest.fixture
def lower_for(monkeypatch):
    monkeypatch.setattr(target, "cubin_for", lambda source, _: source.kernel_name.encode())
    monkeypatch.setattr(target, "check_extension", lambda: None)

    def lower(architecture, function, *arguments):
        monkeypatch.setenv("JAX_CUTLASS_ARCH", architecture)
        traced = jax.jit(lambda *values: function(*values)).trace(*arguments)
        text = traced.lower(lowering_platforms=("cuda",)).as_text()
        return text.count("stablehlo.dot_general"), text.count(f"@{target.CUDA_CALL_NAME}")

    return lower


@pytest.mark.parametrize("architecture", ["sm_100", "sm_103", "sm_110"])
@pytest.mark.parametrize("name", CASES)
def test_the_lowering_and_explain_agree_on_who_runs_a_product(name, architecture, lower_for):
    function, arguments, xlas, ours = CASES[name]
    assert lower_for(architecture, function, *arguments) == (xlas, ours)
    assert [gemm.reason for gemm in explain(function, *arguments)] == [OUTPACED] * xlas + [
        None
    ] * ours


@pytest.mark.parametrize("architecture", ["sm_80", "sm_89", "sm_90", "sm_120"])
def test_other_gpus_keep_our_kernel(architecture, lower_for):
    assert lower_for(architecture, layer, X, X) == (0, 1)


def test_take_does_not_bring_the_kernel_back(lower_for):
    function = fuse(lambda x, w: jnp.tanh(x @ w), take=lambda _: True)
    assert lower_for("sm_100", function, X, X) == (1, 0)
    assert lower_for("sm_100", function, ROWS, X) == (0, 1)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_each_device_decides_by_its_own_share(kind):
    rows, w = NamedSharding(make_mesh(kind), jax.P(EVERY)), integers((512, 512), "float32")
    function = jax.jit(lambda x, w: cutlass_gemm(x, w, activation="relu"))
    with emulator.emulating("sm_100"):
        small = function.lower(jax.ShapeDtypeStruct((256, 512), w.dtype, sharding=rows), w)
        assert emulator.CALL_NAME in small.compile().as_text()
        x = jax.device_put(integers((4096, 512), "float32"), rows)
        assert emulator.CALL_NAME not in function.lower(x, w).compile().as_text()
        assert_matches(np.asarray(function(x, w)), np.maximum(np.asarray(x) @ w, 0))
