"""One device's share of the primitive, as a custom call to our kernels."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jax_cutlass._base.blocks import refined
from jax_cutlass._base.compat.scheduling import lasting
from jax_cutlass._base.dtypes import bits
from jax_cutlass._base.integers import divide_up
from jax_cutlass._base.labels import Labels, is_in_order, spread, unspread
from jax_cutlass._epilogue.reducers import SUM_DIFFERENCE
from jax_cutlass._epilogue.results import Result
from jax_cutlass._kernels import plan, ports
from jax_cutlass._kernels.factors import scale_vector
from jax_cutlass._kernels.outpaced import is_outpaced
from jax_cutlass._kernels.planning import estimated_seconds, recipe_for
from jax_cutlass._kernels.problem import Partials, Problem
from jax_cutlass._kernels.tiling import Tiling
from jax_cutlass._primitive.gemm_spec import GemmSpec, result_shape
from jax_cutlass._primitive.lowering.folding import Folded, fold_axes, summed_outside
from jax_cutlass._primitive.lowering.misaligned_slices import VECTOR_BYTES, with_suspects_copied
from jax_cutlass._primitive.lowering.outer_scales import (
    with_outer_scales,
)
from jax_cutlass._primitive.lowering.pooling import pool, pooled_spec
from jax_cutlass._primitive.ragged import grouped_operands, with_zero_group
from jax_cutlass._primitive.reference import apply_epilogue, reference
from jax_cutlass._primitive.sharding.assignment import mesh_of
from jax_cutlass._runtime.target import Target
from jax_cutlass._runtime.tuning import select


def check_shapes_are_known(inputs: Sequence[jax.Array]) -> None:
    if not all(isinstance(size, int) for array in inputs for size in array.shape):
        raise ValueError(
            "cutlass_gemm picks its GPU kernel by shape, so it cannot be lowered for symbolic "
            f"shapes such as {inputs[0].shape}. Export it once for each shape."
        )


def run_kernels(target: Target, *inputs: jax.Array, spec: GemmSpec) -> list[jax.Array]:
    """Plans and compiles the kernels, and calls them with whatever XLA must do before and after."""
    check_shapes_are_known(inputs)
    if any(array.size == 0 for array in inputs):
        # There is nothing to multiply.
        return reference(*inputs, spec=spec)

    sizes = spec.sizes([array.shape for array in inputs])
    if outer := summed_outside(spec, sizes):
        bare = spec.partial_sums(spec.factor_dtypes(inputs), outer)
        parts = run_kernels(target, *spec.named(inputs).of_products, spec=bare)
        products = [part.sum(range(len(outer)), part.dtype) for part in parts]
        return apply_epilogue(spec, sizes, products, spec.named(inputs).operands)

    spec, arrays = with_outer_scales(pooled_spec(spec), pool(spec, inputs))
    folded = fold_axes(spec.with_companions()[0], arrays)
    if is_outpaced(folded.problem, spec.config, target.device):
        return reference(*arrays, spec=spec)
    return launch(target, spec, folded, as_buffers(spec, folded, arrays))


def as_buffers(spec: GemmSpec, folded: Folded, inputs: Sequence[jax.Array]) -> list[jax.Array]:
    inputs = list(inputs)
    for place, finer in folded.scale_blocks.items():
        shape = [folded.sizes[label] for label in spec.inputs[place]]
        inputs[place] = refined(inputs[place], shape, spec.block_of(place), finer)
    buffers = list(map(_in_order, inputs, spec.inputs, folded.input_orders))
    for index in grouped_operands(spec):
        assert spec.ragged
        buffer = spec.places.operands[index]
        order = folded.input_orders[buffer]
        array = unspread(inputs[buffer], spec.inputs[buffer], order)
        buffers[buffer] = with_zero_group(spec.ragged, array, order)
    return buffers


def launch(
    target: Target,
    spec: GemmSpec,
    folded: Folded,
    buffers: list[jax.Array],
    wholes: Mapping[int, Any] = MappingProxyType({}),
    updates: Mapping[int, int] = MappingProxyType({}),
) -> list[jax.Array]:
    """Calls the kernels, and finishes their results.

    `wholes` has the type of each buffer that results are pieces of. Such a result is returned as
    that whole array. `updates` pairs an input's buffer with a whole that starts out as it.
    """
    count, (spec, companions) = len(spec.results), spec.with_companions()
    problem = folded.problem
    tiling = select(problem, spec.config, target.device, target.tuning)
    recipe = recipe_for(problem, tiling, target.device)
    for buffer, (length, padded) in recipe.paddings.items():
        # XLA does this for nothing inside the producer's kernel, and once for all consumers.
        buffers[buffer] = jnp.pad(
            buffers[buffer].reshape(-1, length), ((0, 0), (0, padded - length))
        )
    written = {
        output.buffer or 0: jax.ShapeDtypeStruct(
            recipe.partials_shapes.get(output.buffer or 0) or _stored_shape(folded, result, order),
            output.stored_dtype if isinstance(output, Partials) else output.dtype,
        )
        for output, result, order in zip(
            problem.results, spec.results, folded.result_orders, strict=True
        )
    }
    shapes = list((written | dict(wholes)).values())
    shapes += [jax.ShapeDtypeStruct((size,), np.uint8) for size in recipe.workspace_bytes]

    # Vectors and scalars are read an element at a time.
    loose = {tensor.buffer for tensor in problem.operands if not tensor.is_dense}
    loose.update(spec.places.group_sizes, spec.places.scales)
    loose -= {own.scale_tensors[0].buffer for own in problem.factors if scale_vector(own) > 1}
    arrays: list[Any] = [*buffers, *shapes]
    needs = [
        (
            divide_up(math.prod(array.shape) * bits(array.dtype), 8),
            array.dtype.itemsize if index in loose else VECTOR_BYTES,
        )
        for index, array in enumerate(arrays)
    ]
    in_place = _aliases(spec, problem, tiling, arrays) | dict(updates)
    steps, images = plan.encode(recipe.launches, needs, target.compile, list(in_place.items()))
    aliases = {operand: result - len(buffers) for operand, result in in_place.items()}
    call = jax.ffi.ffi_call(target.call_name, shapes, input_output_aliases=aliases)
    buffers = with_suspects_copied(buffers, needs, target.suspects)
    has_peers = mesh_of(list(map(jax.typeof, buffers))).size > 1
    with lasting(estimated_seconds(problem, tiling, target.device) if has_peers else None):
        arrays = [*buffers, *call(*buffers, plan=steps, images=images)]
    # Given `b.at[1].set(gemm(b[1], w))`, XLA would have the kernel read and write inside `b` at
    # once. A barrier gives the result a buffer of its own, and slices are still read in place.
    outputs = [
        array if result.is_stacked else lax.optimization_barrier(array)
        for output, result in zip(problem.results, spec.results, strict=True)
        for array in [arrays[output.buffer or 0]]
    ]
    return [
        outputs[index]
        if problem.results[index].buffer in wholes
        else _finish(
            folded,
            index,
            spec.results[index],
            outputs[index],
            [outputs[i] for i in companions[index]],
        )
        for index in range(count)
    ]


def _aliases(spec: GemmSpec, problem: Problem, tiling: Tiling, arrays: list[Any]) -> dict[int, int]:
    """Pairs each operand that nothing reads afterwards with a result of the same layout, if any.

    That result may then overwrite it: a warp has loaded a slice before it stores that slice, and no
    other warp uses it. A tile may load rows beyond its group's end, but drops what they give.
    """
    if tiling.split_k > 1:
        return {}
    aliases: dict[int, int] = {}
    for operand in (problem.operands[index] for index in spec.donated):
        if not ports.operand_port(operand, tiling).uses_tma:
            continue
        assert operand.buffer is not None
        for result in problem.results:
            assert result.buffer is not None
            same = result == replace(operand, buffer=result.buffer)
            same = same and arrays[operand.buffer].shape == arrays[result.buffer].shape
            if same and result.buffer not in aliases.values():
                aliases[operand.buffer] = result.buffer
                break
    return aliases


def _in_order(array: jax.Array, labels: Labels, order: Labels) -> jax.Array:
    return array if is_in_order(labels, order) else unspread(array, labels, order)


def _stored_shape(folded: Folded, result: Result, order: Labels) -> tuple[Any, ...]:
    return result_shape(result if is_final(result, order) else Result(order), folded.sizes)


def is_final(result: Result, order: Labels) -> bool:
    """Whether the buffer is the result as it is. XLA copies a reshaped one into a loop's carry."""
    return bool(result.interleave) or (not result.reducer and is_in_order(result.labels, order))


def _finish(
    folded: Folded, index: int, result: Result, array: jax.Array, companions: list[jax.Array]
) -> jax.Array:
    """Turns a buffer that the kernel wrote into a result: merges partial ones, and transposes."""
    order, output = folded.result_orders[index], folded.problem.results[index]
    if is_final(result, order):
        return array
    kept = tuple(label for label in order if label in result.labels)
    reduced = tuple(axis for axis, label in enumerate(order) if label not in kept)
    if result.reducer and (isinstance(output, Partials) or result.reducer is SUM_DIFFERENCE):
        # The parts become the first axis, and are merged along with any reduced batch axes.
        axes, shape = (0, *(1 + axis for axis in reduced)), [folded.sizes[x] for x in order]
        parts, *others = (
            (jnp.moveaxis(each, -2, 0) if isinstance(output, Partials) else each).reshape(
                -1, *shape
            )
            for each in (array, *companions)
        )
        array = result.reducer.merge(
            parts, others, lambda reducer, x: lax.expand_dims(reducer.reduce(x, axes), axes)
        ).squeeze(axes)
    elif result.reducer:
        array = result.reducer.reduce(array, reduced)
    return spread(array, kept, result.labels)
