"""Random moves that change nothing leave a program's kernels and values as they are."""

import contextlib
import math
import random

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.ad_checkpoint import checkpoint_name
from jax.experimental.xla_metadata import set_xla_metadata
from jax.sharding import AxisType

from jax_cutlass import fuse
from tests.fusion.checks import check_fused, fused_work, ours
from tests.oracle import arrays
from tests.primitive.meshes import make_mesh

M, N, K = 48, 64, 32


def factors_of(size, rng):
    """Random sizes with this product."""
    sizes = []
    while size > 1 and len(sizes) < 3 and rng.random() < 0.75:
        sizes.append(rng.choice([n for n in range(1, size + 1) if size % n == 0]))
        size //= sizes[-1]
    return [*sizes, size]


def there_and_back(rng, z):
    shape = [size for whole in z.shape for size in factors_of(whole, rng)]
    order = rng.sample(range(len(shape)), len(shape))
    return z.reshape(shape).transpose(order).transpose(np.argsort(order)).reshape(z.shape)


MOVES = [
    lambda rng, z: z.reshape(factors_of(z.size, rng)).reshape(z.shape),
    there_and_back,
    lambda rng, z: z.T.T,
    lambda rng, z: jnp.expand_dims(z, axis := rng.randint(0, z.ndim)).squeeze(axis),
    lambda rng, z: checkpoint_name(z, "value"),
    lambda rng, z: jax.jit(lambda z: jax.jit(lambda z: z.T)(z.T))(z),
]


def mover(seed):
    """Returns a function that applies up to three random moves to an array."""
    rng = random.Random(seed)

    def move(z):
        for own in rng.choices(MOVES, k=rng.randint(0, 3)):
            z = own(rng, z)
        return z

    return move


def activation(move, x, w, v):
    return move(jax.nn.gelu(move(move(move(x) @ w) + v[0])))


def gate(move, x, w, v):
    return move(move(jax.nn.silu(move(x @ w))) * move(x @ move(v)))


def split_gate(move, x, w, _):
    g, u = map(move, jnp.split(move(x @ w), 2, -1))
    return jax.nn.silu(g) * u


def cross_entropy(move, x, w, _):
    logs = move(jax.nn.log_softmax(move(x @ w)))
    return -jnp.take_along_axis(logs, jnp.arange(M)[:, None], -1)


PROGRAMS = [activation, gate, split_gate, cross_entropy]
ORDERS = {
    "inference": lambda f: f,
    "training": lambda f: jax.grad(lambda *x: (f(*x) ** 2).sum(), (0, 1)),
}


@pytest.mark.parametrize("seed", range(24))
@pytest.mark.parametrize("order", list(ORDERS))
def test_moves_that_change_nothing(seed, order, always):
    rng, program = random.Random(seed), PROGRAMS[seed % len(PROGRAMS)]
    arguments = arrays((M, K), (K, N), (K, N), seed=seed)
    expected = fused_work(ORDERS[order](lambda *x: program(lambda z: z, *x)), *arguments)
    metadata, has_jit = rng.choice([{}, {"team": "models"}]), rng.random() < 0.5

    def moved(*arguments):
        step = ORDERS[order](lambda *x: program(mover(seed), *x))
        with set_xla_metadata(**metadata):
            return (jax.jit(step) if has_jit else step)(*arguments)

    kinds = [None, AxisType.Auto, AxisType.Explicit]
    with contextlib.ExitStack() as stack:
        if kind := rng.choice(kinds):
            stack.enter_context(jax.set_mesh(make_mesh(kind, shape=(1, 1))))
        assert fused_work(moved, *arguments) == expected != []
        check_fused(moved, *arguments, tolerance=1e-4)


def random_view(rng, z):
    """A chain of reshapes, transposes and slices."""
    for _ in range(rng.randint(1, 3)):
        axis = rng.randrange(z.ndim)
        size = z.shape[axis]
        match rng.randrange(5):
            case 0:
                z = z.reshape(*z.shape[:axis], *factors_of(size, rng), *z.shape[axis + 1 :])
            case 1:
                z = z.reshape(math.prod(z.shape[: axis + 1]), *z.shape[axis + 1 :])
            case 2:
                z = z.transpose(rng.sample(range(z.ndim), z.ndim))
            case _:
                start = rng.choice([0, 0, size // 2, size // 4, min(1, size - 1)])
                end = rng.choice([size, size, rng.randint(start + 1, size)])
                z = jax.lax.slice_in_dim(z, start, end, rng.choice([1, 1, 2]), axis)
    return z


PRODUCTS = {
    "mk,kn->mn": [(M, K), (K, N)],
    "btk,nk->btn": [(4, 12, K), (N, K)],
    "bmk,bkn->bmn": [(2, 24, K), (2, K, N)],
    "tk,hkd->thd": [(M, K), (4, K, 16)],
}


def viewed(seed):
    """Returns a function that takes views of a product, and its arguments."""
    subscripts, shapes = list(PRODUCTS.items())[seed % len(PRODUCTS)]

    def function(x, w):
        rng, z = random.Random(seed), jnp.einsum(subscripts, x, w)
        shape = [size if rng.random() < 0.5 else 1 for size in z.shape]
        z = random_view(rng, z + jnp.sin(jnp.arange(math.prod(shape), dtype="f")).reshape(shape))
        even = [axis for axis, size in enumerate(z.shape) if size % 2 == 0]
        if not even or rng.random() < 0.5:
            return jnp.tanh(z)
        g, u = jnp.split(z, 2, rng.choice(even))
        return jnp.tanh(g) * u

    return function, arrays(*shapes, seed=seed)


@pytest.mark.parametrize("seed", range(64))
def test_any_view_keeps_its_values(seed, always):
    function, arguments = viewed(seed)
    check_fused(function, *arguments)


def test_most_views_are_fused(always):
    records = (ours(fuse(function), *arguments) for function, arguments in map(viewed, range(64)))
    assert sum(any("tanh" in gemm.operations for gemm in own) for own in records) > 32
