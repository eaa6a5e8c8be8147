"""A fused function takes and returns what the original does, inside any transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.ad_checkpoint import checkpoint_name
from jax.experimental import io_callback
from jax.experimental.compute_on import compute_on

from jax_cutlass import cutlass_gemm, explain, fuse
from tests.fusion.checks import check_fused, halves, ours
from tests.oracle import arrays, assert_close

pytestmark = [pytest.mark.usefixtures("always"), pytest.mark.every_jax]

X, W, B = arrays((16, 8), (8, 8), (8,))


def layer(x, w=W, b=B):
    return jnp.tanh(x @ w + b)


def total(x, w, b):
    return layer(layer(x, w, b), w, b).sum()


def test_pytrees_keywords_and_other_objects_pass_through():
    @fuse
    def model(parameters, x, *, activation, repeats, name=None):
        """The model's own words."""
        for _ in range(repeats):
            x = activation(x @ parameters["w"] + parameters["b"])
        return {"y": x, "about": (name, repeats, None)}

    call = functools.partial(model, {"w": W, "b": B}, activation=jnp.tanh, repeats=2, name="two")
    result = call(x=X)
    assert result["about"] == ("two", 2, None)
    assert_close(result["y"], layer(layer(jnp.asarray(X))))
    assert len(ours(call, X)) == 2
    assert (model.__name__, model.__doc__) == ("model", "The model's own words.")


def test_a_method_can_be_decorated():
    class Model:
        w = W

        @fuse
        def apply(self, x):
            return layer(x, self.w)

    assert len(ours(Model().apply, X)) == 1


def test_what_is_not_a_function_is_refused():
    with pytest.raises(TypeError, match=r"f is a ndarray.*fuse\(f\)\(x\)"):
        fuse(X)


def test_constants_inputs_and_repeats_can_be_results():
    def function(x):
        y = layer(x)
        return y, y, x, jnp.ones(3), y.T

    check_fused(function, X, kernels=1)


def test_a_weakly_typed_result_stays_so():
    result = check_fused(lambda x: jnp.where(x @ W > 0, 1.0, 0.0), X, kernels=1)
    assert result.weak_type


def test_integer_and_boolean_reductions():
    def function(x):
        positive = x @ W > 0
        return positive.any(-1), positive.all(0), positive.sum(), (x @ W.T).argmax(-1)

    check_fused(function, X, kernels=2)


def test_random_bits_stay():
    def dropout(x, key):
        y = layer(x)
        return jnp.where(jax.random.bernoulli(key, 0.5, y.shape), 2 * y, 0)

    result = check_fused(dropout, X, jax.random.key(0), kernels=1)
    assert 0.3 < np.mean(result == 0) < 0.7


@pytest.mark.parametrize(
    ("transform", "count"),
    [
        (lambda f: f, 2),
        (jax.jit, 2),
        (jax.checkpoint, 2),
        (lambda f: lambda x, *rest: jax.vmap(f, (0, None, None))(x.reshape(2, 8, 8), *rest), 2),
        (lambda f: lambda *a: lax.scan(lambda c, _: (c + f(*a), c), 0.0, length=2), 2),
        (lambda f: lambda *a: lax.while_loop(lambda c: c < 1, lambda c: c + f(*a) ** 2, 0.0), 2),
        (lambda f: lambda x, *a: lax.cond(x[0, 0] > 0, f, lambda *b: -f(*b), x, *a), 4),
        (lambda f: lambda *a: jax.jvp(f, a, a), None),
        (lambda f: jax.grad(f, (0, 1, 2)), None),
        (lambda f: jax.hessian(f, 2), None),
    ],
    ids=["alone", "jit", "remat", "vmap", "scan", "while", "cond", "jvp", "grad", "hessian"],
)
@pytest.mark.sweep
def test_inside_and_outside_a_transformation(transform, count):
    outside = check_fused(transform(total), X, W, B, kernels=count)
    assert_close(jax.jit(transform(fuse(total)))(X, W, B), outside)
    assert len(ours(transform(fuse(total)), X, W, B)) >= 2


def test_fusing_on_both_sides_of_grad_extends_the_backward_kernels():
    gradient = jax.grad(fuse(total), (0, 1, 2))
    both = check_fused(gradient, X, W, B, kernels=6)
    assert_close(both, jax.grad(total, (0, 1, 2))(X, W, B))
    assert not any(gemm.operations for gemm in ours(gradient, X, W, B)[2:])
    assert any("reduce_sum" in gemm.operations for gemm in ours(fuse(gradient), X, W, B)[2:])


def test_fusing_twice_changes_nothing():
    gradient = fuse(jax.grad(total, (0, 1, 2)))
    assert explain(fuse(gradient), X, W, B) == explain(gradient, X, W, B)


