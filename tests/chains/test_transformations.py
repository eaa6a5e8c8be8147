"""Chained products under JAX's transformations, on meshes, and as exports."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from benchmarks.attention import chained_attention
from jax_cutlass import cutlass_gemm, explain, fuse
from jax_cutlass._base.jaxprs import equations_in
from tests import emulator
from tests.chains.checks import (
    ROUNDING,
    assert_as_accurate,
    attention,
    check,
    masked_attention,
    normal,
    with_gradients,
    with_tangent,
)
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.exports import UNCHECKED
from tests.oracle import in_float64, plain_gemm
from tests.primitive.meshes import compile_on, make_mesh, reversed_gradient

CAUSAL = masked_attention()
QKV = normal((4, 4, 72, 8), (4, 4, 80, 8), (4, 4, 80, 16))


def with_bias(gemm, q, k, v, bias):
    return attention(lambda z: jnp.where(jnp.tri(*z.shape[-2:], dtype=bool), z + bias, -1e30))(
        gemm, q, k, v
    )


def check_values(results, function, arguments):
    plain = functools.partial(function, plain_gemm)
    expected = jax.device_get(jax.jit(plain)(*arguments)), in_float64(plain, *arguments)
    assert_as_accurate(jax.device_get(results), *expected, ROUNDING["bfloat16"])


@pytest.mark.sweep
@pytest.mark.parametrize(
    "axes",
    [
        (0, 0, 0, 0),
        (1, None, None, None),
        (None, 2, 1, None),
        (None, None, 0, None),
        (None, None, None, 1),
    ],
)
@pytest.mark.every_jax
def test_vmap(chains, axes):
    shapes = [(40, 8), (50, 8), (50, 16), (40, 50)]
    mapped = [
        own if x is None else (*own[:x], 3, *own[x:]) for own, x in zip(shapes, axes, strict=True)
    ]

    def inside(gemm, *arrays):
        return jax.vmap(functools.partial(with_bias, gemm), axes)(*arrays)

    def outside(gemm, *arrays):
        return jax.vmap(functools.partial(with_gradients(with_bias), gemm), axes)(*arrays)

    check(with_gradients(inside), *normal(*mapped))
    check(outside, *normal(*mapped))


@pytest.mark.parametrize(
    ("policy", "count"), [(None, 4), (jax.checkpoint_policies.dots_saveable, 3)]
)
@pytest.mark.every_jax
def test_checkpoint_and_scan(chains, policy, count):
    def function(gemm, x, keys, values):
        @functools.partial(jax.checkpoint, policy=policy)
        def layer(x, memory):
            return x + CAUSAL(gemm, x, *memory), None

        return jax.lax.scan(layer, x, (keys, values))[0]

    check(with_gradients(function), *normal((40, 8), (2, 50, 8), (2, 50, 8)), kernels=count)


@pytest.mark.parametrize("transform", [lambda f: f, with_gradients, with_tangent])
def test_no_array_has_the_size_of_the_scores(transform):
    shapes = [(2, 512, 16), (2, 640, 16), (2, 640, 16), (512, 640)]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16) for shape in shapes]
    jaxpr = jax.make_jaxpr(functools.partial(transform(with_bias), cutlass_gemm))(*arrays)
    assert max(x.aval.size for eqn in equations_in(jaxpr) for x in eqn.outvars) < 2 * 512 * 640


@pytest.mark.parametrize(
    ("wanted", "products"), [(0, 2 + 3), (1, 2 + 3), (2, 1 + 2), ((0, 1, 2), 2 + 7)]
)
@pytest.mark.every_jax
def test_only_the_wanted_gradients_are_computed(wanted, products):
    gradient = jax.grad(lambda *arrays: CAUSAL(cutlass_gemm, *arrays).sum(), wanted)
    assert len(explain(gradient, *QKV)) == products


def test_an_eager_call_compiles_once(chains):
    step = functools.partial(with_gradients(CAUSAL), cutlass_gemm)
    check_values(step(*QKV), with_gradients(CAUSAL), QKV)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax_cutlass._kernels.plan.encode", pytest.fail)
        step(*QKV)


def test_a_custom_vjp_is_followed():
    function = with_gradients(attention(lambda z: reversed_gradient(z, 2.0)))
    check_values(jax.jit(functools.partial(function, cutlass_gemm))(*QKV), function, QKV)


def test_linear_transpose(chains):
    def function(gemm, q, k, v):
        return jax.linear_transpose(lambda v: CAUSAL(gemm, q, k, v), v)(jnp.tile(q, 2))

    check(function, *QKV)


def test_fuse_leaves_a_chain_as_it_is(chains):
    step = functools.partial(with_gradients(CAUSAL), cutlass_gemm)
    jax.tree.map(np.testing.assert_array_equal, jax.jit(fuse(step))(*QKV), jax.jit(step)(*QKV))


@pytest.mark.every_jax
def test_export(chains):
    step = jax.jit(functools.partial(with_gradients(CAUSAL), cutlass_gemm))
    stored = jax.export.export(step, disabled_checks=UNCHECKED)(*QKV).serialize()
    jax.tree.map(
        np.testing.assert_array_equal, jax.export.deserialize(stored).call(*QKV), step(*QKV)
    )


@pytest.mark.parametrize(
    "shapes", [((0, 8), (5, 8), (5, 8)), ((5, 0), (5, 0), (5, 8)), ((5, 8), (5, 8), (5, 0))]
)
def test_empty_arrays(chains, shapes):
    def function(gemm, q, k, v):
        return gemm(q, k, transpose_b=True, epilogue=lambda z: jax.nn.softmax(z) @ v)

    arrays = normal(*shapes)
    check_values(jax.jit(functools.partial(function, cutlass_gemm))(*arrays), function, arrays)


SHARDINGS = {
    "batch and heads": [P("data", "model")] * 3 + [P("model")],
    "queries": [P("data", None, "model"), P("data"), P("data"), P(None, "model")],
    "both lengths": [P("data", None, "model")] * 3 + [P(None, "model")],
}


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
@pytest.mark.parametrize("name", SHARDINGS)
@pytest.mark.every_jax
def test_meshes(emulator, kind, name):
    def function(gemm, q, k, v, bias):
        if gemm is cutlass_gemm and kind is AxisType.Explicit:
            v = jax.sharding.reshard(v, P(*jax.typeof(v).sharding.spec[:2]))
        return with_bias(gemm, q, k, v, bias)

    def step(gemm, *arrays):
        loss = lambda *arrays: (function(gemm, *arrays).astype("float32") ** 2).sum()  # noqa: E731
        return function(gemm, *arrays), jax.grad(loss, range(4))(*arrays)

    arrays = [*QKV, *normal((4, 72, 80))]
    compiled, results = compile_on(
        make_mesh(kind), functools.partial(step, cutlass_gemm), arrays, SHARDINGS[name]
    )
    with jax.default_device(jax.devices("cpu")[0]):
        check_values(results, step, arrays)
    text = compiled.as_text()
    assert "jax_cutlass_emulate" in text and " dot(" not in text
    assert ("all-gather" in text) <= (name != "batch and heads")


@pytest.mark.every_jax
def test_shard_map(emulator):
    def function(gemm, *arrays):
        own = functools.partial(with_bias, gemm)
        if gemm is cutlass_gemm:
            specs = (P("data", "model"),) * 3 + (P("model"),)
            own = jax.shard_map(
                own, mesh=make_mesh(AxisType.Auto), in_specs=specs, out_specs=specs[0]
            )
        return own(*arrays)

    step, arrays = with_gradients(function), [*QKV, *normal((4, 72, 80))]
    check_values(jax.jit(functools.partial(step, cutlass_gemm))(*arrays), step, arrays)


def test_other_gpus_get_xlas_operations_and_explain_says_so(monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_80")
    step = functools.partial(with_gradients(CAUSAL), cutlass_gemm)
    assert {gemm.reason for gemm in explain(step, *QKV)} == {
        "the kernel for chained products needs sm_90"
    }
    with emulator.emulating("sm_80"):
        check_values(jax.jit(step)(*QKV), with_gradients(CAUSAL), QKV)


@needs_xla_for_gpus
def test_mapped_heads_are_not_copied():
    q, k = (jax.ShapeDtypeStruct((2, 1024, heads, 64), jnp.bfloat16) for heads in (8, 2))
    compiled = compile_for_h100(functools.partial(chained_attention, is_causal=True), q, k, k)
    assert compiled.calls == 1
    assert compiled.temporary_bytes < k.size * 2
