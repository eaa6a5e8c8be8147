"""Which slices of stacks go around the barrier of a checkpoint in a backward scan."""

import jax
import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutlass._base.compat.equations import is_recomputation
from jax_cutlass._base.jaxprs import equations_in
from tests.compiled import compile_for_h100, needs_slice_fusion, needs_xla_for_gpus
from tests.fusion.passes.scanned_layers import LARGE, WEIGHTS, X, gated, step
from tests.fusion.pieces import fused
from tests.oracle import assert_close

pytestmark = needs_slice_fusion

MLP = gated(jax.nn.silu)
MATRICES = sorted(stack.shape[1:] for stack in WEIGHTS)


def read_directly(function, *arguments):
    """For each recomputation, the shapes of the inputs that do not go through its barrier."""
    equations = equations_in(jax.make_jaxpr(fused(function))(*arguments))
    return [
        sorted(x.aval.shape for x, flag in zip(eqn.invars, flags, strict=False) if not flag)
        for eqn in filter(is_recomputation, equations)
        for flags in [() if eqn.params["prevent_cse"] is True else eqn.params["prevent_cse"]]
    ]


def test_all_slices_go_around_a_lone_checkpoint():
    assert read_directly(step(jax.checkpoint(MLP)), WEIGHTS, X) == [[X.shape, *MATRICES]]


def test_a_checkpoint_that_waits_for_another_keeps_its_barrier():
    def layer(x, gate, up, down):
        x = jax.checkpoint(lambda x, w: jnp.tanh(x @ w) @ w.T)(x, gate)
        return jax.checkpoint(lambda x, w, v: jnp.tanh(x @ w) @ v)(x, up, down)

    assert read_directly(step(layer), WEIGHTS, X) == [[X.shape, *MATRICES[1:]], []]


@pytest.mark.parametrize(("depth", "unroll"), [(1, 1), (3, True)])
def test_a_loop_that_xla_dissolves_keeps_its_barrier(depth, unroll):
    weights = [stack[:depth] for stack in WEIGHTS]
    assert read_directly(step(jax.checkpoint(MLP), unroll=unroll), weights, X) == [[]]


def test_a_turn_with_both_passes_keeps_its_barrier():
    def function(weights, xs):
        both = jax.value_and_grad(lambda own: jnp.square(jax.checkpoint(MLP)(*own)).sum())
        return lax.map(both, (xs, *weights))

    assert read_directly(function, WEIGHTS, jnp.stack([X] * 3)) == [[]]


def test_another_custom_call_gets_a_copy_that_it_can_update():
    @jax.custom_jvp
    def in_place(x):
        call = jax.ffi.ffi_call("update", jax.typeof(x), input_output_aliases={0: 0})
        return call(x)

    in_place.defjvp(lambda primals, tangents: (in_place(*primals), *tangents))
    layer = jax.checkpoint(lambda x, *weights: MLP(in_place(1 * x.T).T, *weights))
    assert read_directly(step(layer), WEIGHTS, X) == [MATRICES]


@pytest.mark.parametrize(
    "around",
    [
        lambda f: f,
        lambda f: jax.grad(lambda w, x: jnp.square(jax.jit(f)(w, x)[1][1]).sum()),
        lambda f: lambda w, x: jax.vmap(jax.jit(f), (None, 0))(w, jnp.stack([x, -x])),
    ],
    ids=["alone", "grad", "vmap"],
)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_values(kernels, around):
    function = step(jax.checkpoint(MLP))
    with jax.default_matmul_precision("highest"):
        assert_close(*(jax.jit(around(f))(WEIGHTS, X) for f in (fused(function), function)), 2e-3)


@needs_xla_for_gpus
def test_xla_copies_no_weights_for_our_kernels():
    def slices(body):
        return [x for x in body.values() if x.opcode == "dynamic-slice" and x.elements == 4 << 20]

    compiled = compile_for_h100(fused(step(jax.checkpoint(MLP))), *LARGE)
    readers = [body for body in compiled.computations if slices(body)]
    assert readers
    assert all(any(x.is_ours for x in body.values()) for body in readers)
    # The host works each offset out from the loop's count, and need not ask the device.
    assert all('"byte_stride"' in x.attributes for body in readers for x in slices(body))
    assert not compiled.overlaps
