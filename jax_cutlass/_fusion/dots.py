"""Labels the inputs of lax's dots, plain, ragged and scaled."""

import itertools
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import Axes


def is_ragged(eqn: JaxprEqn) -> bool:
    return eqn.primitive.name == "ragged_dot_general"


def is_scaled(eqn: JaxprEqn) -> bool:
    """Whether it is `lax.scaled_dot` or `jax.nn.scaled_matmul`. Their scales follow the factors."""
    return eqn.primitive.name in ("scaled_dot", "scaled_matmul", "scaled_matmul_wrapper")


def input_axes(eqn: JaxprEqn) -> list[Axes]:
    """Of the factors, and any group sizes. The product's labels are its positions."""
    shapes = [aval_of(atom).shape for atom in eqn.invars]
    rank = aval_of(eqn.outvars[0]).ndim
    numbers = eqn.params.get("ragged_dot_dimension_numbers")
    all_summed, all_batch = numbers.dot_dimension_numbers if numbers else _dimension_numbers(eqn)
    # Groups that divide a sum come first in the product.
    first = int(numbers is not None and numbers.lhs_ragged_dimensions[0] in all_summed[0])
    groups = 0 if first else rank + len(all_summed[0])
    grouped = [(), numbers.rhs_group_dimensions if numbers else ()]

    free = itertools.count(first + len(all_batch[0]))
    labelled = []
    for shape, summed, batch, own in zip(shapes, all_summed, all_batch, grouped, strict=False):
        known = {axis: label for label, axis in enumerate(batch, start=first)}
        known |= {axis: label for label, axis in enumerate(summed, start=rank)}
        known |= dict.fromkeys(own, groups)
        labelled.append([known[i] if i in known else next(free) for i in range(len(shape))])
    if numbers:
        labelled.append([*range(first, first + len(shapes[2]) - 1), groups])
    return [
        tuple(None if size == 1 else label for label, size in zip(labels, shape, strict=True))
        for labels, shape in zip(labelled, shapes, strict=False)
    ]


def _dimension_numbers(eqn: JaxprEqn) -> Any:
    # `scaled_matmul` always takes [B, M, K] and [B, N, K].
    return eqn.params.get("dimension_numbers", (((2,), (2,)), ((0,), (0,))))
