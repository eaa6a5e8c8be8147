"""`top_k` of a long row sorts only a few blocks of it, and gives exactly what `lax.top_k` gives."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

from jax_cutlass import fuse
from jax_cutlass._base.jaxprs import equations_in
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.fusion.checks import check_fused, halves
from tests.kernels.harness import integers

# Neither it nor its number of blocks is a multiple of 16.
LENGTH = 16403
NAN, INF = np.nan, np.inf


def longest_ranked(function, *arguments):
    equations = equations_in(jax.make_jaxpr(function)(*arguments))
    ranked = [eqn for eqn in equations if eqn.primitive in (lax.sort_p, lax.top_k_p)]
    return max(max(eqn.invars[0].aval.shape) for eqn in ranked)


def shortened_top_k(rows, k, axis=-1):
    """The rows come from outside, so that they can hold any bits. `fuse` needs some product."""

    def function(rows, x):
        return lax.top_k(rows, k, axis=axis), x @ x

    assert longest_ranked(fuse(function), rows, jnp.ones((2, 2))) <= 1024
    return jax.jit(fuse(function))(rows, jnp.ones((2, 2)))[0]


def awkward_rows(dtype):
    random = np.random.default_rng(0)
    rows = [random.normal(size=LENGTH), random.integers(-3, 4, LENGTH), np.arange(LENGTH) / 8]
    rows += [np.full(LENGTH, value) for value in (0.0, -INF, NAN, -NAN)]
    rows += [random.choice([0.0, -0.0, -1.0], LENGTH, p=[0.001, 0.002, 0.997])]
    for background in (random.normal(size=LENGTH), np.full(LENGTH, -INF), np.full(LENGTH, -NAN)):
        rows.append(background)
        background[random.integers(0, LENGTH, 30)] = random.choice([NAN, -NAN, INF, -INF, 9], 30)
        background[-3:] = 9
    return np.stack(rows).astype(jnp.dtype(dtype))


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    ("dtype", "k"), [("bfloat16", 50), ("float32", 64), ("float32", 17), ("float16", 1)]
)
def test_ties_and_special_values_keep_their_order(dtype, k):
    rows = awkward_rows(dtype)
    (values, indices), expected = shortened_top_k(rows, k), lax.top_k(rows, k)
    np.testing.assert_array_equal(indices, expected[1], strict=True)
    found, wanted = (np.asarray(own, np.float32) for own in (values, expected[0]))
    np.testing.assert_array_equal(found, wanted)
    # On a GPU, XLA's own values lose the sign of a NaN.
    picked = np.take_along_axis(rows, np.asarray(indices), -1)
    assert np.asarray(values).tobytes() == picked.tobytes()


@pytest.mark.parametrize(
    ("start", "rest", "expected"),
    [
        ([NAN] * 4, NAN, [0, 1, 2]),
        ([-INF, -INF, 0, -INF], -INF, [2, 0, 1]),
        ([1, 5, 5, 5], 0, [1, 2, 3]),
    ],
)
def test_the_top_three(start, rest, expected):
    row = np.array(start + [rest] * LENGTH, np.float16)
    assert shortened_top_k(row, 3)[1].tolist() == expected


def test_any_axis():
    rows = awkward_rows("float32").T[None]
    np.testing.assert_array_equal(shortened_top_k(rows, 20, 1)[1], lax.top_k(rows, 20, axis=1)[1])


def test_each_shard_has_its_own_top_k():
    def program(x, w):
        specs = jax.P("rows"), jax.P()
        local = jax.shard_map(
            lambda x, w: lax.top_k(x @ w, 20), in_specs=specs, out_specs=jax.P("rows")
        )
        return local(x, w)

    x, w = (integers(shape, "float32") for shape in [(4, 8), (8, LENGTH)])
    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Auto,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        assert longest_ranked(fuse(program), x, w) <= 1024
        found, expected = (jax.jit(own)(x, w) for own in (fuse(program), program))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


def test_rows_that_are_sharded_over_one_device():
    def program(x, w):
        return lax.top_k(x @ w, 20)

    x, w = (integers(shape, "float32") for shape in [(4, 8), (8, LENGTH)])
    kinds = (jax.sharding.AxisType.Explicit,)
    with jax.set_mesh(jax.make_mesh((1,), ("rows",), kinds, devices=jax.devices("cpu"))):
        x = jax.device_put(x, jax.P("rows"))
        assert longest_ranked(fuse(program), x, w) <= 1024
        check_fused(program, x, w)


def loss(x, w):
    return (lax.top_k(x @ w, 20)[0] * jnp.arange(20.0)).sum()


@pytest.mark.parametrize(
    "transformed",
    [
        lambda wrap: wrap(jax.value_and_grad(loss, (0, 1))),
        lambda wrap: jax.value_and_grad(wrap(loss), (0, 1)),
        lambda wrap: jax.grad(jax.jit(wrap(jax.checkpoint(loss))), (0, 1)),
        lambda wrap: jax.vmap(wrap(loss), (0, None)),
    ],
    ids=["fuse of grad", "grad of fuse", "checkpoint", "vmap"],
)
def test_transformations_of_a_product_with_many_ties(transformed):
    x, w = (integers(shape, "float32", largest=2) for shape in [(3, 8), (8, LENGTH)])
    assert longest_ranked(transformed(fuse), x, w) <= 1024
    found, expected = (jax.jit(transformed(wrap))(x, w) for wrap in (fuse, lambda f: f))
    jax.tree.map(np.testing.assert_array_equal, found, expected)


@pytest.mark.parametrize(("length", "k"), [(4096, 50), (LENGTH, 65), (LENGTH, 16)])
def test_xla_keeps_what_it_does_as_fast(length, k):
    function = fuse(lambda x, w: lax.top_k(x @ w, k))
    assert longest_ranked(function, *halves((8, 64), (64, length))) == length


@needs_xla_for_gpus
def test_sampling_holds_little_more_than_the_logits():
    function = fuse(lambda x, w: lax.top_k((x @ w) / 0.7, 50))
    program = compile_for_h100(function, *halves((8, 4096), (4096, 151936)))
    sorts = [x for body in program.computations for x in body.values() if x.opcode == "sort"]
    assert sorts and max(each.elements for each in sorts) <= 2 * 8 * 1024
    assert program.temporary_bytes < 1.2 * 8 * 151936 * 2
