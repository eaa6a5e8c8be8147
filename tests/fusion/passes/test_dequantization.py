"""Dequantisation in plain JAX becomes a kernel that reads the small arrays."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import QuantizedArray, explain, fuse
from jax_cutlass._base.jaxprs import equations_in
from tests.fusion.checks import check_fused, error
from tests.fusion.pieces import fused
from tests.kernels.harness import E4M3, assert_matches, integers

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
