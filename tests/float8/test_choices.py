"""Which products `fuse` puts in float8, at real sizes, and what it says of the others."""

import functools

import jax
import jax.numpy as jnp
import pytest

from jax_cutlass import cutlass_gemm, explain, fuse, linear_cross_entropy
from jax_cutlass._base.jaxprs import equations_in
from jax_cutlass._primitive.float8.quantizer import quantize_p
from tests.fusion.checks import halves, swiglu_mlp, with_pullback

LARGE = halves((8192, 4096), (4096, 4096))
LABELS = jnp.zeros(8192, jnp.int32)


def is_float8(gemm):
    return set(gemm.operand_dtypes) == {"float8_e4m3fn"}


def test_only_the_keyword_does_it_and_only_where_it_pays():
    (plain,) = explain(fuse(jnp.matmul), *LARGE)
    assert (is_float8(plain), plain.float8_reason) == (False, None)
    (large,) = explain(fuse(jnp.matmul, float8=True), *LARGE)
    assert (is_float8(large), large.float8_reason, large.kernel) == (True, None, "hopper")
    assert large.gain > 0
    report = explain(fuse(jnp.matmul, float8=True), *halves((8, 4096), (4096, 4096)))
    assert not is_float8(report[0])
    assert "not in float8: quantising is expected to cost" in repr(report)


def test_a_residual_is_not_taken_for_an_optimizers_state():
    (gemm,) = explain(fuse(lambda x, w: x + x @ w, float8=True), *LARGE)
    assert is_float8(gemm)
    assert gemm.operations[-1] == "add"


def picked(logits):
    return jnp.take_along_axis(logits, LABELS[:, None], 1)[:, 0]


def by_hand(z):
    exponentials = jnp.exp(z - z.max(-1, keepdims=True))
    return -jnp.log(picked(exponentials / exponentials.sum(-1, keepdims=True)))


@jax.custom_vjp
def recomputing(x, w):
    return jax.nn.logsumexp(x @ w, -1)


def recomputing_backward(saved, cotangent):
    x, w, total = saved
    gradient = jnp.exp(x @ w - total[:, None]) * cotangent[:, None]
    return gradient @ w.T, x.T @ gradient


recomputing.defvjp(lambda x, w: (y := recomputing(x, w), (x, w, y)), recomputing_backward)

HEADS = {
    "some rows": lambda x, w: jax.nn.logsumexp((x @ w)[LABELS[::2]], -1),
    "recomputed": recomputing,
    "log_softmax": lambda x, w: -picked(jax.nn.log_softmax((x @ w).astype("float32"))),
    "soft cap": lambda x, w: jax.nn.logsumexp(30 * jnp.tanh(x @ w / 30), -1),
    "by hand": lambda x, w: by_hand(x @ w),
    "ours": lambda x, w: linear_cross_entropy(x, w, LABELS),
    "epilogue": lambda x, w: cutlass_gemm(x, w, epilogue=lambda z: jax.nn.logsumexp(z, -1)),
    "checkpoint": jax.checkpoint(lambda x, w: jax.nn.logsumexp(x @ w, -1)),
}


@pytest.mark.parametrize("head", HEADS)
def test_an_output_layer_and_its_gradients_stay(head):
    def loss(x, w, v):
        return HEADS[head](jax.nn.softplus(x @ w), v).sum()

    gemms = explain(fuse(jax.grad(loss, (0, 1, 2)), float8=True), *LARGE, *halves((4096, 12288)))
    layer = [gemm for gemm in gemms if {gemm.m, gemm.n, gemm.k} == {8192, 4096}]
    assert list(map(is_float8, layer)) == [True] * 3
    assert sum(map(is_float8, gemms)) == 3
    assert all(is_float8(gemm) or "softmax" in gemm.float8_reason for gemm in gemms)


