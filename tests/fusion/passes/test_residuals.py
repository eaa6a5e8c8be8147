"""What a forward scan saves for its backward one."""

import functools

import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import explain, fuse
from jax_cutlass._base.jaxprs import equations_in
from tests.compiled import compile_for_h100, needs_slice_fusion, needs_xla_for_gpus
from tests.fusion.checks import check_fused, ours
from tests.fusion.passes.scanned_layers import (
    DEPTH,
    HIDDEN,
    LARGE,
    SHAPES,
    TOKENS,
    WEIGHTS,
    WIDTH,
    X,
    gated,
    normed,
    stacked,
    step,
)
from tests.oracle import arrays, assert_close, loss
from tests.primitive.meshes import compile_on, make_mesh


def stacks(function, *arguments, shape=(DEPTH, TOKENS, HIDDEN)):
    """The dtypes of the arrays of this shape that loops make."""
    loops = (
        e for e in equations_in(jax.make_jaxpr(function)(*arguments)) if e.primitive.name == "scan"
    )
    return [var.aval.dtype.name for eqn in loops for var in eqn.outvars if var.aval.shape == shape]


def count(name, function, *arguments):
    return sum(e.primitive.name == name for e in equations_in(jax.make_jaxpr(function)(*arguments)))


def packed(x, gate, up, down):
    first, second = jnp.split(normed(x) @ jnp.concatenate([gate, up], -1), 2, -1)
    return x + (jax.nn.silu(first) * second) @ down


LAYERS = {
    "silu": (gated(jax.nn.silu), 2),
    "gelu": (gated(jax.nn.gelu), 2),
    "exact gelu": (gated(functools.partial(jax.nn.gelu, approximate=False)), 2),
    "relu": (gated(jax.nn.relu), 2),
    "packed": (packed, 2),
    "no gate": (lambda x, gate, up, down: x + jax.nn.gelu(x @ up + gate[0]) @ down, 1),
}


@pytest.mark.parametrize("name", LAYERS)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_only_the_products_are_saved(name):
    layer, saved = LAYERS[name]
    check_fused(step(layer), WEIGHTS, X, tolerance=2e-3)
    assert (
        len(stacks(fuse(step(layer)), WEIGHTS, X)) == saved < len(stacks(step(layer), WEIGHTS, X))
    )


def test_no_product_is_computed_twice():
    function = step(gated(jax.nn.silu))
    assert len(explain(fuse(function, take=lambda gemm: False), WEIGHTS, X)) == 9


@pytest.mark.parametrize("options", [{"reverse": True}, {"unroll": 2}, {"unroll": True}], ids=str)
@pytest.mark.sweep
def test_the_loops_keep_their_options(options):
    check_fused(step(gated(jax.nn.silu), **options), WEIGHTS, X, tolerance=2e-3)


def test_cast_weights_and_widened_activations_are_not_saved():
    def layer(x, *weights):
        return gated(jax.nn.silu)(x, *(w.astype(x.dtype) for w in weights))

    arguments = WEIGHTS, X.astype(jnp.bfloat16)
    check_fused(step(layer), *arguments, tolerance=2**-5)
    assert stacks(fuse(step(layer)), *arguments, shape=(DEPTH, TOKENS, WIDTH)) == ["bfloat16"]
    assert stacks(fuse(step(layer)), *arguments, shape=SHAPES[0]) == ["float32"] * 2


def test_random_bits_are_drawn_once():
    def layer(x, gate, up, down, key):
        kept = jax.random.bernoulli(key, 0.8, (TOKENS, HIDDEN))
        return x + jnp.where(kept, jax.nn.silu(x @ gate) * (x @ up), 0) @ down

    def function(weights, x):
        keys = jax.random.split(jax.random.key(1), DEPTH)
        return jax.grad(lambda weights: stacked(layer)([*weights, keys], x))(weights)

    check_fused(function, WEIGHTS, X, tolerance=2e-3)
    assert count("random_bits", fuse(function), WEIGHTS, X) == 1
    assert sorted(stacks(fuse(function), WEIGHTS, X)) == ["bool", "float32", "float32"]


POLICIES = {
    "nothing": None,
    "everything": jax.checkpoint_policies.everything_saveable,
    "dots": jax.checkpoint_policies.dots_saveable,
}


@pytest.mark.parametrize("policy", POLICIES)
@pytest.mark.parametrize("prevent_cse", [False, True])
def test_a_checkpoint_saves_what_its_policy_says(policy, prevent_cse):
    layer = jax.checkpoint(gated(jax.nn.silu), policy=POLICIES[policy], prevent_cse=prevent_cse)
    check_fused(step(layer), WEIGHTS, X, tolerance=2e-3)
    assert stacks(fuse(step(layer)), WEIGHTS, X) == stacks(step(layer), WEIGHTS, X)


