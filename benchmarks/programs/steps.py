"""Turns a function from parameters and a batch to each example's loss into a training step."""

from typing import Any

import jax
import jax.numpy as jnp
import optax

from benchmarks.row import Program

ADAMW = optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(3e-4))


def gradient_step(losses: Program) -> Program:
    """The step returns the losses, and the gradient of their mean for its first argument."""

    def mean(parameters: Any, *batch: Any) -> tuple[jax.Array, jax.Array]:
        each = losses(parameters, *batch)
        return each.mean(), each

    def step(parameters: Any, *batch: Any) -> tuple[jax.Array, Any]:
        gradients, each = jax.grad(mean, has_aux=True)(parameters, *batch)
        return each, gradients

    return step


def _is_moment(leaf: jax.Array) -> bool:
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def midway(optimizer: optax.GradientTransformation, parameters: Any) -> tuple[Any, Any]:
    """The parameters, and an optimizer's state as it might be after 1000 steps.

    From a fresh state Adam follows the gradient's sign, which any rounding can flip.
    """

    def advance(leaf: jax.Array) -> jax.Array:
        return leaf + (1e-6 if _is_moment(leaf) else 1000)

    return parameters, jax.tree.map(advance, optimizer.init(parameters))


def optimizer_step(optimizer: optax.GradientTransformation, losses: Program) -> Program:
    """From what `midway` returns and a batch, to the losses, the parameters and the moments."""

    def step(training: tuple[Any, Any], *batch: Any) -> tuple[jax.Array, Any, list[jax.Array]]:
        parameters, state = training
        each, gradients = gradient_step(losses)(parameters, *batch)
        updates, state = optimizer.update(gradients, state, parameters)
        moments = list(filter(_is_moment, jax.tree.leaves(state)))
        return each, optax.apply_updates(parameters, updates), moments

    return step
