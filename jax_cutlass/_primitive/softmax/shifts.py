"""Finds a shift for each row under which its exponentials neither overflow nor vanish."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._base.dtypes import FLOAT32
from jax_cutlass._base.labels import spread, unspread
from jax_cutlass._base.placement import conform
from jax_cutlass._epilogue.reducers import MAXIMUM, shift_for
from jax_cutlass._epilogue.results import Result
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.reference import apply_epilogue
from jax_cutlass._primitive.repetition import as_repetition
from jax_cutlass._primitive.sharding.assignment import partitioned_by_xla
from jax_cutlass._primitive.shortcut import by_shortcut

# How far a shift may be from its row's maximum. e^36 is 2^52, which leaves a factor of 2^74 for the
# cotangent and the activations before anything underflows.
_WINDOW = 36.0
# One 16-byte vector of each of the weights' rows, so that the guess costs next to nothing.
_SAMPLED_COLUMNS = 8
# The sample's maximum is never too high, so the window is moved up by about half its reach.
_HEADROOM = 16.0

# From a shift and a pytree of other inputs to the kernel's results.
Run = Callable[[jax.Array, Any], list[jax.Array]]


def guessed_shift(exponents: GemmSpec, label: int, inputs: Sequence[Any]) -> jax.Array:
    """Guesses a shift from the first few exponents along `label`, which XLA computes itself."""
    rows = tuple(other for other in exponents.space if other != label)
    spec = replace(exponents.without_rules(), results=(Result(rows, MAXIMUM),))

    def sample(*arrays: jax.Array) -> list[jax.Array]:
        a, b, *operands = cut = [
            lax.slice_in_dim(array, 0, count, axis=axes.index(label)) if label in axes else array
            for array, axes in zip(arrays, spec.inputs, strict=True)
        ]
        whole = spec.space + spec.contracted
        terms = spread(a, spec.a, whole).astype(FLOAT32) * spread(b, spec.b, whole).astype(FLOAT32)
        product = terms.sum(range(len(spec.space), len(whole)), keepdims=True)
        sizes = spec.sizes([array.shape for array in cut])
        return apply_epilogue(spec, sizes, [unspread(product, whole, spec.space)], operands)

    lengths = (
        x.shape[axes.index(label)]
        for x, axes in zip(inputs, spec.inputs, strict=True)
        if label in axes
    )
    count = min(_SAMPLED_COLUMNS, *lengths)
    (maximum,) = partitioned_by_xla(sample, spec, lax.stop_gradient(list(inputs)))
    return shift_for(maximum + _HEADROOM)


def with_fitting_shift(
    run: Run, maximum: int, guess: jax.Array, inputs: Any
) -> Sequence[jax.Array]:
    """Returns a shift that fits, and then `run`'s results for it.

    `maximum` is the position of the maxima among those results. What follows is the same for any
    shift, so the shift has no derivative.
    """

    def once(values: Sequence[jax.Array], inputs: Any) -> list[jax.Array]:
        return [values[0], *run(values[0], inputs)]

    return by_shortcut(functools.partial(_one_loop(run, maximum), guess), once, inputs)


def _one_loop(run: Run, maximum: int) -> Run:
    """Moves any `vmap` inside `_until_it_fits`, as a mapped loop would copy the exponentials."""
    loop = jax.custom_batching.custom_vmap(functools.partial(_until_it_fits, run, maximum))

    @loop.def_vmap
    def mapped(size: int, is_mapped: Any, *arguments: Any) -> tuple[list[jax.Array], list[bool]]:
        axes = tuple(jax.tree.map(lambda flag: 0 if flag else None, is_mapped))
        guess = jax.vmap(lambda guess, _: guess, axes)(*arguments)
        results = _one_loop(jax.vmap(run, (0, axes[1])), maximum)(guess, arguments[1])
        return results, [True] * len(results)

    return loop


def _until_it_fits(run: Run, maximum: int, guess: jax.Array, inputs: Any) -> list[jax.Array]:
    """The first attempt comes before the loop, which then starts with its buffers.

    A loop that started with `lax.empty` would do as well on one device. But XLA does not partition
    that, so each device of a mesh would allocate the exponentials of the whole batch.
    """

    def attempt(shift: jax.Array, inputs: Any) -> Any:
        results = run(shift, inputs)
        best = shift_for(results[maximum])
        misses = abs(best - shift) > _WINDOW
        return misses.any(), conform(jnp.where(misses, best, shift), jax.typeof(best)), results

    def repeat(first: Any, inputs: Any) -> list[jax.Array]:
        _, shift, results = lax.while_loop(
            lambda state: state[0], lambda state: attempt(state[1], inputs), first
        )
        return [shift, *results]

    return as_repetition(repeat, attempt(guess, inputs), inputs)
