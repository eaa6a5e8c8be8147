"""Turns a call whose spec `quantizes` into quantisers and a product of their results.

A gets a scale for each block of K in each row. That needs no more than a tile, and the main loop
applies it. B gets one scale for each row, which the epilogue applies. Finding those takes a pass
of its own, so a much smaller A trades places with B.
"""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, HALVES
from jax_cutlass._base.placement import on_each_device
from jax_cutlass._epilogue.program import Builder, Node, Program
from jax_cutlass._kernels.config import inherited
from jax_cutlass._kernels.problem import BLOCK
from jax_cutlass._kernels.quantizing import Copy
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.float8.quantizer import (
    Matrices,
    Quantizer,
    quantize_p,
    scale_along,
)
from jax_cutlass._primitive.gemm_spec import GemmSpec, Scaling
from jax_cutlass._primitive.sharding.assignment import MeshAxes, axes_by_label, mesh_of

# A factor's values in float8, and its scales.
Quantized = tuple[jax.Array, jax.Array]


def why_not_in_float8(spec: GemmSpec, avals: Sequence[Any]) -> str | None:
    if any(spec.scalings) or not {*spec.factor_dtypes(avals)} <= {*HALVES, FLOAT32}:
        return "its factors are not floats of 16 or 32 bits"
    if not all(isinstance(size, int) and size > 0 for aval in avals for size in aval.shape):
        return "its shape is empty or symbolic"
    if not spec.contracted:
        return "it sums nothing"
    if spec.ragged and spec.ragged.rows in spec.contracted:
        return "groups divide its sum, which float8 instructions cannot follow"
    return None


@dataclass(frozen=True)
class Layout:
    """How a quantiser sees a factor. Products that agree on it can share one."""

    # XLA first puts the axes in this order, if K's are not next to each other.
    order: tuple[int, ...]
    matrices: Matrices
    # Those of each axis, once in order.
    mesh_axes: tuple[MeshAxes, ...]

    @property
    def is_in_order(self) -> bool:
        return self.order == self.matrices.space


@dataclass(frozen=True)
class Form:
    """What a product needs of one factor."""

    layout: Layout
    is_transposed: bool
    has_blocks: bool

    def copy_of(self, output: int) -> Copy:
        return Copy(output, self.is_transposed, self.has_blocks)


def forms_of(spec: GemmSpec, avals: Sequence[Any]) -> list[Form]:
    """For A and each B."""
    may_swap = spec.products == 1 and not spec.ragged
    blocked = int(may_swap and 2 * avals[0].size <= avals[1].size)
    summed = tuple(label for label in spec.inputs[blocked] if label in spec.contracted)
    shared = {*spec.a} & {*spec.b} | {spec.ragged.groups if spec.ragged else None}
    places = spec.places.values
    sharded = [axes_by_label(spec.inputs[i], avals[i].sharding.spec) for i in places]
    if not _keeps_k_in_step(spec, avals, sharded):
        sharded = [{x: own[x] for x in own if x not in summed} for own in sharded]

    def form(place: int) -> Form:
        labels = wanted = spec.inputs[place]
        start = labels.index(summed[0])
        if labels[start : start + len(summed)] != summed:
            wanted = (*(label for label in labels if label not in summed), *summed)
            start = len(labels) - len(summed)
        is_transposed = start + len(summed) < len(labels)
        batch = next(i for i, label in enumerate(wanted) if label not in shared or i == start)
        first, second = (start, start + len(summed)) if is_transposed else (batch, start)
        axes = tuple(range(len(labels)))
        layout = Layout(
            tuple(map(labels.index, wanted)),
            Matrices(axes[:first], axes[first:second], axes[second:]),
            tuple(sharded[place].get(label, ()) for label in wanted),
        )
        return Form(layout, is_transposed, place == blocked)

    return list(map(form, places))


def _keeps_k_in_step(
    spec: GemmSpec, avals: Sequence[Any], sharded: Sequence[dict[int, MeshAxes]]
) -> bool:
    """Whether the factors' Ks still match, when each device flattens and pads its own part."""
    if len({tuple(map(own.get, spec.contracted)) for own in sharded}) == 1:
        return True
    (label, *others), mesh = spec.contracted, mesh_of(avals)
    k = avals[0].shape[spec.a.index(label)]
    parts = (math.prod(mesh.shape[axis] for axis in own.get(label, ())) for own in sharded)
    return not others and all(k % (count * BLOCK) == 0 for count in parts)


