"""Turns a call whose spec `quantizes` into quantisers and a product of their results.

A gets a scale for each block of K in each row. That needs no more than a tile, and the main loop
applies it. B gets one scale for each row, which the epilogue applies. Finding those takes a pass
of its own, so a much smaller A trades places with B.
"""

import functools
import math
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, HALVES
from jax_cutlass._base.labels import spread
from jax_cutlass._base.placement import divided_axes, on_each_device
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
from jax_cutlass._primitive.ragged import group_ends
from jax_cutlass._primitive.sharding.assignment import (
    MeshAxes,
    auto_size,
    axes_by_label,
    mesh_axes,
    mesh_of,
    until,
)
from jax_cutlass._primitive.sharding.per_device import DeviceSplit, Run

# Computes a quantiser's results, as `run(*inputs, quantizer=quantizer)`.
RunQuantizer = Callable[..., Sequence[jax.Array]]


def why_not_in_float8(spec: GemmSpec, avals: Sequence[Any]) -> str | None:
    if any(spec.scalings) or not {*spec.factor_dtypes(avals)} <= {*HALVES, FLOAT32}:
        return "its factors are not floats of 16 or 32 bits"
    if not all(isinstance(size, int) and size > 0 for aval in avals for size in aval.shape):
        return "its shape is empty or symbolic"
    if not spec.contracted:
        return "it sums nothing"
    is_divided = auto_size(mesh_of(avals)) > 1 or any(map(divided_axes, avals))
    if spec.sums_groups and (
        is_divided or len(spec.contracted) > 1 or len(avals[spec.places.group_sizes[0]].shape) > 1
    ):
        return "groups divide its sum, and so does a batch or a mesh outside shard_map"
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
    # Whether the factor may have to move between devices before it is quantised.
    gathers: bool

    def copy_of(self, output: int) -> Copy:
        return Copy(output, self.is_transposed, self.has_blocks)


def forms_of(spec: GemmSpec, avals: Sequence[Any], gathered: Collection[int] = ()) -> list[Form]:
    """Returns the form of A and of each B.

    A factor is quantised where it lies, so that any gather moves 8 bits. Those at the places
    `gathered` have a reader that needs 16 bits, so they are quantised after the gather they share.
    """
    may_swap = spec.products == 1 and not spec.ragged
    blocked = int(may_swap and 2 * avals[0].size <= avals[1].size)
    summed = tuple(label for label in spec.inputs[blocked] if label in spec.contracted)
    shared = {*spec.a} & {*spec.b} | {spec.ragged.groups if spec.ragged else None}
    places = spec.places.values
    given = [axes_by_label(spec.inputs[i], avals[i].sharding.spec) for i in places]
    split = DeviceSplit.of(spec, avals)
    sharded = [dict(split.factors) if i in gathered else given[i] for i in places]
    if not _keeps_k_in_step(spec, avals, sharded):
        taken = mesh_axes(split.contracted)
        free = ({x: until(own[x], taken) for x in own if x not in summed} for own in sharded)
        sharded = [{**own, **split.contracted} for own in free]
    # Over Auto axes, only the outermost axis of a flattened K can stay divided. So K keeps its axes
    # if the innermost has several whole blocks, as a sequence has that devices may share.
    is_automatic = auto_size(mesh_of(avals)) > 1
    sizes = spec.sizes([aval.shape for aval in avals]) if is_automatic else {}
    divisible = {label for label, size in sizes.items() if size > BLOCK and size % BLOCK == 0}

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
        rows, columns = axes[first:second], axes[second:]
        apart = (own for own in (rows, columns) if own[1:] and wanted[own[-1]] in divisible)
        layout = Layout(
            tuple(map(labels.index, wanted)),
            Matrices(axes[:first], rows, columns, sum(apart, ())),
            tuple(sharded[place].get(label, ()) for label in wanted),
        )
        moves = layout.mesh_axes != tuple(given[place].get(label, ()) for label in wanted)
        may_move = len(summed) > 1 and is_automatic
        return Form(layout, is_transposed, place == blocked, moves or may_move)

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


def keeps_blocks_whole(
    spec: GemmSpec, avals: Sequence[Any], known: Mapping[int, int], devices: int | None = None
) -> bool:
    """Whether each device is sure to get whole blocks of K, however XLA divides the call.

    `known` has the number of parts of some labels. Any other may be cut as finely as `devices`
    allows, which by default counts those of the Auto axes.
    """
    if (devices := devices or auto_size(mesh_of(avals))) == 1:
        return True
    sizes, form = spec.sizes([aval.shape for aval in avals]), forms_of(spec, avals)[0]
    places = form.layout.matrices.parts_of_k(form.is_transposed)[-1]
    labels = [spec.a[form.layout.order[place]] for place in places]
    outer, *inner = (known.get(label, math.gcd(sizes[label], devices)) for label in labels)
    k = math.prod(sizes[label] for label in labels)
    return math.prod(inner) == 1 and (outer == 1 or k % (outer * BLOCK) == 0)


