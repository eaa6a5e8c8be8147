"""vmap adds a label. Only a pair that is mapped along two different axes moves data."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp

from jax_cutlass._base.compat.rules import define_batching
from jax_cutlass._base.dtypes import accumulator_for
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.program import Builder, Node
from jax_cutlass._primitive.core import gemm, gemm_p, in_own_dtypes
from jax_cutlass._primitive.gemm_spec import GemmSpec


def _batch(
    axis_data: Any, inputs: Sequence[Any], axes: Sequence[int | None], *, spec: GemmSpec
) -> tuple[Sequence[jax.Array], list[int | None]]:
    if all(axis is None for axis in axes):
        return gemm(spec, *inputs), [None] * len(spec.results)
    inputs, axes = list(inputs), list(axes)
    a_places, *b_places = spec.factors(range(len(inputs)))
    for scaling, places in zip(spec.scalings, (a_places, sum(b_places, ())), strict=True):
        mapped = [axis for place in places if (axis := axes[place]) is not None]
        for place in places if scaling and mapped else ():
            # Values, scales and zero points have the same labels, in both halves of a pair.
            inputs[place] = _mapped_along(inputs[place], axes[place], mapped[0], axis_data.size)
            axes[place] = mapped[0]
    if spec.products == 2 and axes[1] != axes[2]:
        if None in axes[1:3]:
            return _batch_half_of_pair(axis_data, inputs, axes, spec)
        assert axes[1] is not None and axes[2] is not None
        inputs[2], axes[2] = jnp.moveaxis(inputs[2], axes[2], axes[1]), axes[1]

    new = 1 + max((label for labels in spec.inputs for label in labels), default=-1)

    def inserted(labels: Labels, axis: int | None) -> Labels:
        return labels if axis is None else (*labels[:axis], new, *labels[axis:])

    labels = list(map(inserted, spec.inputs, axes))
    (a, b, *_), group_sizes, _, operands = spec.named(labels)
    partition = spec.partition
    if partition is not None and axis_data.explicit_mesh_axis:
        partition += ((new, tuple(axis_data.explicit_mesh_axis)),)
    batched = replace(
        spec,
        a=a,
        b=b,
        operands=tuple(operands),
        space=(new, *spec.space),
        results=tuple(replace(result, labels=(new, *result.labels)) for result in spec.results),
        partition=partition,
        ragged=spec.ragged and replace(spec.ragged, sizes=group_sizes[0]),
    )
    return gemm(batched, *inputs), [0] * len(spec.results)


def _mapped_along(array: jax.Array, axis: int | None, wanted: int, size: int) -> jax.Array:
    if axis is None:
        array, axis = jax.lax.broadcast(array, (size,)), 0
    return jnp.moveaxis(array, axis, wanted)


def _batch_half_of_pair(
    axis_data: Any, inputs: list[Any], axes: list[int | None], spec: GemmSpec
) -> tuple[Sequence[jax.Array], list[int | None]]:
    """For a pair of which only one B is mapped.

    Both Bs of a call have the same labels. So the other product gets a call of its own, and enters
    this one as an operand.
    """
    shared = axes.index(None, 1, 3)
    dtypes = spec.factor_dtypes(list(map(jax.typeof, inputs)))
    accumulator = accumulator_for(*dtypes)
    places = range(len(inputs))
    factors = spec.factors(places)
    bare, own = spec.bare(dtypes, [accumulator]).on_factors(
        (factors[0], factors[shared]), spec.named(places).group_sizes
    )
    (product,), (axis,) = _batch(
        axis_data, [inputs[i] for i in own], [axes[i] for i in own], spec=bare
    )

    def renumber(builder: Builder, node: Node) -> int | None:
        if node.operation != "product":
            return None
        if node.detail == shared - 1:
            return builder.add("operand", (), accumulator, len(spec.operands))
        return builder.add("product", (), accumulator, 0)

    single = replace(
        spec,
        products=1,
        operands=(*spec.operands, spec.product_labels),
        program=spec.program.rewritten(renumber),
    )
    del inputs[shared], axes[shared]
    return _batch(axis_data, [*inputs, product], [*axes, axis], spec=single)


define_batching(gemm_p, in_own_dtypes(_batch))