def quantize(
    layout: Layout, quantizer: Quantizer, operands: Sequence[Any], outputs: Sequence[Any]
) -> list[Quantized]:
    """For each copy. `outputs` are the program's, which only the copies without blocks read."""
    whole = [copy for copy in quantizer.copies if not copy.has_blocks]
    if len({copy.is_transposed for copy in whole}) > 1:
        # XLA would read the factor once for each axis.
        blocks = tuple(replace(copy, has_blocks=True, has_values=False) for copy in whole)
        scales = [own.max(-1) for own in _bind(layout, replace(quantizer, copies=blocks), operands)]
    else:
        summed = layout.matrices.summed
        scales = [scale_along(outputs[own.output], summed(own.is_transposed)) for own in whole]
    written, given = iter(_bind(layout, quantizer, [*operands, *scales])), iter(scales)
    return [(next(written), next(written if own.has_blocks else given)) for own in quantizer.copies]


def _bind(layout: Layout, quantizer: Quantizer, inputs: Sequence[Any]) -> Sequence[jax.Array]:
    run = functools.partial(quantize_p.bind, quantizer=quantizer)
    mesh = mesh_of(list(map(jax.typeof, inputs)))
    if not mesh.explicit_axes:
        return run(*inputs)
    return on_each_device(mesh, run, inputs, *quantizer.partition_specs(layout.mesh_axes))


def multiply(
    spec: GemmSpec, k: int, factors: Sequence[Quantized], others: Sequence[Any]
) -> Sequence[jax.Array]:
    """`k` is K's length before padding. `others` are the call's inputs after its factors."""
    label = spec.contracted[0]
    a, b = (tuple(x for x in own if x not in spec.contracted) for own in (spec.a, spec.b))
    if factors[0][1].ndim == len(a):
        a, b, factors = b, a, factors[::-1]
    (values, scale), *matrices = factors
    grouping, operands = others[: bool(spec.ragged)], others[bool(spec.ragged) :]
    is_padded = k != values.shape[-1] and jax.typeof(values).sharding.spec[-1] is None
    quantized = replace(
        spec,
        a=(*a, label),
        b=(*b, label),
        program=_with_scales(spec.program, len(spec.operands)),
        operands=(*spec.operands, *[b] * spec.products),
        config=inherited(spec.config),
        unpadded=(*spec.unpadded, *[(label, k)] * is_padded),
        scalings=(Scaling(BFLOAT16, ((label, BLOCK),)), None),
        quantizes=False,
    )
    of_b, scales = zip(*matrices, strict=True)
    return gemm(quantized, values, *of_b, *grouping, scale, *operands, *scales)


def _with_scales(program: Program, first_operand: int) -> Program:
    def scale(builder: Builder, node: Node) -> int | None:
        if node.operation != "product":
            return None
        operand = builder.add("operand", (), FLOAT32, first_operand + node.detail)
        return builder.apply("mul", builder.add("product", (), node.dtype, node.detail), operand)

    return program.rewritten(scale)


def length_of_k(spec: GemmSpec, a: Any) -> int:
    return math.prod(a.shape[spec.a.index(label)] for label in spec.contracted)


def in_float8(*inputs: Any, spec: GemmSpec) -> Sequence[jax.Array]:
    """The call by itself, with a quantiser for each factor."""
    avals = list(map(jax.typeof, inputs))
    if why_not_in_float8(spec, avals):
        return gemm(replace(spec, quantizes=False), *inputs)
    factors = []
    for form, factor in zip(forms_of(spec, avals), inputs, strict=False):
        layout, ordered = form.layout, [jax.lax.transpose(factor, form.layout.order)]
        quantizer = Quantizer.reading(factor.dtype, layout.matrices, form.copy_of(0))
        factors += quantize(layout, quantizer, ordered, ordered)
    return multiply(spec, length_of_k(spec, inputs[0]), factors, inputs[len(factors) :])
