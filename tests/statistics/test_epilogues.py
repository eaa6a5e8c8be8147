"""logsumexp, positions and picks in an epilogue, under every transformation."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import cutlass_gemm, explain
from jax_cutlass._runtime import target
from tests.oracle import arrays, assert_close, in_float64, loss, plain_gemm
from tests.statistics import losses

TOKENS, WIDTH, VOCABULARY = 12, 16, 21
LABELS = losses.labels_for(TOKENS, VOCABULARY)
LAYER = arrays((TOKENS, WIDTH), (WIDTH, VOCABULARY), (VOCABULARY,))


def check(function, *arguments):
    """At the default precision, which float32 needs for its exponentials to be stored."""
    actual = jax.jit(functools.partial(function, cutlass_gemm))(*arguments)
    exact = in_float64(functools.partial(function, plain_gemm), *arguments)
    assert_close(actual, exact, 2e-3)


def head(gemm, x, w, bias, spelling=losses.with_integer_labels, labels=LABELS):
    return gemm(x, w, bias=bias, epilogue=lambda z: spelling(z, jnp.asarray(labels)))


def gradients(function, *arguments):
    return jax.value_and_grad(lambda own: loss(function(*own)))(arguments)


@pytest.mark.parametrize("spelling", losses.SPELLINGS, ids=lambda f: f.__name__)
@pytest.mark.every_jax
@pytest.mark.sweep
def test_cross_entropy(spelling, method):
    def step(gemm, *layer):
        return gradients(functools.partial(head, gemm, spelling=spelling), *layer)

    check(step, *LAYER)
    whole = [g for g in explain(step, cutlass_gemm, *LAYER) if min(g.m, g.n, g.k) > 2]
    is_stored = method == "stored" and spelling is not losses.both_axes
    assert len(whole) == (3 if is_stored else 4)


def twice(layer):
    return [jnp.stack([array, -array]) for array in layer]


TRANSFORMATIONS = {
    "vmap of grad": lambda f, *layer: jax.vmap(functools.partial(gradients, f))(*twice(layer)),
    "grad of vmap": lambda f, *layer: gradients(jax.vmap(f), *twice(layer)),
    "vmap of the bias alone": lambda f, x, w, bias: gradients(
        jax.vmap(f, (None, None, 0)), x, w, *twice([bias])
    ),
    "jvp": lambda f, *layer: jax.jvp(f, layer, tuple(map(jnp.cos, layer))),
    "jacobians": lambda f, x, w, bias: [own(f, 2)(x, w, bias) for own in (jax.jacfwd, jax.jacrev)],
    "hessian": lambda f, x, w, bias: jax.hessian(lambda bias: f(x, w, bias).sum())(bias),
    "grad of grad": lambda f, *layer: gradients(functools.partial(gradients, f), *layer),
    "grad of jvp": lambda f, *layer: gradients(lambda *own: jax.jvp(f, own, own), *layer),
    "checkpoint": lambda f, *layer: gradients(jax.checkpoint(f), *layer),
    "dots saved": lambda f, *layer: gradients(
        jax.checkpoint(f, policy=jax.checkpoint_policies.dots_saveable), *layer
    ),
    "scan": lambda f, x, w, bias: gradients(
        lambda x, w: jax.lax.map(lambda x: f(x, w, bias), x), *twice([x]), w
    ),
    "a pull-back used twice": lambda f, *layer: [
        jax.vjp(f, *layer)[1](jnp.arange(TOKENS) * s) for s in (1.0, -2.0)
    ],
}


@pytest.mark.parametrize("name", list(TRANSFORMATIONS))
@pytest.mark.every_jax
@pytest.mark.sweep
def test_transformations(name, method):
    check(lambda gemm, *layer: TRANSFORMATIONS[name](functools.partial(head, gemm), *layer), *LAYER)


OTHERS = {
    "the logits too": lambda z, rows, columns: (z, jax.nn.logsumexp(z, -1)),
    "a live maximum": lambda z, rows, columns: (z.max(-1), jax.nn.logsumexp(z, -1)),
    "scales": lambda z, rows, columns: jax.nn.logsumexp(z * rows[:, None] * columns, -1),
    "a scale for each row": lambda z, rows, columns: losses.taken(z * rows[:, None], LABELS),
    "a pick of each column": lambda z, rows, columns: jnp.take_along_axis(
        z, np.arange(VOCABULARY)[None] % TOKENS, 0
    ),
    "picks beyond the edge": lambda z, rows, columns: [
        jnp.take_along_axis(z, 4 * LABELS[:, None] - 40, -1, mode=mode, fill_value=fill)
        for mode, fill in [("clip", None), ("fill", 7.0)]
    ],
    "a masked label": lambda z, rows, columns: jax.nn.logsumexp(
        z.at[jnp.arange(TOKENS), LABELS].set(-jnp.inf), -1
    ),
    "soft labels": lambda z, rows, columns: (jax.nn.log_softmax(z) * columns).sum(-1) * rows,
}


@pytest.mark.parametrize("name", list(OTHERS))
@pytest.mark.sweep
def test_other_epilogues(name, method):
    def layer(gemm, x, w, rows, columns):
        return gemm(x, w, epilogue=lambda z: OTHERS[name](z, rows, columns))

    check(
        lambda gemm, *own: gradients(functools.partial(layer, gemm), *own),
        *LAYER[:2],
        *arrays((TOKENS,), (VOCABULARY,)),
    )


def test_a_pair_of_products(method):
    def layer(gemm, x, w, v):
        return gemm(x, (w, v), epilogue=lambda z, y: losses.taken(z * y, LABELS))

    check(lambda gemm, x, w: gradients(functools.partial(layer, gemm), x, w, w[::-1]), *LAYER[:2])


def test_no_float32_array_has_the_logits_size(method, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")
    monkeypatch.setattr(target, "cubin_for", lambda source, _: source.kernel_name.encode())
    layer = [jax.ShapeDtypeStruct(s, jnp.bfloat16) for s in [(512, 64), (64, 1000), (1000,)]]
    step = functools.partial(
        gradients, functools.partial(head, cutlass_gemm, labels=np.arange(512))
    )
    text = jax.jit(step).trace(*layer).lower(lowering_platforms=("cuda",)).as_text()
    assert "512x1000xbf16" in text
    assert "512x1000xf32" not in text
