"""What `fuse` adds to a program must not stop a transformation that the program allowed."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify, jet, sparse

from jax_cutlass import fuse
from jax_cutlass._base.jaxprs import equations_in
from tests.oracle import arrays, assert_close

pytestmark = [pytest.mark.usefixtures("always"), pytest.mark.every_jax]

LABELS = np.arange(32)


@pytest.fixture(autouse=True)
def as_at_real_sizes(cost_model):
    cost_model.fill_the_gpu()
    cost_model.assume("xla", least_filled_bytes=0)
    cost_model.assume("softmax", least_work_to_store=0)
    cost_model.assume("softmax", storing_seconds=-1)


def with_an_epilogue(gemm):
    return bool(gemm.operations)


def shared_factor(x, w):
    return jnp.tanh(x @ w), x @ w[::-1], x @ (w + 1)


def gate(x, w):
    first, second = jnp.split(x @ w, 2, -1)
    return [jnp.tanh(first) * second]


def adapted_gate(x, w):
    first, second = (x @ v + 0.3 * (x @ v[:, :4] @ v[:4]) for v in (w, w[::-1]))
    return [jnp.tanh(first) * second]


def cross_entropy(x, w):
    z = (x.astype(jnp.bfloat16) @ w.astype(jnp.bfloat16)).astype(jnp.float32)
    # From JAX 0.12 on, neither `jet` nor `sparsify` can take JAX's own `logsumexp`.
    shift = lax.stop_gradient(z.max(-1))
    total = shift + jnp.log(jnp.exp(z - shift[:, None]).sum(-1))
    return (total - (z * jax.nn.one_hot(LABELS, 256)).sum(-1)).sum()


# Each with a primitive that it gets, and the dots that it needs taken.
PROGRAMS = {
    "shared factor": (shared_factor, "optimization_barrier", with_an_epilogue),
    "gate": (gate, "cutlass_gemm_pieces", with_an_epilogue),
    "adapted gate": (adapted_gate, "cutlass_gemm_pieces", with_an_epilogue),
    "cross-entropy": (jax.grad(cross_entropy, (0, 1)), "cutlass_shortcut", lambda _: True),
}

TRANSFORMATIONS = {
    "jet": lambda f, x, w: jet.jet(f, (x, w), ([x, -x], [w[::-1], w])),
    "linearize": lambda f, x, w: jax.linearize(f, x, w)[1](x, w[::-1]),
    "sparsify": lambda f, x, w: sparse.sparsify(f)(sparse.BCOO.fromdense(x, nse=x.size), w),
    "sparse tracers": lambda f, x, w: sparse.sparsify(f, True)(
        sparse.BCOO.fromdense(x, nse=x.size), w
    ),
    "checkify": lambda f, x, w: checkify.checkify(f, checkify.user_checks)(x, w)[1],
}


@pytest.mark.parametrize("transformation", TRANSFORMATIONS)
@pytest.mark.parametrize("name", PROGRAMS)
@pytest.mark.sweep
def test_around_a_jitted_fused_function(name, transformation):
    (function, primitive, take), around = PROGRAMS[name], TRANSFORMATIONS[transformation]
    x, w = arrays((32, 64), (64, 256))
    fused = jax.jit(fuse(function, take=take))
    assert primitive in {eqn.primitive.name for eqn in equations_in(fused.trace(x, w).jaxpr)}
    actual, expected = (jax.jit(around, static_argnums=0)(f, x, w / 8) for f in (fused, function))
    assert_close(actual, expected, 2**-5 if function is PROGRAMS["cross-entropy"][0] else 1e-4)


@pytest.mark.parametrize("transformation", ["linearize", "checkify"])
def test_a_scan_with_unfilled_stacks(transformation):
    def function(x, w):
        return lax.scan(lambda x, _: (jnp.tanh(x @ w), x), x, length=2)

    x, w = arrays((32, 64), (64, 64))
    fused = jax.jit(fuse(function, take=with_an_epilogue))
    assert "cutlass_unfilled_scan" in str(fused.trace(x, w).jaxpr)
    assert_close(*(TRANSFORMATIONS[transformation](f, x, w / 8) for f in (fused, function)), 1e-4)


@jax.custom_vjp
def custom_loss(z, onehot):
    return jax.nn.logsumexp(z, -1) - (z * onehot).sum(-1)


custom_loss.defvjp(
    lambda z, onehot: (custom_loss(z, onehot), jax.nn.softmax(z) - onehot),
    lambda slopes, cotangent: (slopes * cotangent[:, None], None),
)


@pytest.mark.parametrize(
    "logits",
    [lambda x, w: lax.stop_gradient(x @ w), lambda x, w: 2 * lax.stop_gradient(x @ w + w[0])],
    ids=["product", "bias"],
)
def test_jvp_past_a_custom_loss_behind_stop_gradient(logits):
    def function(x, w):
        return custom_loss(logits(x, w), jax.nn.one_hot(LABELS, 256)) * x[:, 0]

    arguments = tuple(arrays((32, 64), (64, 256)))
    fused = fuse(function, take=lambda _: True)
    (call,) = (
        e for e in jax.make_jaxpr(fused)(*arguments).eqns if "custom_vjp" in str(e.primitive)
    )
    assert (32, 256) not in [atom.aval.shape for atom in call.invars]
    assert_close(*(jax.jvp(f, arguments, arguments) for f in (fused, function)), 1e-4)
