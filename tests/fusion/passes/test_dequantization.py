"""Dequantisation in plain JAX becomes a kernel that reads the small arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import QuantizedArray, dequantize, explain, fuse
from jax_cutlass._base.jaxprs import equations_in
from tests.fusion.checks import check_fused, error
from tests.fusion.pieces import fused
from tests.kernels.compilation import published
from tests.kernels.harness import E4M3, assert_matches, integers
from tests.primitive.meshes import make_mesh
from tests.quantized.formats import E2M1, E8M0, MXFP4, NF4, NVFP4, Format, exact

M, K, N, G = 8, 128, 64, 32
BF16, F32 = jnp.bfloat16, jnp.float32


def grouped(q, s, z):
    return ((q.astype(BF16).reshape(-1, G, q.shape[-1]) - z[:, None]) * s[:, None]).reshape(q.shape)


def as_qwix(q, s, z):
    centred = (q.astype(BF16).reshape(-1, G, N) - z.astype(BF16).reshape(-1, 1, N)).reshape(K, N)
    return (centred.reshape(-1, G, N) * s.reshape(-1, 1, N)).reshape(K, N)


def repeated(scale, *block):
    return jnp.repeat(jnp.repeat(scale, block[0], 0), block[1], 1)


def scales(*shape, dtype=BF16):
    return (2.0 ** integers(shape, "int8", 1, 1)).astype(dtype)


Q, S, Z = integers((K, N), "uint4"), scales(K // G, N), integers((K // G, N), "bfloat16", 2)
CODES = np.random.default_rng(0).integers(0, 16, (K, N), np.uint8)
FLOAT4, NIBBLES, TABLE = CODES.view(jnp.dtype(E2M1)), CODES.astype(jnp.uint4), integers((16,), F32)
SMALL = scales(K // 16, N, dtype=jnp.dtype(E4M3))
# Each makes weights of K x N from its arrays.
SPELLINGS = {
    "reshaped": (grouped, Q, S, Z),
    # Older ml_dtypes cannot cast between the two kinds of 4 bits.
    "as qwix does": (as_qwix, Q.astype("int8").astype("int4"), S, Z.astype("int8").astype("int4")),
    "repeated": (
        lambda q, s, z: jnp.repeat(s, G, 0) * (q.astype(BF16) - jnp.repeat(z, G, 0)),
        *(Q, S, Z),
    ),
    "in integers": (
        lambda q, s, z: (q.astype(int) - jnp.repeat(z, G, 0)).astype(F32) * jnp.repeat(s, G, 0),
        *(Q, S.astype(F32), Z.astype(np.int8)),
    ),
    "transposed": (
        lambda q, s: (q.astype(F32).reshape(N, -1, G) * s[..., None]).reshape(N, K).T,
        *(Q.T.copy(), S.T.copy()),
    ),
    "transposed first": (lambda q, s, z: grouped(q.T, s, z), Q.T.copy(), S, Z),
    "stored in groups": (
        lambda q, s: (q.astype(BF16) * s).reshape(K, N),
        *(Q.reshape(-1, G, N), S[:, None]),
    ),
    "a constant zero point": (lambda q, s: (q.astype(BF16) - 8) * repeated(s, G, 1), Q, S),
    "divided": (lambda q, s: q.astype(F32) / repeated(s, G, 1).astype(F32), Q, S),
    "zero points for columns": (lambda q, s, z: (q.astype(BF16) - z) * s, Q, S[0], Z[0]),
    "partial blocks": (
        lambda q, s: (q.astype(F32) * repeated(s, 48, 96)[:N, :K]).T,
        *(integers((N, K), E4M3), scales(2, 2, dtype=F32)),
    ),
    "uint8": (grouped, CODES * 16, S, Z),
    "MXFP4": (
        lambda q, s: q.astype(BF16) * repeated(s.astype(BF16), G, 1),
        *(FLOAT4, scales(K // G, N, dtype=jnp.dtype(E8M0))),
    ),
    "NVFP4": (
        lambda q, s, t: q.astype(F32) * repeated(s.astype(F32), 16, 1) * t,
        *(FLOAT4, SMALL, np.float32(4)),
    ),
    "NVFP4, scales first": (
        lambda q, s, t: q.astype(F32) * repeated(s.astype(F32) / t, 16, 1),
        *(FLOAT4, SMALL, np.float32(4)),
    ),
    "indexing a codebook": (
        lambda q, s, c: c[q.astype(int)] * repeated(s, G, 1),
        NIBBLES,
        S,
        TABLE,
    ),
    "taking from a constant": (
        lambda q, s: (
            jnp.take(TABLE, q.reshape(-1, G, N).astype(int)).reshape(K, N) * repeated(s, G, 1)
        ),
        *(NIBBLES, S),
    ),
    **{f"dequantize of {own}": (dequantize, own.draw((K, N))) for own in (MXFP4, NVFP4, NF4)},
    "a QuantizedArray": (
        lambda *own: QuantizedArray(*own[:2], (G, 1), own[2]).dequantize(),
        Q,
        S,
        Z,
    ),
}


def check(function, *arguments, around=lambda f: f):
    found = jax.device_get(jax.jit(around(fused(function)))(*arguments))
    with jax.default_device(jax.devices("cpu")[0]):
        expected = jax.device_get(jax.jit(around(function))(*arguments))
    assert any(np.any(leaf) for leaf in jax.tree.leaves(expected))
    assert_matches(found, expected)


def largest_float(function, *arguments):
    equations = equations_in(jax.make_jaxpr(function)(*arguments))
    avals = [var.aval for eqn in equations for var in eqn.outvars]
    return max(aval.size for aval in avals if aval.dtype in (BF16, F32))


def product(x, w):
    return jnp.matmul(x, w.astype(BF16), preferred_element_type=F32)


X = integers((M, K), "bfloat16", 5, 1)


@pytest.mark.parametrize("name", SPELLINGS)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_spellings(name):
    weights, *arrays = SPELLINGS[name]

    def layer(x, *arrays):
        return jax.nn.relu(product(x, weights(*arrays)))

    check(layer, X, *arrays)
    assert largest_float(fused(layer), X, *arrays) < K * N
    assert explain(fused(layer), X, *arrays)[0].operations == ("max",)


@pytest.mark.parametrize(
    "weights",
    [
        lambda q, s: q.astype(BF16) * jnp.tile(s, (G, 1)),
        lambda q, s: q.astype(BF16) * jnp.repeat(s, G, 0)[::-1],
        lambda q, s: jnp.tanh(q.astype(BF16)) * jnp.repeat(s, G, 0),
        lambda q, s: q.astype(BF16) * jnp.repeat(s, G, 0) - 1,
        lambda q, s: (1 - q.astype(BF16)) * jnp.repeat(s, G, 0),
        lambda q, s: (q.astype(BF16) * jnp.repeat(s, G, 0)).astype(int),
        lambda q, s: (q.astype(BF16) * jnp.repeat(s, G, 0)).astype(E4M3),
        lambda q, s: jnp.repeat(s, G, 0) / (q.astype(BF16) + 1) // 1,
        lambda q, s: (q.astype(BF16) * jnp.repeat(s, G, 0)).reshape(N, K).T,
        lambda q, s: q.astype(BF16) * jnp.repeat(s, 2 * G, 0)[G : G + K],
        lambda q, s: q.astype(BF16) * jnp.repeat(s, 2 * G, 0)[:K],
        lambda q, s: jnp.repeat(q[:G].astype(BF16), 4, 0) * jnp.repeat(s, G, 0),
        lambda q, s: q.astype(BF16) * jnp.repeat(s, G, 0).astype(int).astype(BF16),
        lambda q, s: (q.astype(np.int8) * 50 - np.int8(100)).astype(BF16) * jnp.repeat(s, G, 0),
    ],
)
def test_what_only_looks_alike_keeps_its_value(weights):
    check(lambda x, q, s: product(x, weights(q, s)), X, Q.astype(np.int8), S)


@pytest.mark.parametrize(
    "weights",
    [
        lambda q, s, c: c[q.astype(int) - 3] * repeated(s, G, 1),
        lambda q, s, c: c[q.astype(jnp.int4).astype(int)] * repeated(s, G, 1),
        lambda q, s, c: c[(q.astype(int) * 2).astype(np.uint8)] * repeated(s, G, 1),
        lambda q, s, c: c[:8][q.astype(int)] * repeated(s, G, 1),
        lambda q, s, c: (c[q.astype(int)] - 1) * repeated(s, G, 1),
        lambda q, s, c: jnp.take_along_axis(c[:, None] * s[0], q.astype(int), 0) * s[1],
        lambda q, s, c: q.astype(F32) * repeated(SMALL.astype(F32), 16, 1) * s[0],
        lambda q, s, c: q.astype(F32) * repeated(jnp.asarray(SMALL).astype(F32) * s[0], 16, 1),
        lambda q, s, c: q.astype(F32) * repeated(jnp.asarray(SMALL).astype(F32), 16, 1) * s[0],
        lambda q, s, c: q.astype(F32) * repeated(2 / jnp.asarray(SMALL).astype(F32), 16, 1),
        lambda q, s, c: q.astype(F32) / repeated(jnp.asarray(SMALL).astype(F32), 16, 1) * 2,
        # This rounds to float8, which is too coarse to skip.
        lambda q, s, c: q.astype(F32) * repeated((jnp.asarray(SMALL) / 3).astype(F32), 16, 1),
    ],
)
def test_what_only_looks_like_a_codebook_or_a_tensor_scale_keeps_its_value(weights):
    check(lambda x, *own: product(x, weights(*own)), X, NIBBLES, S.astype(F32), TABLE)


@pytest.mark.parametrize(
    "name", ["MXFP4", "NVFP4", "NVFP4, scales first", f"dequantize of {MXFP4}"]
)
def test_scales_of_one_byte_are_read_as_stored_too(name):
    weights, *arrays = SPELLINGS[name]
    traced = jax.make_jaxpr(fused(lambda x, *own: product(x, weights(*own))))(X, *arrays)
    (call,) = (eqn for eqn in equations_in(traced) if eqn.primitive.name == "cutlass_gemm")
    assert call.invars[2].aval.dtype.itemsize == 1


@pytest.mark.parametrize("b", [MXFP4, NVFP4, NF4], ids=str)
def test_experts_from_dequantize(kernels, b):
    def layer(x, w, sizes):
        return lax.ragged_dot(x, dequantize(w), sizes, preferred_element_type=F32)

    arguments = X, b.draw((2, K, N)), np.array([3, 5], np.int32)
    w, found = exact(arguments[1]), jax.device_get(jax.jit(fused(layer))(*arguments))
    assert_matches(found, np.concatenate([exact(X[:3]) @ w[0], exact(X[3:]) @ w[1]]))
    assert largest_float(fused(layer), *arguments) < K * N


def scanned(x, layers):
    def layer(x, own):
        z = product(x, own["weights"].T)
        return jnp.sign(z + own["bias"]).astype(BF16), z

    return lax.scan(layer, x, dequantize(layers), reverse=True)


@pytest.mark.parametrize("b", [MXFP4, NVFP4, NF4, Format(zero_point="uint4")], ids=str)
@pytest.mark.every_jax
def test_a_stack_that_is_dequantised_before_its_scan(kernels, b):
    layers = {"weights": b.draw((3, K, K)).mT, "bias": integers((3, K), F32)}
    check(scanned, X, layers)
    assert largest_float(fused(scanned), X, layers) < K * K


@pytest.mark.parametrize("around", [lambda f: fused(jax.grad(f)), lambda f: jax.grad(fused(f))])
def test_the_gradient_through_such_a_stack(around):
    def loss(x, stack):
        def layer(total, w):
            return total + product(x, w)[:, ::2].sum(), None

        return lax.scan(layer, F32(0), dequantize(stack))[0]

    stack = NF4.draw((2, K, N))
    found = jax.device_get(jax.jit(around(loss))(X, stack))
    assert_matches(found, np.broadcast_to(exact(stack)[..., ::2].sum((0, 2)), X.shape))
    assert largest_float(around(loss), X, stack) < K * N


@pytest.mark.parametrize("b", [MXFP4, NVFP4, NF4], ids=str)
@pytest.mark.parametrize("is_mapped", [False, True], ids=["explicit", "shard_map"])
@pytest.mark.sweep
def test_such_a_stack_on_a_mesh(emulator, b, is_mapped):
    def layers(x, stack):
        return lax.map(lambda w: product(x, w), dequantize(stack))

    stack = b.draw((2, K, N))
    expected = exact(X) @ exact(stack)
    specs = jax.tree.map(lambda leaf: jax.P(None, "model") if leaf.ndim == 3 else jax.P(), stack)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit)):
        columns = jax.P(None, None, "model")
        mapped = jax.shard_map(layers, in_specs=(jax.P(), specs), out_specs=columns)
        function, stack = fused(mapped if is_mapped else layers), jax.device_put(stack, specs)
        assert explain(function, X, stack)[0].operand_dtypes[1] == b.values
        assert_matches(jax.device_get(jax.jit(function)(X, stack)), expected)


@pytest.mark.parametrize("b", [NVFP4, NF4], ids=str)
@pytest.mark.parametrize("how", ["unplaced", "auto_axes"])
def test_weights_that_are_not_on_the_products_mesh(emulator, b, how):
    def layer(x, w):
        return product(x, dequantize(w))

    w = b.draw((K, N))
    expected = exact(X) @ exact(w)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, shape=(2, 1))):
        if how == "auto_axes":
            layer = jax.sharding.auto_axes(layer, out_sharding=jax.P())
            w = jax.device_put(w, jax.P())
        assert explain(fused(layer), X, w)[0].operand_dtypes[1] == b.values
        assert_matches(jax.device_get(jax.jit(fused(layer))(X, w)), expected)


@pytest.mark.parametrize("b", [MXFP4, NF4], ids=str)
def test_weights_that_no_explicit_axis_divides(emulator, b):
    def layers(x, stack):
        return lax.map(lambda w: product(x, w), dequantize(stack))

    stack = b.draw((2, K, N))
    expected = exact(X) @ exact(stack)
    with jax.set_mesh(make_mesh(jax.sharding.AxisType.Explicit, shape=(2, 1))):
        stack = jax.device_put(stack, jax.P())
        assert explain(fused(layers), X, stack)[0].operand_dtypes[1] == b.values
        assert_matches(jax.device_get(jax.jit(fused(layers))(X, stack)), expected)


@pytest.mark.parametrize("b", [MXFP4, NVFP4, NF4], ids=str)
def test_published_formats_are_taken_when_decoding(b):
    function, *arguments = published(lambda x, w: x @ dequantize(w), b, 8, 14336, 4096)
    (gemm,) = explain(fuse(function), *arguments)
    assert (gemm.kernel, gemm.operand_dtypes[1]) == ("mixed", b.values)


def test_a_gate_with_heads_on_kernels(kernels):
    def layer(x, first, second):
        gate, up = (
            jnp.einsum(
                "td,dhk->thk", x, grouped(*own).reshape(K, 2, -1), preferred_element_type=F32
            )
            for own in (first, second)
        )
        return jax.nn.relu(gate) * up

    arguments = X, (Q, S, Z), (Q[::-1].copy(), S, Z)
    check(layer, *arguments)
    (gemm,) = explain(fused(layer), *arguments)
    assert gemm.operand_dtypes == ("bfloat16", "uint4", "uint4")


def test_two_float8_factors_are_multiplied_as_stored(kernels):
    def layer(a, of_a, b, of_b):
        x = (a.astype(F32) * repeated(of_a, 1, G)).astype(BF16)
        return product(x, (b.astype(F32) * repeated(of_b, G, G)).T)

    arguments = X.astype(E4M3), scales(M, 4), integers((N, K), E4M3), scales(2, 4)
    check(layer, *arguments)
    assert explain(fused(layer), *arguments)[0].operand_dtypes == (E4M3, E4M3)


def test_experts(kernels):
    def layer(x, q, s, sizes):
        w = q.astype(BF16) * jnp.repeat(s, G, 1)
        return lax.ragged_dot(x, w, sizes, preferred_element_type=F32)

    arguments = X, integers((2, K, N), "int4"), scales(2, K // G, N), np.array([3, 5], np.int32)
    found = jax.jit(fused(layer))(*arguments)
    w = arguments[1].astype(np.float64) * np.repeat(arguments[2], G, 1).astype(np.float64)
    assert_matches(jax.device_get(found), np.concatenate([X[:3] @ w[0], X[3:] @ w[1]]))
    assert largest_float(fused(layer), *arguments) < K * N


def test_grad_of_the_fused_function_reaches_float8_values_too():
    def loss(x, q, s):
        return product(x, q.astype(BF16) * jnp.repeat(s, G, 0))[:, ::2].sum()

    check(loss, X, integers((K, N), E4M3), S, around=lambda f: jax.grad(f, (0, 1, 2)))


def test_a_scan_saves_no_dequantised_weights():
    def loss(x, layers):
        def layer(x, own):
            return jnp.tanh(x @ grouped(*own) / 16), None

        return lax.scan(layer, x, layers)[0].astype(F32).sum()

    layers = [np.stack([np.tile(own, 2)] * 3) for own in (Q, S, Z)]
    assert largest_float(fused(jax.grad(loss)), X, layers) < K * K
    found, expected = (jax.jit(f)(X, layers) for f in (fused(jax.grad(loss)), jax.grad(loss)))
    np.testing.assert_allclose(
        found.astype(F32), expected.astype(F32), atol=0.05 * float(expected.max())
    )


@pytest.mark.parametrize(("rows", "is_taken"), [(1, True), (64, True), (8192, False)])
def test_it_is_taken_where_it_pays(rows, is_taken):
    shapes = [((rows, 4096), BF16), ((4096, 14336), jnp.uint4), *[((128, 14336), BF16)] * 2]
    arguments = [jax.ShapeDtypeStruct(*own) for own in shapes]
    (gemm,) = explain(fuse(lambda x, *own: x @ grouped(*own)), *arguments)
    assert (gemm.operand_dtypes[1] == "uint4") == is_taken
    assert not is_taken or gemm.gain > 50e-6


def test_a_cast_of_a_zero_point_still_saturates():
    def layer(x, codes, zeros):
        zeros = zeros.astype("float32").astype("int8").astype(x.dtype)
        return x @ ((codes.astype(x.dtype) - zeros) * 0.5)

    arrays = (
        jnp.ones((8, 128), "bfloat16"),
        jnp.zeros((128, 32), "int8"),
        jnp.full(32, 200, "uint8"),
    )
    assert (jax.jit(fuse(layer, take=lambda _: True))(*arrays) == -8128).all()


@pytest.mark.parametrize(("precision", "dtype"), [(None, "float8_e4m3fn"), ("highest", "float32")])
def test_the_highest_precision_is_not_multiplied_in_float8(precision, dtype):
    def product(a, b, scales):
        a, b = (own.astype("float32") * jnp.repeat(scales, 128, 1) for own in (a, b))
        return jnp.matmul(a, b.T, precision=precision)

    values, scales = jnp.ones((64, 256), "float8_e4m3fn"), jnp.ones((64, 2))
    (gemm,) = explain(fuse(product, take=lambda _: True), values, values, scales)
    assert gemm.operand_dtypes == (dtype, dtype)


def cross_entropy(z):
    logs = jax.nn.log_softmax(z.astype(F32) / 64)
    return -jnp.take_along_axis(logs, jnp.arange(M)[:, None], -1).sum()


@pytest.mark.parametrize("block", [(G, 1), (K, 1), (G, 16)])
@pytest.mark.parametrize("head", [lambda z: z.argmax(-1), cross_entropy], ids=["argmax", "loss"])
@pytest.mark.usefixtures("kernels", "always")
def test_statistics_of_the_product(head, block):
    def function(x, q, s):
        return head(jnp.dot(x, q.astype(BF16) * repeated(s, *block), preferred_element_type=F32))

    arguments = integers((M, K), "bfloat16", 2), Q, scales(K // block[0], N // block[1])
    (gemm,) = explain(fuse(function), *arguments)
    assert gemm.operand_dtypes[1] == "uint4"
    assert {"reduce_argmax", "reduce_sum_exp"} & set(gemm.operations)
    check_fused(function, *arguments, tolerance=1e-5)
    if head is cross_entropy:
        x, q, s = arguments
        expected = jax.grad(function, (0, 2))(x.astype(F32), q, s.astype(F32))
        assert error(jax.grad(fuse(function), (0, 2))(x, q, s), expected) < 1e-2
