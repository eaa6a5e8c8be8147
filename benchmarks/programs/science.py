"""Small float32 networks at many points: fields, differential equations and dynamics."""

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import equinox as eqx
import jax
import jax.numpy as jnp
import optax

from benchmarks.programs.fused_row import fused_row
from benchmarks.programs.steps import gradient_step, midway, optimizer_step
from benchmarks.row import Normal, Row, drawing, weights

Array = jax.Array
# Each layer's matrix, and a bias for all but the last.
Network = tuple[list[Array], list[Array]]


def _random_network(key: Array, widths: Sequence[int]) -> Network:
    first, second = jax.random.split(key)
    matrices = [weights(k, n, "float32") for k, n in itertools.pairwise(widths)]
    biases = [Normal((width,), "float32", 0.1) for width in widths[1:-1]]
    return drawing(*matrices)(first), drawing(*biases)(second)


def _evaluate(network: Network, activation: Callable[[Array], Array], x: Array) -> Array:
    matrices, biases = network
    for matrix, bias in zip(matrices[:-1], biases, strict=True):
        x = activation(x @ matrix + bias)
    return x @ matrices[-1]


def _network_and_points(widths: Sequence[int], *shape: int) -> Callable[[Array], list[Any]]:
    def arguments(key: Array) -> list[Any]:
        first, second = jax.random.split(key)
        return [_random_network(first, widths), jax.random.uniform(second, shape, minval=-1)]

    return arguments


def _poisson_losses(network: Network, points: Array) -> Array:
    """How far the network is from solving Poisson's equation at each point."""
    hessians = jax.vmap(jax.hessian(lambda point: _evaluate(network, jnp.tanh, point)[0]))(points)
    source = jnp.sin(jnp.pi * points).prod(-1)
    return (jnp.trace(hessians, axis1=1, axis2=2) + source) ** 2


def _eikonal_losses(network: Network, points: Array) -> Array:
    """The gradient of a signed distance has length 1."""
    slopes = jax.vmap(jax.grad(lambda point: _evaluate(network, jax.nn.softplus, point)[0]))(points)
    return (jnp.linalg.norm(slopes, axis=-1) - 1) ** 2


def _render(network: Network, samples: Array) -> Array:
    """A radiance field: from `[rays, samples, 3]` points to each ray's colour."""
    angles = (samples[..., None] * 2.0 ** jnp.arange(10)).reshape(*samples.shape[:2], -1)
    features = jnp.concatenate([samples, jnp.sin(angles), jnp.cos(angles)], -1)
    field = _evaluate(network, jax.nn.relu, features)
    thickness = jax.nn.softplus(field[..., :1]) / samples.shape[1]
    shares = jnp.exp(thickness - thickness.cumsum(1)) * -jnp.expm1(-thickness)
    return (shares * jax.nn.sigmoid(field[..., 1:])).sum(1)


def _trajectory_losses(network: Network, starts: Array) -> Array:
    """A neural differential equation, integrated by the midpoint rule, should reach the origin."""
    steps = 16

    def advance(state: Array, _: None) -> tuple[Array, None]:
        midpoint = state + _evaluate(network, jnp.tanh, state) / (2 * steps)
        return state + _evaluate(network, jnp.tanh, midpoint) / steps, None

    ends, _ = jax.lax.scan(advance, starts, length=steps)
    return (ends**2).sum(-1)


class Siren(eqx.Module):
    """A network of sines, from a pixel's position to its colour."""

    layers: list[eqx.nn.Linear]

    def __init__(self, key: Array, widths: Sequence[int]) -> None:
        keys = jax.random.split(key, len(widths) - 1)
        self.layers = [
            eqx.nn.Linear(k, n, use_bias=n != widths[-1], key=key)
            for (k, n), key in zip(itertools.pairwise(widths), keys, strict=True)
        ]

    def __call__(self, position: Array) -> Array:
        x = jnp.sin(30 * self.layers[0](position))
        for layer in self.layers[1:-1]:
            x = jnp.sin(2.5 * layer(x))
        return self.layers[-1](x)


def _image_fitting(widths: Sequence[int], pixels: int) -> Row:
    optimizer = optax.adam(1e-4)

    def arguments(key: Array) -> list[Any]:
        keys = jax.random.split(key, 3)
        positions = jax.random.uniform(keys[0], (pixels, widths[0]), minval=-1)
        colours = jax.random.uniform(keys[1], (pixels, widths[-1]))
        return [midway(optimizer, Siren(keys[2], widths)), positions, colours]

    def losses(model: Siren, positions: Array, colours: Array) -> Array:
        return optax.l2_loss(jax.vmap(model)(positions), colours).sum(-1)

    return fused_row("SIREN, Adam, float32, Equinox", arguments, optimizer_step(optimizer, losses))


ROWS = [
    fused_row(
        "Tanh MLP 2-64-64-64-64-1, gradients through a Hessian, float32",
        _network_and_points((2, 64, 64, 64, 64, 1), 65536, 2),
        gradient_step(_poisson_losses),
    ),
    fused_row(
        "Signed distance, gradients through a gradient, float32",
        _network_and_points((3, 256, 256, 256, 1), 65536, 3),
        gradient_step(_eikonal_losses),
    ),
    fused_row(
        "Radiance field, rendering, float32",
        _network_and_points((63, 256, 256, 256, 4), 4096, 128, 3),
        _render,
    ),
    fused_row(
        "Neural differential equation, gradients, float32",
        _network_and_points((30, 200, 200, 30), 10000, 30),
        gradient_step(_trajectory_losses),
    ),
    _image_fitting((2, 256, 256, 256, 3), 512 * 512),
]