def test_an_existing_call_is_extended_and_keeps_its_other_results():
    def function(x):
        y, largest = cutlass_gemm(x, W, bias=B, epilogue=lambda z: (jnp.sin(z), z.max(-1)))
        return jnp.exp(y), largest

    check_fused(function, X, kernels=1)
    assert ours(fuse(function), X)[0].operations == ("add", "sin", "exp", "reduce_max")


def test_custom_derivatives_hold():
    @jax.custom_vjp
    def clipped(z):
        return jnp.sin(z)

    clipped.defvjp(lambda z: (jnp.sin(z), None), lambda _, g: (jnp.clip(g, -0.1, 0.1),))

    @jax.custom_jvp
    def straight_through(z):
        return jnp.round(z)

    straight_through.defjvp(lambda z, dz: (jnp.round(*z), *dz))

    def function(x):
        return jnp.sum(clipped(x @ W) * 3 + straight_through(x @ W.T) * x)

    assert len(ours(fuse(function), X)) >= 1
    expected = jax.grad(function)(X)
    assert_close(jax.jit(jax.grad(fuse(function)))(X), expected)
    assert_close(jax.jit(fuse(jax.grad(function)))(X), expected)


def test_a_checkpoint_policy_still_finds_its_name():
    def function(x, w):
        return jnp.sin(checkpoint_name(jnp.tanh(x @ w), "kept")).sum()

    policy = jax.checkpoint_policies.save_only_these_names("kept")
    gradient = jax.grad(jax.checkpoint(fuse(function), policy=policy))
    assert "name=kept" in str(jax.make_jaxpr(gradient)(X, W))
    assert "sin" in ours(fuse(jax.value_and_grad(function)), X, W)[0].operations


def test_a_checkpoint_still_recomputes():
    step = jax.value_and_grad(jax.checkpoint(total))
    assert len(explain(fuse(step), X, W, B)) == len(explain(step, X, W, B)) == 6


def test_effects_keep_their_order():
    seen = []

    def note(value):
        seen.append(value.shape)
        return np.float32(len(seen))

    def function(x):
        def noted(value):
            return io_callback(note, jax.ShapeDtypeStruct((), np.float32), value, ordered=True)

        z = x @ W
        first = noted(B)
        y = jnp.tanh(z * first)
        # A kernel cannot wait for this, as it waits for the kernel.
        second = noted(y)
        third = noted(x[0, 0])
        return jnp.sin(z * third), second

    result = jax.jit(fuse(function))(X)
    assert_close(result, (np.sin(X @ W * 3), np.float32(2)))
    assert seen == [(8,), (16, 8), ()]


def test_references_are_read_when_the_program_says():
    def body(reference, x):
        z = x @ W
        before = reference[...]
        reference[...] = jnp.tanh(z + before)
        return jnp.sin(z) * reference[...], None

    def function(x):
        reference = jax.new_ref(x)
        y, _ = lax.scan(lambda carry, _: body(reference, carry), x, length=2)
        return y, reference[...]

    check_fused(function, X, kernels=1)


def test_an_eager_call_of_a_jitted_function_compiles_once(caplog):
    function = fuse(jax.jit(lambda x: layer(x) + 1))
    expected = function(X)
    with jax.log_compiles():
        assert_close(function(X), expected)
    assert not any("Compiling" in message for message in caplog.messages)


def test_work_that_is_pinned_to_the_host_stays_there():
    if jax.__version_info__ < (0, 11):
        pin = compute_on("device_host")
    else:
        pin = compute_on(compute_type="device_host", out_memory_spaces=jax.memory.Space.Device)
    on_host = pin(jax.jit(layer))
    assert not ours(fuse(lambda x: on_host(x) + 1), X)


def test_symbolic_shapes_are_left_to_xla():
    (x,) = halves(jax.export.symbolic_shape("rows, 8"))
    (gemm,) = explain(fuse(lambda x: layer(jnp.sin(x[::-1]) + x)), x)
    assert (gemm.kernel, gemm.reason) == ("xla", "its shape is symbolic")


@pytest.mark.parametrize(
    "shapes", [((0, 8), (8, 8)), ((4, 0), (0, 8)), ((8,), (8,)), ((1, 8), (8, 1))]
)
def test_degenerate_shapes(shapes):
    check_fused(lambda a, b: jnp.cos(a @ b), *arrays(*shapes))


def test_an_epilogue_beyond_the_limits_is_no_error():
    def many_results(x):
        z = x @ W
        return [jnp.sin(z + index) for index in range(12)]

    def long(x):
        return functools.reduce(lambda z, _: z * 0.999 + 0.001, range(1200), x @ W)

    check_fused(many_results, X)
    assert explain(fuse(long), X)[0].reason == "its epilogue is beyond a kernel's limits"
