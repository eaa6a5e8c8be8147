"""Products that are split afterwards, and their gradients, without copies."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import GemmConfig, cutlass_gemm, explain, fuse
from jax_cutlass._base.jaxprs import equations_in
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.fusion.checks import halves, with_pullback
from tests.fusion.pieces import check_exactly, copied, data, fused, sizes

T, D, F = 72, 48, 64


def gate(g, u):
    return jax.nn.relu(g) * u


def packed_gates(d, f):
    """Each with the shape of its weights."""
    return {
        "split": (lambda x, w: gate(*jnp.split(x @ w, 2, -1)), (d, 2 * f)),
        "slices": (lambda x, w: gate((z := x @ w)[:, f:], z[:, :f]), (d, 2 * f)),
        "an axis": (
            lambda x, w: gate((z := jnp.einsum("td,dcf->tcf", x, w))[:, 0], z[:, 1]),
            (d, 2, f),
        ),
        "a first axis": (
            lambda x, w: gate((z := jnp.einsum("td,cdf->tcf", x, w))[:, 0], z[:, 1]),
            (2, d, f),
        ),
        "reshaped": (
            lambda x, w: gate(*jnp.unstack((x @ w).reshape(-1, 2, f), axis=1)),
            (d, 2 * f),
        ),
        "transposed weights": (lambda x, w: gate(*jnp.split(x @ w.T, 2, -1)), (2 * f, d)),
    }


GATES = packed_gates(D, F)


def mlp_step(layer):
    return with_pullback(lambda x, w, down: layer(x, w) @ down)


@pytest.mark.parametrize("name", GATES)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_a_packed_gate(kernels, name):
    layer, shape = GATES[name]
    arguments = data((T, D), (T, D), shape, (F, D))
    check_exactly(mlp_step(layer), *arguments)
    assert not copied(fused(mlp_step(layer)), *arguments)


def test_a_packed_gate_of_experts(kernels):
    def step(cotangent, x, w, down, groups):
        def layer(x, w, down):
            hidden = gate(*jnp.split(lax.ragged_dot(x, w, groups), 2, -1))
            return lax.ragged_dot(hidden, down, groups)

        return with_pullback(layer)(cotangent, x, w, down)

    arguments = *data((T, D), (T, D), (3, D, 2 * F), (3, F, D)), np.int32([27, 0, 41])
    check_exactly(step, *arguments)
    assert not copied(fused(step), *arguments)
    assert len(explain(fused(step), *arguments)[0].operand_dtypes) == 3


@jax.custom_vjp
def attention(q, k, v):
    """XLA sees into this no more than into cuDNN's."""
    return lax.optimization_barrier((q, k, v))


attention.defvjp(lambda *qkv: (attention(*qkv), None), lambda _, dots: attention(*dots))


