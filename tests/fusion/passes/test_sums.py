"""Sums of products that share one accumulator."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import GemmConfig, cutlass_gemm, explain, fuse
from jax_cutlass._primitive.lowering import custom_call
from jax_cutlass._runtime.tuning import select
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.fusion.checks import check_fused, error, halves, ours, with_pullback
from tests.fusion.pieces import check_exactly, copied, data, fused, sizes
from tests.kernels.harness import recording
from tests.oracle import arrays, assert_close
from tests.primitive.meshes import compile_on, make_mesh

M, N, K = 72, 88, 128


def lora_shapes(rank, m=M, n=N, k=K):
    return (m, k), (k, n), (k, rank), (rank, n)


def lora(x, w, a, b):
    return x @ w + 2 * (x @ a) @ b


def uses_terms(launches):
    return any("WithFurtherTerms" in launch.source.text for launch in launches)


SPELLINGS = {
    "scale before": lora,
    "scale after": lambda x, w, a, b: x @ w + (x @ a @ b) * 2,
    "first, and divided": lambda x, w, a, b: (x @ a @ b) / 0.5 + x @ w,
    "subtracted": lambda x, w, a, b: x @ w - (x @ a) @ b,
    "from the negative": lambda x, w, a, b: -(x @ w) + (x @ a) @ b,
    "a traced scale": lambda x, w, a, b: x @ w + abs(b).max() * (x @ a @ b),
    "among a bias and a residual": lambda x, w, a, b: x[:, :N] + (x @ w + b[0]) + x @ a @ b,
    "transposed": lambda x, w, a, b: x @ w + (b.T @ (x @ a).T).T,
    "with an activation": lambda x, w, a, b: jax.nn.relu(lora(x, w, a, b)) * 3,
    "widened": lambda x, w, a, b: (x @ w).astype("float32") + 2 * (x @ a @ b).astype("float32"),
    "heads": lambda x, w, a, b: (
        jnp.einsum("btd,dhk->bthk", x.reshape(2, -1, K), w.reshape(K, -1, 8))
        + jnp.einsum("btr,rhk->bthk", (x @ a).reshape(2, -1, 16), b.reshape(16, -1, 8))
    ),
}


@pytest.mark.parametrize("spelling", SPELLINGS)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_lora_is_one_product(kernels, spelling):
    function, arguments = SPELLINGS[spelling], data(*lora_shapes(16))
    assert uses_terms(check_exactly(function, *arguments))
    # A scale on the term takes a second block of K.
    is_scaled = spelling in ("scale after", "first, and divided", "a traced scale", "widened")
    lengths = sorted(gemm.k for gemm in explain(fused(function), *arguments))
    assert lengths == [K, K + 16 * (1 + is_scaled)]


@pytest.mark.parametrize("rank", [2, 4, 20, 64, 72, 200])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
def test_any_rank(kernels, rank, dtype):
    k = 256 if rank == 200 else K
    assert uses_terms(check_exactly(lora, *data(*lora_shapes(rank, k=k), dtype=dtype)))


CONFIGS = [
    GemmConfig(tile_m=128, tile_n=64, schedule="cooperative", cluster=(2, 1)),
    GemmConfig(tile_m=64, tile_n=64, schedule="pingpong", cluster=(1, 2)),
    GemmConfig(swap_operands=True),
    GemmConfig(split_k=2),
    GemmConfig(split_k=5),
    GemmConfig(split_k=3, split_in_cluster=True),
    GemmConfig(tile_m=64, tile_n=32, cluster=(1, 1), split_last_wave=True, split_k=3),
]


@pytest.mark.parametrize("config", CONFIGS, ids=range(len(CONFIGS)))
@pytest.mark.parametrize("transposes", ["nn", "nt", "tn", "tt"])
def test_every_schedule_runs_through_the_terms(kernels, monkeypatch, config, transposes):
    monkeypatch.setattr(custom_call, "select", lambda own, _, *rest: select(own, config, *rest))
    a, b = (
        own[::-1] if flag == "t" else own
        for own, flag in zip(["mk", "kn"], transposes, strict=True)
    )
    equation = f"{a},{b}->mn"

    def total(*factors):
        a, b, c, d = (jnp.einsum(equation, *factors[i : i + 2]) for i in range(0, 8, 2))
        return a + b + c + d

    shapes = [
        [{"m": 136, "n": 88, "k": k}[letter] for letter in letters]
        for k in (376, 256, 128, 24)
        for letters in equation[:5].split(",")
    ]
    arguments = data(*shapes)
    assert uses_terms(check_exactly(total, *arguments))
    assert sizes(fused(total), *arguments) == [(136, 88, 784)]
    assert not copied(fused(total), *arguments)


def test_an_infinity_stays_in_its_row(kernels):
    x, w, thin, b = data((M, 120 + K), (120 + K, N), (M, 16), (16, N))
    thin[3, 5], b[5] = np.inf, 1
    result = jax.jit(fused(lambda x, w, thin, b: x @ w + thin @ b))(x, w, thin, b)
    assert np.isposinf(result[3]).all()
    assert np.isfinite(np.delete(np.asarray(result, np.float32), 3, 0)).all()


def projections(x, *weights):
    return [x @ w for w in weights]


def test_the_gradient_of_an_input_that_several_layers_read(kernels):
    def function(x, *rest):
        return jax.vjp(lambda x: projections(x, *rest[:3]), x)[1](list(rest[3:]))

    widths = 128, 64, 192
    arguments = data((M, N), *((N, n) for n in widths), *((M, n) for n in widths))
    assert uses_terms(check_exactly(function, *arguments))
    assert sizes(fused(function), *arguments) == [(M, N, sum(widths))]


def adapted_gate(x, gate, up, a, b, other_a, other_b):
    return jax.nn.relu(lora(x, gate, a, b)) * lora(x, up, other_a, other_b)


def gate_shapes(*sizes):
    x, w, a, b = lora_shapes(*sizes)
    return x, w, w, a, b, a, b


def test_a_gate_with_adapters_stays_one_kernel(kernels):
    arguments = data(*gate_shapes(8))
    assert uses_terms(check_exactly(adapted_gate, *arguments))
    *_, gate = explain(fused(adapted_gate), *arguments)
    assert (gate.k, len(gate.operand_dtypes), len(gate.result_dtypes)) == (K + 32, 3, 1)


AROUND = {
    "grad": lambda f: jax.grad(lambda *x: jax.jit(f)(*x).astype("float32").sum(), (0, 2, 3)),
    "jvp": lambda f: lambda *x: jax.jvp(jax.jit(f), x, x),
    "vmap": lambda f: (
        lambda x, w, a, b: jax.vmap(jax.jit(f), (None, None, None, 0))(x, w, a, jnp.stack([b, -b]))
    ),
    "transposed": lambda f: (
        lambda x, *rest: jax.linear_transpose(jax.jit(lambda x: f(x, *rest)), x)(x[:, :N])
    ),
    "checkpoint": lambda f: jax.grad(
        lambda *x: jax.checkpoint(jax.jit(f))(*x).astype("float32").max(), 2
    ),
    "scan": lambda f: lambda x, w, a, b: lax.map(lambda w: f(x, w, a, b), jnp.stack([w, -w])),
    "fuse": lambda f: fuse(lambda *x: jax.nn.relu(f(*x))),
}


@pytest.mark.parametrize("name", AROUND)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_transformations(kernels, name):
    check_exactly(lora, *data(*lora_shapes(16), dtype="float32"), around=AROUND[name])


def test_without_jit():
    arguments = data(*lora_shapes(16))
    np.testing.assert_array_equal(fused(lora)(*arguments), lora(*map(jnp.asarray, arguments)))


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda kind: kind.name)
def test_sharded_tokens(emulator, kind):
    arguments = data(*lora_shapes(16))
    _, result = compile_on(make_mesh(kind), fused(lora), arguments, [P("data"), P(), P(), P()])
    np.testing.assert_array_equal(result, jax.jit(lora)(*arguments))


def with_indices_and_reductions(x, w, a, b):
    weights = jnp.arange(w.shape[1]) % 3 + jnp.arange(M)[:, None] % 5
    z = (x @ w + x @ a @ b).astype(np.float32) * weights
    return z.sum(0), z.max(-1)


def with_positions(x, w, a, b):
    """Devices merge positions by their maxima, which are further results of each kernel."""
    b = jax.sharding.reshard(b, jax.typeof(w).sharding) if jax.typeof(w).sharding.mesh.size else b
    factors = jnp.concatenate([x, x @ a], 1), jnp.concatenate([w, b])
    return cutlass_gemm(*factors, epilogue=lambda z: z.argmax(-1))


ON_EXPLICIT_AXES = {
    "rows": [P("data"), P(), P(), P()],
    "columns": [P(), P(None, "model"), P(), P(None, "model")],
    "both, with a whole adapter": [P("data"), P(None, "model"), P(), P()],
    "fully sharded weights": [P("data"), P("data"), P(), P()],
}


@pytest.mark.parametrize("layout", ON_EXPLICIT_AXES)
@pytest.mark.parametrize("function", [lora, with_indices_and_reductions, with_positions])
@pytest.mark.every_jax
def test_each_device_joins_its_terms(emulator, function, layout):
    arguments, mesh = data(*lora_shapes(16, n=96)), make_mesh(AxisType.Explicit, shape=(2, 2))
    with recording() as launches:
        _, result = compile_on(mesh, fused(function), arguments, ON_EXPLICIT_AXES[layout])
    assert uses_terms(launches)
    jax.tree.map(np.testing.assert_array_equal, result, jax.jit(function)(*arguments))


def test_gradients_with_rows_over_an_explicit_axis(emulator):
    def gradient(x, w, a, b):
        return jax.grad(lambda x: (jax.nn.relu(x @ w) * (x @ -w) + x @ a @ b).sum())(x)

    arguments, mesh = data(*lora_shapes(16, n=K)), make_mesh(AxisType.Explicit, shape=(2, 1))
    with recording() as launches:
        _, result = compile_on(mesh, fused(gradient), arguments, ON_EXPLICIT_AXES["rows"])
    assert uses_terms(launches)
    assert_close(result, jax.jit(gradient)(*arguments))


def test_inside_shard_map(emulator):
    mesh = make_mesh(AxisType.Auto)

    def around(f):
        return jax.shard_map(f, mesh=mesh, in_specs=(P("data"), P(), P(), P()), out_specs=P("data"))

    assert uses_terms(check_exactly(lora, *data(*lora_shapes(16)), around=around))


LEFT = {
    "read again": lambda x, w, a, b: ((y := x @ w) + x @ a @ b, y),
    "a scale for each column": lambda x, w, a, b: x @ w + (x @ a @ b) * b[0],
    "a scalar between": lambda x, w, a, b: (x @ w + 256 - 256) + x @ a @ b,
    "a cast that rounds": lambda x, w, a, b: (
        x @ w + jnp.dot(x @ a, b, preferred_element_type="float32").astype(x.dtype)
    ),
    "a scale that would round": lambda x, w, a, b: (
        jnp.dot(x, w, preferred_element_type="float32")
        + 0.3 * jnp.dot(x @ a, b, preferred_element_type="float32")
    ),
    "a scale in float16": lambda x, w, a, b: (
        x.astype("float16") @ w.astype("float16")
        + 4 * ((x @ a).astype("float16") @ b.astype("float16"))
    ),
    "true float32": lambda x, w, a, b: (
        x.astype("float32") @ w.astype("float32")
        + jnp.dot((x @ a).astype("float32"), b.astype("float32"), precision="highest")
    ),
}


@pytest.mark.parametrize("name", LEFT)
def test_what_is_not_joined(name):
    arguments = data(*lora_shapes(16))
    assert sizes(fused(LEFT[name]), *arguments) == sizes(LEFT[name], *arguments)


def test_take_can_refuse():
    arguments = halves(*lora_shapes(16, 8192, 8192, 1024))
    assert [gemm.k for gemm in ours(fuse(lora), *arguments)] == [1024 + 16]
    assert sizes(fuse(lora, take=lambda gemm: False), *arguments) == sizes(lora, *arguments)


def test_factors_do_not_wait_for_distant_layers():
    def function(x, w):
        total = x @ w
        for _ in range(4):
            x = jnp.tanh(x @ w.T)
        return total + x @ w

    assert {gemm.k for gemm in explain(fused(function), *data((M, K), (K, K)))} == {K}


def test_training_errs_no_more_than_xla():
    def layer(x, gate, up, a, b, other_a, other_b):
        return jax.nn.silu(lora(x, gate, a, b)) * (x @ up + 0.7 * (x @ other_a @ other_b))

    exact = arrays((M, N), *gate_shapes(16))
    narrow = [x.astype(jnp.bfloat16) for x in exact]
    step = with_pullback(layer)
    right = step(*(x.astype(np.float32) for x in narrow))
    check_fused(step, *narrow, tolerance=2**-5)
    assert error(jax.jit(fused(step))(*narrow), right) < 1.2 * error(jax.jit(step)(*narrow), right)


@needs_xla_for_gpus
def test_xla_copies_no_factor():
    compiled = compile_for_h100(fuse(lora), *halves(*lora_shapes(16, 8192, 8192, 1024)))
    assert compiled.kernels(8192 * 1024) == 1
    assert compiled.temporary_bytes < 8192 * 1024


def test_an_adapters_gradient_makes_no_scaled_copy_of_the_cotangent():
    def layer(x, w, a, b):
        return x @ w + 1.7 * (x @ a @ b)

    def scaled(function):
        equations = jax.make_jaxpr(function)(*arguments).eqns
        return [e.outvars[0].aval.shape for e in equations if e.primitive.name == "mul"]

    def backward(*arguments):
        return with_pullback(layer)(*arguments)[1]

    arguments = arrays((M, N), *lora_shapes(8))
    check_fused(backward, *arguments, tolerance=2e-3)
    assert (M, N) in scaled(backward)
    assert (M, N) not in scaled(fuse(backward))


def test_a_scale_that_keeps_a_product_finite_stays():
    def function(y, v):
        return (1e-30 * y) @ v, y @ (v * 1e-30)

    results = jax.jit(fuse(function))(
        np.full((M, K), 1e37, np.float32), np.ones((K, 8), np.float32)
    )
    np.testing.assert_allclose(results, np.full((2, M, 8), K * 1e7), 1e-3)


def test_a_weak_product_stays_weak():
    def function(scalar):
        w, v = (lax.broadcast(scalar, shape) for shape in [(M, K), (K, 8)])
        return lax.dot(2.0 * w, v), lax.dot(w, w.T)

    check_fused(function, jnp.asarray(1.0))


def test_an_explicit_mesh_of_one_device():
    mesh = jax.make_mesh((1,), ("data",), (AxisType.Explicit,), devices=jax.devices("cpu")[:1])
    arguments = data(*lora_shapes(16))
    _, result = compile_on(mesh, fused(lora), arguments, [P(), P(None, "data"), P(), P()])
    np.testing.assert_array_equal(result, jax.jit(lora)(*arguments))
