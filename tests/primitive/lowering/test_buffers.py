"""What XLA's GPU compiler copies and allocates around our calls."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutlass import cutlass_gemm, fuse, ragged_dot
from tests.compiled import compile_for_h100, needs_slice_fusion, needs_xla_for_gpus
from tests.fusion.checks import gelu_mlp, halves, swiglu_mlp, with_pullback

pytestmark = needs_xla_for_gpus

TOKENS, WIDTH, HIDDEN = 8192, 1024, 4096
X, UP, DOWN, BIAS = halves((TOKENS, WIDTH), (WIDTH, HIDDEN), (HIDDEN, WIDTH), (HIDDEN,))
HIDDEN_BYTES = 2 * TOKENS * HIDDEN


@pytest.mark.parametrize(
    "layer",
    [
        lambda x, w, b: cutlass_gemm(x, w, bias=b, activation="gelu"),
        lambda x, w, b: cutlass_gemm(x, (w, w), epilogue=lambda g, u: jax.nn.silu(g + b) * u),
        lambda x, w, b: jax.vmap(lambda rows: cutlass_gemm(rows, w, bias=b))(
            x.reshape(8, -1, WIDTH)
        ),
        lambda x, w, b: ragged_dot(x, w.reshape(1, *w.shape), jnp.array([TOKENS]), bias=b[None]),
        fuse(lambda x, w, b: jnp.tanh(x @ w + b)),
    ],
    ids=["gelu", "pair", "vmap", "ragged", "fuse"],
)
def test_a_layer_has_no_copy_and_no_temporary(layer):
    program = compile_for_h100(layer, X, UP, BIAS)
    assert (program.calls, program.copies(WIDTH * HIDDEN)) == (1, [])
    assert program.temporary_bytes < 1 << 16


@needs_slice_fusion
def test_weights_under_scan_are_read_in_place():
    def model(x, ups, downs):
        def layer(x, weights):
            return cutlass_gemm(cutlass_gemm(x, weights[0], activation="gelu"), weights[1], x), None

        return lax.scan(layer, x, (ups, downs))[0]

    program = compile_for_h100(model, *halves((256, WIDTH), (4, *UP.shape), (4, *DOWN.shape)))
    assert (program.calls, program.copies(WIDTH * HIDDEN)) == (2, [])
    assert program.temporary_bytes < 2 * WIDTH * HIDDEN


@needs_slice_fusion
@pytest.mark.parametrize("product", [jnp.matmul, cutlass_gemm])
def test_under_fuse_results_go_straight_into_a_stack(product):
    def model(xs, w):
        return lax.map(lambda x: jnp.tanh(product(x, w)), xs)

    program = compile_for_h100(fuse(model), *halves((4, *X.shape)), UP)
    assert (program.calls, program.copies(WIDTH * HIDDEN)) == (1, [])
    assert program.temporary_bytes < 1 << 16


@pytest.mark.parametrize("wrap", [lambda f: f, fuse], ids=["alone", "fuse"])
def test_a_result_that_is_stacked_and_carried_is_computed_once(wrap):
    def model(x, weights):
        return lax.scan(lambda x, w: (cutlass_gemm(x, w, activation="relu"),) * 2, x, weights)

    assert compile_for_h100(wrap(model), X, *halves((4, WIDTH, WIDTH))).calls == 1


@pytest.mark.parametrize(
    ("layer", "weights", "hidden_arrays"),
    [(gelu_mlp, (UP, BIAS, DOWN, *halves((WIDTH,))), 2), (swiglu_mlp, (UP, UP, DOWN), 3)],
    ids=["gelu", "swiglu"],
)
def test_a_fused_step_needs_no_more_memory_than_xlas(layer, weights, hidden_arrays):
    step = with_pullback(layer)
    plain, fused = (compile_for_h100(f, X, X, *weights) for f in (step, fuse(step)))
    assert fused.calls >= 2
    assert fused.copies(TOKENS * HIDDEN) == []
    # A call with several results also has a small table of their addresses.
    assert fused.temporary_bytes <= plain.temporary_bytes + 4096
    assert fused.temporary_bytes <= (hidden_arrays + 0.5) * HIDDEN_BYTES
