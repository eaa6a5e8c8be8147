"""`explain` says why a product that an exponential or an argmax follows was not taken as a head."""

import re

import jax.numpy as jnp
import pytest
from jax import lax

from jax_cutlass import explain, fuse
from tests.fusion.checks import halves

X, W, V = halves((64, 256), (256, 1024), (1024, 32))


def shifted(z):
    return z - lax.stop_gradient(z.max(-1, keepdims=True))


def powers(z):
    return jnp.exp(shifted(z))


REASONS = {
    "the function returns a value that follows the exponential": lambda z, v: powers(z),
    "dot_general is no gradient of a factor": lambda z, v: powers(z) @ v,
    "cumsum is none of .* follows the exponential": lambda z, v: powers(z).cumsum(-1),
    "sort .* needs its row's statistics": lambda z, v: (powers(z).sum(-1), jnp.sort(shifted(z))),
    "div changes an exponent after its shift": lambda z, v: jnp.exp(shifted(z) / 3).sum(-1),
    "mul gives each exponential .* a weight": lambda z, v: (powers(z) * v[:, 0]).sum(-1),
    "reduce_argmax reads values that need": lambda z, v: shifted(z).argmax(-1),
    "reduce_sum reduces only a part": lambda z, v: powers(z).reshape(64, 4, -1).sum(-1),
}


@pytest.mark.parametrize("reason", list(REASONS))
def test_the_reason_names_the_operation(reason, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")
    head, *_ = explain(fuse(lambda x, w, v: REASONS[reason](x @ w, v)), X, W, V)
    assert re.match(f"its statistics stay with XLA: {reason}", head.reason), head.reason