def test_what_is_compared_or_has_its_maximum_taken_is_not_computed_again():
    def layer(x, gate, up, down):
        z, scores = 1.1 * (x @ gate) + 0.3, 300 * (x @ up) + 7
        is_inside = z * z <= 1
        root = jnp.where(is_inside, jnp.sqrt(jnp.where(is_inside, 1 - z * z, 1) + 0.1), 0)
        return x + (root + jnp.exp(scores - scores.max(-1, keepdims=True))) @ down

    def uses(function, constant):
        equations = equations_in(jax.make_jaxpr(function)(WEIGHTS, X))
        literals = (getattr(atom, "val", None) for eqn in equations for atom in eqn.invars)
        return sum(value is not None and bool(np.isclose(value, constant)) for value in literals)

    fused = fuse(step(layer), take=lambda gemm: False)
    assert len(stacks(fused, WEIGHTS, X)) < len(stacks(step(layer), WEIGHTS, X))
    assert uses(fused, 0.3) == uses(fused, 7) == 1
    assert_close(jax.jit(fused)(WEIGHTS, X), jax.jit(step(layer))(WEIGHTS, X), 2e-3)


def test_stacks_that_others_read_stay():
    def model(weights, x):
        def turn(x, own):
            h = jnp.tanh(x @ own[0])
            return x + jnp.sin(h) @ own[2], h

        x, hidden = lax.scan(turn, x, weights)
        return loss(x), hidden

    def twice(weights, x):
        _, pull_back = jax.vjp(stacked(gated(jax.nn.silu)), weights, x)
        return pull_back(1.0), pull_back(-2.0)

    function = jax.grad(model, has_aux=True)
    check_fused(function, WEIGHTS, X, tolerance=2e-3)
    assert len(stacks(fuse(function), WEIGHTS, X)) == 1
    check_fused(twice, WEIGHTS, X, tolerance=2e-3)


def test_two_loops_of_one_body():
    def function(w, x):
        def turn(state, inputs):
            z = state @ w + inputs[0] * inputs[1]
            return jnp.tanh(z), (jnp.sin(z), jnp.cos(z))

        return lax.scan(turn, x[0], lax.scan(turn, x[0], (x, x))[1], reverse=True)[0]

    arguments = arrays((WIDTH, WIDTH), (DEPTH, TOKENS, WIDTH))
    check_fused(function, *arguments, tolerance=2e-3)
    assert len(stacks(fuse(function), *arguments, shape=(DEPTH, TOKENS, WIDTH))) < 4


def accumulating(function):
    def accumulated(weights, x):
        return lax.map(functools.partial(function, weights), jnp.stack([x, -x]))

    return accumulated


@pytest.mark.parametrize(
    "around",
    [
        lambda wrap, f: jax.vmap(wrap(f), (None, 2)),
        lambda wrap, f: lambda w, x: jax.grad(lambda w: loss(wrap(f)(w, x[..., 0])))(w),
        lambda wrap, f: lambda w, x: wrap(accumulating(f))(w, x[..., 0]),
        lambda wrap, f: lambda w, x: wrap(jax.grad(lambda w: loss(f(w, x[..., 0]))))(w),
    ],
    ids=["vmap", "grad outside", "in a loop", "grad of grad"],
)
@pytest.mark.sweep
def test_other_transformations(around):
    function, x = step(gated(jax.nn.silu)), np.stack([X, X[::-1]], -1)
    actual, expected = (jax.jit(around(wrap, function))(WEIGHTS, x) for wrap in (fuse, lambda f: f))
    assert_close(actual, expected, 4e-3)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_sharded_tokens(kind):
    function, mesh = step(gated(jax.nn.silu)), make_mesh(kind)

    def fused(x, *weights):
        return fuse(function)(list(weights), x)

    _, results = compile_on(mesh, fused, [X, *WEIGHTS], [P("data"), P(), P(), P()])
    assert_close(results, jax.jit(function)(WEIGHTS, X), 2e-3)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, _):
        h = nn.RMSNorm()(x)
        return x + nn.Dense(WIDTH)(nn.silu(nn.Dense(HIDDEN)(h)) * nn.Dense(HIDDEN)(h)), None


def linen_model():
    model = nn.scan(Block, variable_axes={"params": 0}, split_rngs={"params": True}, length=DEPTH)()
    return lambda own, x: model.apply(own, x, None)[0], model.init(jax.random.key(0), X, None)