def packed_projections(d, f):
    def heads(*parts):
        return attention(*(part.reshape(len(part), -1, 16) for part in parts))

    def indexed(z):
        return attention(z[:, 0], z[:, 1], z[:, 2])

    return {
        "split": (lambda x, w: heads(*jnp.split(x @ w, 3, -1)), (d, 3 * f)),
        "unequal": (lambda x, w: heads(*jnp.split(x @ w, [2 * f, 3 * f], -1)), (d, 4 * f)),
        "reshaped": (lambda x, w: indexed((x @ w).reshape(len(x), 3, -1, 16)), (d, 3 * f)),
        "an axis": (lambda x, w: indexed(jnp.einsum("td,dchk->tchk", x, w)), (d, 3, f // 16, 16)),
        "transposed weights": (lambda x, w: heads(*jnp.split(x @ w.T, 3, -1)), (3 * f, d)),
    }


PROJECTIONS = packed_projections(D, F)


def projection_step(layer):
    def step(x, w):
        results, pull_back = jax.vjp(layer, x, w)
        return results, pull_back(lax.optimization_barrier(tuple(map(jnp.sign, results))))

    return step


@pytest.mark.parametrize("name", PROJECTIONS)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_packed_projections(kernels, name):
    layer, shape = PROJECTIONS[name]
    arguments = data((T, D), shape)
    check_exactly(projection_step(layer), *arguments)
    assert not copied(fused(projection_step(layer)), *arguments)


def test_only_a_bias_is_cut_up(kernels):
    def step(x, w, bias):
        results, pull_back = jax.vjp(lambda w, b: attention(*jnp.split(x @ w + b, 3, -1)), w, bias)
        return results, pull_back(lax.optimization_barrier(tuple(map(jnp.sign, results))))

    arguments = data((T, D), (D, 3 * F), (3 * F,))
    check_exactly(step, *arguments)
    assert max(copied(fused(step), *arguments)) == 3 * F


def test_the_parts_of_a_bias_gradient_are_summed_in_float32():
    def step(x, w, bias, *cotangents):
        return jax.vjp(lambda w, b: attention(*jnp.split(x @ w + b, 3, -1)), w, bias)[1](cotangents)

    arguments = data((T, D), (D, 3 * F), (3 * F,))
    cotangents = attention(*data(*[(T, F)] * 3))
    equations = equations_in(jax.make_jaxpr(fused(step))(*arguments, *cotangents))
    summed = [eqn.invars[0].aval for eqn in equations if eqn.primitive is lax.reduce_sum_p]
    assert [aval.dtype for aval in summed if aval.size == T * F] == [jnp.float32] * 3


@pytest.mark.parametrize("f", [20, 27])
@pytest.mark.sweep
def test_parts_that_are_not_aligned_are_copied(kernels, f):
    layer, shape = packed_gates(D, f)["split"]
    check_exactly(mlp_step(layer), *data((T, D), (T, D), shape, (f, D)))


def projections_by_head(d, heads, k):
    """Each has q, k and v side by side within a head."""

    def split(z, places=3):
        return attention(*jnp.split(z.reshape(len(z), heads, -1), places, -1))

    def indexed(z):
        return attention(z[:, :, 0], z[:, :, 1], z[:, :, 2])

    return {
        "split": (lambda x, w: split(jnp.einsum("td,dhk->thk", x, w)), (d, heads, 3 * k)),
        "an axis": (lambda x, w: indexed(jnp.einsum("td,dhck->thck", x, w)), (d, heads, 3, k)),
        "heads first": (lambda x, w: split(jnp.einsum("td,hdk->thk", x, w)), (heads, d, 3 * k)),
        "reshaped": (lambda x, w: split(x @ w), (d, heads * 3 * k)),
        "unequal": (lambda x, w: split(x @ w, [2 * k, 3 * k]), (d, heads * 4 * k)),
        "transposed weights": (lambda x, w: split(x @ w.T), (heads * 3 * k, d)),
    }


BY_HEAD = projections_by_head(D, 4, 16)


@pytest.mark.parametrize("name", BY_HEAD)
@pytest.mark.sweep
def test_parts_within_each_head_copy_only_weights(kernels, name):
    layer, shape = BY_HEAD[name]
    arguments = data((4 * T, D), shape)
    check_exactly(projection_step(layer), *arguments)
    assert max(copied(fused(projection_step(layer)), *arguments)) <= arguments[1].size


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_bias_within_each_head(is_sharded):
    def step(x, w, bias):
        def layer(x, w, bias):
            return attention(*jnp.split((x @ w + bias).reshape(len(x), 4, -1), 3, -1))

        results, pull_back = jax.vjp(layer, x, w, bias)
        return results, pull_back(lax.optimization_barrier(tuple(map(jnp.sign, results))))

    if is_sharded:
        mesh = jax.make_mesh((2,), "rows", (AxisType.Auto,), devices=jax.devices("cpu")[:2])
        specs = P("rows"), P(), P()
        step = jax.shard_map(step, mesh=mesh, in_specs=specs, out_specs=(P("rows"), specs))
    arguments = data((2 * T, D), (D, 3 * F), (3 * F,), dtype="float32")
    with jax.default_device(jax.devices("cpu")[0]):
        check_exactly(step, *arguments)
    assert max(copied(fused(step), *arguments)) == D * 3 * F


@pytest.mark.parametrize("name", BY_HEAD)
@pytest.mark.sweep
def test_weights_are_copied_only_for_many_rows(name):
    layer, shape = projections_by_head(2048, 16, 128)[name]
    step = fuse(projection_step(layer))
    assert max(copied(step, *halves((16384, 2048), shape))) == math.prod(shape)
    assert len(sizes(step, *halves((1024, 2048), shape))) == 3


def test_layers_under_scan(kernels):
    def step(x, weights, downs):
        def model(weights, downs):
            def turn(x, own):
                return jnp.sign(x) + GATES["split"][0](jnp.sign(x), own[0]) @ own[1], None

            return lax.scan(turn, x, (weights, downs))[0]

        return with_pullback(model)(x, weights, downs)

    arguments = data((T, D), (2, D, 2 * F), (2, F, D), dtype="float32")
    check_exactly(step, *arguments)
    assert not copied(fused(step), *arguments)


@pytest.mark.parametrize("kernel", ["hopper", "warp", "simt"])
@pytest.mark.parametrize("dtype", ["bfloat16", "float32", "int8"])
def test_every_main_loop_reads_and_writes_pieces(kernels, kernel, dtype):
    def function(x, w, c):
        gemm = functools.partial(cutlass_gemm, config=GemmConfig(kernel=kernel))
        halves = [
            gemm(x[:, 16:64], own, epilogue=functools.partial(jnp.add, other))
            for own, other in zip(jnp.split(w, 2, 1), jnp.split(c, 2, 1)[::-1], strict=True)
        ]
        return jnp.concatenate(halves[::-1], 1)

    arguments = data((T, 80), (D, 2 * F), (T, 2 * F), dtype=dtype)
    actual, expected = (jax.jit(f)(*arguments) for f in (fuse(function), function))
    np.testing.assert_array_equal(actual, expected)
    assert np.any(expected)
    assert not copied(fuse(function), *arguments)


def test_a_part_that_is_read_again_keeps_its_own_array(kernels):
    def function(x, w):
        first, second = jnp.abs(x @ w), -(x @ w)
        return jnp.concatenate([first, second, first], 1), jnp.concatenate([second, x], 1)

    check_exactly(function, *data((T, D), (D, F)))


def test_a_result_may_be_stored_over_the_array_that_it_read(kernels):
    def function(state, w):
        return state.at[:, :F].set(gate(*jnp.split(state[:, F : F + D] @ w, 2, -1)))

    check_exactly(function, *data((T, 2 * F), (D, 2 * F)), around=lambda f: jax.jit(f))


def test_a_later_gradient_copies_but_is_right(kernels):
    layer, shape = GATES["split"]
    arguments = data((T, F), (T, D), shape)
    check_exactly(layer, *arguments[1:], around=lambda f: lambda *x: jax.jvp(jax.jit(f), x, x))


def test_few_rows_of_a_small_projection_stay_one_product():
    layer, shape = packed_projections(768, 768)["split"]
    assert sizes(fuse(layer), *halves((8, 768), shape)) == [(8, 2304, 768)]


@needs_xla_for_gpus
@pytest.mark.parametrize("name", ["split", "an axis"])
@pytest.mark.sweep
def test_xla_copies_nothing_for_a_gate(name):
    layer, shape = packed_gates(2048, 8192)[name]
    arguments = halves((8192, 2048), (8192, 2048), shape, (8192, 2048))
    step = fuse(mlp_step(layer))
    assert not copied(step, *arguments)
    assert compile_for_h100(step, *arguments).kernels(2048 * 8192) == 6


@needs_xla_for_gpus
@pytest.mark.parametrize("name", ["split", "an axis"])
@pytest.mark.sweep
def test_xla_copies_nothing_for_projections(name):
    layer, shape = packed_projections(768, 768)[name]
    arguments = halves((16384, 768), shape)
    step = fuse(projection_step(layer))
    assert not copied(step, *arguments)
    assert not compile_for_h100(step, *arguments).copies(768 * 768)


@needs_xla_for_gpus
def test_xla_copies_no_activations_for_parts_within_each_head():
    layer, shape = projections_by_head(1024, 8, 128)["reshaped"]
    compiled = compile_for_h100(fuse(projection_step(layer)), *halves((16384, 1024), shape))
    assert (compiled.calls, compiled.copies(16384 * 1024), compiled.overlaps) == (7, [], 0)


@pytest.mark.parametrize("pick", [lambda t: t[1], lambda t: t[:, 2], lambda t: t.ravel()[4:8]])
@pytest.mark.sweep
def test_group_sizes_that_are_cut_from_a_table(kernels, pick):
    table = np.int32([[9, 0, 30, 1], [20, 5, 7, 40], [1, 2, 3, 4], [8, 8, 20, 8]])
    arguments = *data((T, D), (4, D, F)), table
    check_exactly(lambda x, w, table: lax.ragged_dot(x, w, pick(table)), *arguments)


def test_a_gate_with_frozen_weights(kernels):
    def step(cotangent, x, w, down):
        return with_pullback(lambda x: GATES["split"][0](x, w) @ down)(cotangent, x)

    arguments = data((T, D), (T, D), (D, 2 * F), (F, D))
    check_exactly(step, *arguments)
    assert not copied(fused(step), *arguments)


def test_products_that_are_concatenated_for_another(kernels):
    def function(x, w, v, out):
        return jnp.concatenate([x @ w, x @ v], 1) @ out

    check_exactly(function, *data((T, D), (D, F), (D, F), (2 * F, D)))


def test_a_callback_gets_the_whole_product():
    seen = []

    def function(x, w):
        jax.debug.callback(seen.append, z := x @ w)
        return gate(*jnp.split(z, 2, -1))

    check_exactly(function, *data((T, D), (D, 2 * F)))
    jax.effects_barrier()
    assert [z.shape for z in seen] == [(T, 2 * F)] * 2


def test_concatenations_whose_readers_wait_for_each_other():
    def function(a, b, c, d, v):
        one, other = jnp.concatenate([a, b], 1), jnp.concatenate([c, d], 1)
        return one.T @ (other @ v), other.T @ (one @ v)

    check_exactly(function, *data(*[(T, F)] * 4, (2 * F, D)))


def test_a_config_for_another_main_loop_keeps_its_concatenation(kernels):
    def function(x, y, w):
        return cutlass_gemm(jnp.concatenate([x, y], 1), w, config=GemmConfig(kernel="warp"))

    check_exactly(function, *data((T, F), (T, F), (2 * F, D)))