@pytest.mark.every_jax
def test_attention_stays_in_both_loops_of_a_scan():
    def layer(x, w):
        return jax.nn.softmax((x @ w) @ x.T) @ x, None

    step = jax.grad(lambda x, stack: jax.lax.scan(layer, x, stack)[0].sum(), (0, 1))
    gemms = explain(fuse(step, float8=True), LARGE[0], *halves((2, 4096, 4096)))
    assert sum(map(is_float8, gemms)) == 3
    assert {gemm.float8_reason for gemm in gemms} == {
        None,
        "it leads to a softmax or comes from one",
    }
    assert all(is_float8(gemm) for gemm in gemms if [gemm.m, gemm.n, gemm.k].count(4096) == 2)


@pytest.mark.parametrize("dot", [jnp.matmul, cutlass_gemm], ids=["lax", "ours"])
def test_the_highest_precision_stays_unless_a_function_overrides_it(dot):
    precise = functools.partial(dot, precision="highest")
    (gemm,) = explain(fuse(precise, float8=True), *LARGE)
    assert gemm.float8_reason == "it asks for a precision"
    assert is_float8(explain(fuse(precise, float8=lambda _: True), *LARGE)[0])


@pytest.mark.parametrize(
    ("take", "answer", "reason"),
    [
        (None, None, None),
        (True, False, "float8 returned False"),
        (False, True, "take returned False"),
    ],
)
def test_functions_decide(take, answer, reason):
    asked = []

    def float8(gemm):
        asked.append(gemm)
        return answer

    layer = jax.named_scope("mlp")(lambda x, w: x @ w)
    (gemm,) = explain(fuse(layer, take=lambda _: take, float8=float8), *LARGE)
    assert (gemm.float8_reason, is_float8(gemm), gemm.scope) == (reason, reason is None, "mlp")
    assert [(own.scope, own.k, is_float8(own)) for own in asked] == [("mlp", 4096, True)]


def test_bad_arguments():
    with pytest.raises(TypeError, match="float8 is 'e4m3', but must be True, False or a function"):
        fuse(jnp.matmul, float8="e4m3")
    with pytest.raises(TypeError, match="float8 returned 1, but must return True"):
        explain(fuse(jnp.matmul, float8=lambda _: 1), *LARGE)


def test_the_gate_runs_in_the_quantisers_unless_that_moves_more():
    def hidden_inputs(function, *arguments):
        jaxpr = jax.make_jaxpr(fuse(function, float8=True))(*arguments)
        calls = (eqn for eqn in equations_in(jaxpr) if eqn.primitive is quantize_p)
        counts = (sum(x.aval.shape == (8192, 14336) for x in eqn.invars) for eqn in calls)
        return [count for count in counts if count]

    x, up, down = halves((8192, 4096), (4096, 14336), (14336, 4096))
    assert hidden_inputs(with_pullback(swiglu_mlp), x, x, up, up, down) == [2, 3]
    assert hidden_inputs(swiglu_mlp, x, up, up, down) == []


def test_the_scales_of_blocks_go_along_a_tiles_rows():
    """Along its columns, the main loop would read one for every sum."""
    (gemm,) = explain(fuse(jnp.matmul, float8=True), *halves((8192, 8192), (8192, 28672)))
    assert (is_float8(gemm), gemm.config.swap_operands) == (True, True)


def test_a_scan_saves_in_float8_what_only_a_product_reads():
    def loss(x, *stacks):
        return jax.lax.scan(lambda x, w: (swiglu_mlp(x, *w), None), x, stacks)[0].sum()

    x, up, down = halves((8192, 2048), (3, 2048, 8192), (3, 8192, 2048))
    jaxpr = jax.make_jaxpr(fuse(jax.grad(loss, (1, 2, 3)), float8=True))(x, up, up, down)
    forward = next(eqn for eqn in equations_in(jaxpr) if "scan" in eqn.primitive.name)
    stacks = [var.aval for var in forward.outvars if var.aval.ndim == 3]
    assert sorted((own.dtype.name, own.shape[1:]) for own in stacks) == [
        *[("bfloat16", (8192, 8192))] * 2,
        ("float8_e4m3fn", (2048, 8192)),
    ]