def equinox_model():
    def draw(key):
        return eqx.nn.MLP(WIDTH, WIDTH, HIDDEN, 2, jax.nn.gelu, key=key)

    layers = eqx.filter_vmap(draw)(jax.random.split(jax.random.key(0), DEPTH))
    weights, rest = eqx.partition(layers, eqx.is_array)

    def apply(weights, x):
        return lax.scan(lambda x, own: (jax.vmap(eqx.combine(own, rest))(x), None), x, weights)[0]

    return apply, weights


def nnx_model():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    def draw(key):
        sizes = [(WIDTH, HIDDEN), (WIDTH, HIDDEN), (HIDDEN, WIDTH)]
        return nnx.List([nnx.Linear(*own, rngs=nnx.Rngs(key)) for own in sizes])

    graph, state = nnx.split(nnx.vmap(draw)(jax.random.split(jax.random.key(0), DEPTH)))

    @nnx.scan(in_axes=(nnx.Carry, 0), out_axes=nnx.Carry)
    def layers(x, own):
        return x + own[2](nnx.silu(own[0](x)) * own[1](x))

    return lambda state, x: layers(x, nnx.merge(graph, state)), state


@pytest.mark.parametrize("model", [linen_model, equinox_model, nnx_model])
@pytest.mark.sweep
def test_libraries(model):
    apply, parameters = model()
    function = jax.grad(lambda parameters, x: loss(apply(parameters, x)))
    check_fused(function, parameters, X, tolerance=2e-3)
    assert len(stacks(fuse(function), parameters, X)) == 2


def test_a_backward_kernel_also_writes_the_hidden_values_again():
    gemms = ours(fuse(step(gated(jax.nn.silu))), *LARGE)
    forward, backward = (gemm for gemm in gemms if "logistic" in gemm.operations)
    assert (len(forward.operand_dtypes), len(forward.result_dtypes)) == (3, 3)
    assert (len(backward.operand_dtypes), len(backward.result_dtypes)) == (2, 3)


@needs_xla_for_gpus
@needs_slice_fusion
def test_hidden_arrays_go_in_and_out_of_unfilled_stacks_in_place():
    def fills(compiled):
        instructions = (x for body in compiled.computations for x in body.values())
        return sum(x.opcode == "broadcast" and x.elements == 8 * 8192 * 4096 for x in instructions)

    function = step(gated(jax.nn.silu))
    plain, fused = (compile_for_h100(f, *LARGE) for f in (function, fuse(function)))
    assert not fused.copies(8 * 8192 * 4096)
    assert not fused.overlaps
    assert fills(fused) == 0 < fills(plain)
    assert fused.temporary_bytes < 0.45 * plain.temporary_bytes


@pytest.mark.sweep
@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        lambda f: lambda w, x: jax.jit(f)(w, x)[1][1],
        lambda f: lambda w, x: jax.jvp(jax.jit(f), (w, x), (w, x)),
        lambda f: lambda w, x: jax.vmap(jax.jit(f), (None, 0))(w, jnp.stack([x, -x])),
    ],
    ids=["alone", "one result", "jvp", "vmap"],
)
@pytest.mark.every_jax
def test_loops_whose_stacks_start_unfilled(kernels, cost_model, around):
    cost_model.assume("xla", least_filled_bytes=0)
    function = step(gated(jax.nn.silu))
    fused = fuse(function, take=lambda gemm: True)
    assert count("cutlass_unfilled_scan", fused, WEIGHTS, X) == 2
    with jax.default_matmul_precision("highest"):
        assert_close(*(jax.jit(around(f))(WEIGHTS, X) for f in (fused, function)), 2e-3)


def test_a_loop_that_becomes_dead():
    def function(stack, x):
        return lax.map(jnp.sin, lax.map(lambda w: x @ w, lax.map(jnp.tanh, stack)))

    check_fused(function, WEIGHTS[0], X, tolerance=2e-3)


@pytest.mark.parametrize(("depth", "tokens"), [("d", TOKENS), (DEPTH, "t"), (0, TOKENS)])
def test_loops_of_symbolic_or_no_size(depth, tokens):
    scope = jax.export.SymbolicScope()
    shapes = [f"{tokens}, {WIDTH}", *(f"{depth}, {rows}, {columns}" for _, rows, columns in SHAPES)]
    x, *weights = (
        jax.ShapeDtypeStruct(jax.export.symbolic_shape(shape, scope=scope), np.float32)
        for shape in shapes
    )

    @jax.grad
    def function(weights, x):
        return lax.scan(lambda x, own: (gated(jax.nn.silu)(x, *own), None), x, weights)[0].sum()

    exported = jax.export.export(jax.jit(fuse(function)), platforms=["cpu"])(weights, x)
    given = [w[:0] for w in WEIGHTS] if depth == 0 else WEIGHTS
    assert_close(exported.call(given, X), jax.jit(function)(given, X), 2e-3)