def quantize(
    layout: Layout,
    quantizer: Quantizer,
    operands: Sequence[Any],
    outputs: Sequence[Any],
    run: RunQuantizer = quantize_p.bind,
) -> list[jax.Array]:
    """Returns each copy's values, and then its scales.

    `outputs` are the program's, which only the copies without blocks read.
    """
    if not layout.is_in_order:
        operands, outputs = (
            [lax.transpose(x, layout.order) for x in own] for own in (operands, outputs)
        )
    whole = [copy for copy in quantizer.copies if not copy.has_blocks]
    if len({copy.is_transposed for copy in whole}) > 1:
        # XLA would read the factor once for each axis.
        blocks = tuple(replace(copy, has_blocks=True, has_values=False) for copy in whole)
        found = _bind(layout, replace(quantizer, copies=blocks), operands, run)
        ranks = (len(layout.matrices.kept(copy.is_transposed)) for copy in whole)
        scales = [x.max(tuple(range(n, x.ndim))) for x, n in zip(found, ranks, strict=True)]
    else:
        summed = layout.matrices.summed
        scales = [scale_along(outputs[own.output], summed(own.is_transposed)) for own in whole]
    written, given = iter(_bind(layout, quantizer, [*operands, *scales], run)), iter(scales)
    sources = ((written, written if copy.has_blocks else given) for copy in quantizer.copies)
    return [next(source) for pair in sources for source in pair]


def _bind(
    layout: Layout, quantizer: Quantizer, inputs: Sequence[Any], run: RunQuantizer
) -> Sequence[jax.Array]:
    run = functools.partial(run, quantizer=quantizer)
    mesh = mesh_of(list(map(jax.typeof, inputs)))
    if not mesh.explicit_axes:
        return run(*inputs)
    return on_each_device(mesh, run, inputs, *quantizer.partition_specs(layout.mesh_axes))


def _gemm(*inputs: Any, spec: GemmSpec) -> Sequence[jax.Array]:
    return gemm(spec, *inputs)


def multiply(
    spec: GemmSpec, shape: Sequence[int], *inputs: Any, run: Run = _gemm
) -> Sequence[jax.Array]:
    """Runs the call on its inputs, among which each factor has become its values and its scales.

    `shape` is that of A before it was quantised and padded.
    """
    k = math.prod(shape[spec.a.index(label)] for label in spec.contracted)
    count = 2 * (1 + spec.products)
    factors, others = [inputs[i : i + 2] for i in range(0, count, 2)], inputs[count:]
    a, b = (tuple(x for x in own if x not in spec.contracted) for own in (spec.a, spec.b))
    if factors[0][1].ndim == len(a):
        a, b, factors = b, a, factors[::-1]
    (values, scale), *matrices = factors
    grouping, operands = others[: bool(spec.ragged)], others[bool(spec.ragged) :]
    summed = spec.contracted[: values.ndim - len(a)]
    is_padded = (
        k != math.prod(values.shape[len(a) :]) and jax.typeof(values).sharding.spec[-1] is None
    )
    quantized = replace(
        spec,
        a=a + summed,
        b=b + summed,
        program=spec.program.with_scales(spec.products),
        operands=(*[b] * spec.products, *spec.operands),
        has_factor_scales=True,
        donated=tuple(spec.products + number for number in spec.donated),
        config=inherited(spec.config),
        unpadded=(*spec.unpadded, *[(summed[-1], k)] * is_padded),
        scalings=(Scaling(BFLOAT16, ((summed[-1], BLOCK),)), None),
        quantizes=False,
    )
    of_b, scales = zip(*matrices, strict=True)
    return run(values, *of_b, *grouping, scale, *scales, *operands, spec=quantized)


def in_float8(
    *inputs: Any, spec: GemmSpec, run: Run = _gemm, run_quantizer: RunQuantizer = quantize_p.bind
) -> Sequence[jax.Array]:
    """Runs the call by itself, with a quantiser for each factor."""
    avals = list(map(jax.typeof, inputs))
    if why_not_in_float8(spec, avals):
        return run(*inputs, spec=replace(spec, quantizes=False))
    copies: list[jax.Array] = []
    for form, factor, labels in zip(forms_of(spec, avals), inputs, spec.inputs, strict=False):
        quantizer = Quantizer.reading(factor.dtype, form.layout.matrices, form.copy_of(0))
        operands, output = [factor], factor
        if spec.ragged and spec.sums_groups:
            # Rows after the last group may hold anything, and must not reach a scale.
            (sizes,), axis = spec.named(inputs).group_sizes, labels.index(spec.ragged.rows)
            count = group_ends(spec.ragged, sizes, factor.shape[axis])[-1]
            operands.append(is_used := jnp.arange(factor.shape[axis], dtype=count.dtype) < count)
            quantizer = quantizer.masked_along(axis)
            output = jnp.where(spread(is_used, (spec.ragged.rows,), labels), factor, 0)
        copies += quantize(form.layout, quantizer, operands, [output], run_quantizer)
    return multiply(spec, inputs[0].shape, *copies, *inputs[1 + spec.products :], run=run)
