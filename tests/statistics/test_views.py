"""A loss of a reshaped, sliced or transposed product is a head, and has plain JAX's gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import explain, fuse
from tests.oracle import arrays, assert_close, in_float64
from tests.statistics import losses

VIEWS = {
    "rows in other groups": lambda z: z.reshape(-1, 20).reshape(8, 3, 20),
    "the first of the merged rows": lambda z: z.reshape(-1, 20)[:-5],
    "a range within new groups": lambda z: z.reshape(3, 8, 20)[:, 1:-2].reshape(-1, 20),
    "a transpose and a reshape": lambda z: z.swapaxes(0, 1).reshape(-1, 20),
    "the later words": lambda z: z[1:, :, 3:],
    "two slices": lambda z: z[:, 1:][:, :-1, :17],
    "a function with its own derivative": lambda z: jax.nn.relu(z.reshape(-1, 20)[2:]),
}
# The gradient of these spreads or joins arrays, which ends a search that sees it.
FORWARD_VIEWS = {
    "every other token": lambda z: z[:, ::2],
    "a part of a split": lambda z: jnp.split(z, [3], -1)[1],
}
CASES = [(name, "fuse of grad") for name in VIEWS]
CASES += [(name, "grad of fuse") for name in VIEWS | FORWARD_VIEWS]


@pytest.mark.parametrize(("name", "order"), CASES)
@pytest.mark.parametrize("spelling", [losses.with_integer_labels, losses.with_one_hot_labels])
@pytest.mark.sweep
def test_a_loss_of_a_view(name, order, spelling, method, cost_model, monkeypatch):
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")
    cost_model.assume("softmax", storing_seconds=-1 if method == "stored" else 1)

    def loss(x, w, bias):
        logits = (VIEWS | FORWARD_VIEWS)[name](x @ w + bias)
        *rows, words = logits.shape
        weights = np.arange(np.prod(rows), dtype=np.float32).reshape(rows)
        return (spelling(logits, losses.labels_for(rows, words)) * weights).mean()

    def step(function):
        return jax.value_and_grad(function, (0, 1, 2))

    def take_all(function):
        return fuse(function, take=lambda gemm: True)

    fused = take_all(step(loss)) if order == "fuse of grad" else step(take_all(loss))
    layer = arrays((6, 4, 8), (8, 20), (20,))
    assert_close(jax.jit(fused)(*layer), in_float64(step(loss), *layer), 2e-3)
    assert {"exp_difference", "reduce_sum_exp"} & set(explain(fused, *layer)[0].operations)
