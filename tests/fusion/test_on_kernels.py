"""The kernels that fuse and dot_general ask for, run on the GPU or in the emulator."""

from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

from jax_cutlass import dot_general, fuse
from jax_cutlass._fusion.pipeline import policy_for
from jax_cutlass._runtime import target
from jax_cutlass._runtime.devices import attached_device
from tests.emulator import MULTIPROCESSORS
from tests.fusion.checks import gelu_mlp, ours, swiglu_mlp, with_pullback
from tests.oracle import arrays, assert_close, in_float64

pytestmark = pytest.mark.usefixtures("kernels")


def normalized_mlp(x, up, down):
    hidden = jax.nn.gelu(jax.nn.standardize(x.astype(jnp.float32)).astype(x.dtype) @ up)
    return optax.softmax_cross_entropy_with_integer_labels(hidden @ down, np.arange(len(x)) % 8)


@pytest.mark.parametrize(
    ("function", "shapes"),
    [
        (gelu_mlp, [(72, 40), (72, 40), (40, 88), (88,), (88, 40), (40,)]),
        (swiglu_mlp, [(72, 40), (72, 40), (40, 88), (40, 88), (88, 40)]),
        (normalized_mlp, [(72,), (72, 40), (40, 88), (88, 51)]),
    ],
    ids=["gelu", "swiglu", "classifier"],
)
def test_a_training_step(function, shapes):
    if not policy_for(None).is_tuned:
        pytest.skip("fuse is not tuned for this GPU")
    cotangent, x, *weights = arrays(*shapes, dtype=jnp.bfloat16)
    step, arguments = with_pullback(function), (cotangent, x, *(w / 4 for w in weights))
    assert len(ours(fuse(step), *arguments)) >= 2
    assert_close(jax.jit(fuse(step))(*arguments), in_float64(step, *arguments))


def test_dot_general_with_scattered_axes():
    generator = np.random.default_rng(0)
    a, b = (generator.integers(-2, 3, shape) for shape in [(4, 9, 3, 8), (3, 8, 17, 4)])
    halves = (jnp.asarray(x, jnp.bfloat16) for x in (a, b))
    actual = dot_general(*halves, (((0, 3), (3, 1)), ((2,), (0,))), None, jnp.float32)
    np.testing.assert_array_equal(actual, np.einsum("imbj,bjni->bmn", a, b))


def test_gradients_take_the_place_of_the_saved_products(always, monkeypatch):
    if device := attached_device():
        # The emulator's kernels, which at this size are those that can.
        small = replace(device, multiprocessors=MULTIPROCESSORS)
        monkeypatch.setattr(target, "target_device", lambda: small)
    shapes = [(256, 64), (256, 64), (64, 512), (64, 512), (512, 64)]
    cotangent, x, *weights = arrays(*shapes, dtype=jnp.bfloat16)
    step, arguments = with_pullback(swiglu_mlp), (cotangent, x, *(w / 4 for w in weights))
    if not policy_for(None).is_tuned:
        pytest.skip("fuse is not tuned for this GPU")
    lowered = jax.jit(fuse(step)).lower(*arguments)
    assert lowered.as_text().count("#stablehlo.output_operand_alias") >= 2
    assert_close(lowered.compile()(*arguments), in_float64(step, *arguments))
