"""Estimates how much time a kernel saves over what XLA would run in its place."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import Var
from jax.sharding import PartitionSpec

from jax_cutlass._epilogue.dtypes import bits
from jax_cutlass._epilogue.graph import Atom, variables
from jax_cutlass._epilogue.operations import aval_of
from jax_cutlass._epilogue.program import labels_of
from jax_cutlass._fusion import xla
from jax_cutlass._fusion.dataflow import Dataflow, Region
from jax_cutlass._fusion.equations import size_in_bytes
from jax_cutlass._fusion.kernel import Epilogue, Kernel
from jax_cutlass._fusion.memory import Memory
from jax_cutlass._fusion.shards import Shard, shard_of
from jax_cutlass._fusion.sites import Input
from jax_cutlass._kernels import cost
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._kernels.problem import Reduction, Tensor
from jax_cutlass._kernels.recipe import recipe_for


def _aval(source: Input) -> Any:
    """An input's type as the primitive gets it."""
    aval = aval_of(source.atom)
    kept = [axis for axis, label in enumerate(source.axes) if label is not None]
    spec = PartitionSpec(*(aval.sharding.spec[axis] for axis in kept))
    return aval.update(
        shape=tuple(aval.shape[axis] for axis in kept),
        dtype=source.dtype,
        sharding=aval.sharding.update(spec=spec),
    )


class Appraiser:
    """Compares kernels for one region with what runs there otherwise."""

    def __init__(self, flow: Dataflow, memory: Memory, region: Region, device: Device) -> None:
        self._flow, self._memory, self._device = flow, memory, device
        self._site = site = region.site
        self.library = xla.library_call(flow, memory, region)
        spec, inputs = site.spec, site.inputs
        if not site.is_ours:
            spec, inputs = (
                spec.bare((inputs[0].dtype, inputs[1].dtype), spec.result_dtypes[:1]),
                inputs[:2],
            )
        # The existing kernel, or one bare product.
        self.plain = shard_of(spec, [_aval(source) for source in inputs])
        sizes = self.plain.flat.sizes
        self._shards = site.elements // math.prod(sizes[label] for label in self.plain.spec.space)

    def saved_seconds(self, epilogue: Epilogue, is_reread: bool) -> float:
        """What XLA no longer runs after the product, less what it runs only for this epilogue."""
        saved = xla.epilogue_seconds(
            self._flow, epilogue, self.library, is_reread, self._shards, self._device
        )
        arrays = [s.atom for s in epilogue.operands if aval_of(s.atom).size == self._site.elements]
        for atom in arrays:
            if isinstance(atom, Var) and not self._memory.holds(atom):
                saved -= self._side_seconds(size_in_bytes(atom) / self._shards)
        return saved - self._state_copy_seconds(epilogue, arrays)

    def lost_seconds(self, kernel: Kernel) -> float:
        """How much longer the kernel takes than the site's own equations."""
        site, problem = self._site, self.plain.flat.problem
        shard = shard_of(kernel.spec, [_aval(source) for source in kernel.inputs])
        ours = self._kernel_seconds(shard) + self._copy_seconds(shard, kernel.inputs)
        plain, copies = (
            self._kernel_seconds(self.plain),
            self._copy_seconds(self.plain, site.inputs),
        )
        if site.is_ours:
            return ours - plain - copies

        count = site.spec.products
        theirs = count * xla.dot_seconds(problem, plain, self._device)
        if casts := [(s, source) for s in site.inputs if (source := self.cast_source(s))]:
            # XLA either runs the casts first, as we must, or does them in the dot.
            sizes = [(self._factor_bytes(s), self._factor_bytes(source)) for s, source in casts]
            seconds = [self._side_seconds(after + before) for after, before in sizes]
            extra = sum(before - after for after, before in sizes) / count
            converting = count * xla.converting_dot_seconds(problem, extra, self._device)
            theirs = min(
                theirs + sum(seconds), max(converting, theirs) if extra > 0 else converting
            )
            read = [source.atom for source in kernel.inputs]
            ours += sum(
                time
                for (source, _), time in zip(casts, seconds, strict=True)
                if any(source.atom is atom for atom in read)
            )
        return ours - theirs - copies

    def cast_source(self, factor: Input) -> Input | None:
        """The stored array that a factor is a cast of, if nothing but this site wants the cast."""
        flow, var = self._flow, factor.atom
        if not isinstance(var, Var) or var not in flow.steps or var in flow.outputs:
            return None
        eqn = flow.steps[var].eqn
        source = eqn.invars[0] if eqn.primitive.name == "convert_element_type" else None
        if not isinstance(source, Var) or not self._memory.holds(source):
            return None
        if any(user not in self._site.equations for user in flow.users[var]):
            return None
        return replace(factor, atom=source, dtype=aval_of(source).dtype)

    def _kernel_seconds(self, shard: Shard) -> float:
        problem = shard.flat.problem
        tiling = choose(problem, shard.spec.config, self._device)
        seconds = cost.seconds(problem, tiling, self._device)
        if any(isinstance(result, Reduction) for result in problem.results):
            # Partials are written once, and read once to be folded.
            shapes = recipe_for(problem, tiling, self._device).partials_shapes.values()
            seconds += self._pass_seconds(2 * 4 * sum(map(math.prod, shapes)))
        return seconds

    def _copy_seconds(self, shard: Shard, inputs: Sequence[Input]) -> float:
        """For the arrays that a kernel cannot read or write as they lie."""
        flat, problem = shard.flat, shard.flat.problem
        copied = [
            math.prod(flat.sizes[label] for label in order) * source.dtype.itemsize
            for source, order in zip(inputs, flat.input_orders, strict=False)
            if order != tuple(label for label in labels_of(source.axes) if label in order)
        ]
        copied += [
            tensor.bytes(problem.batch)
            for tensor, result, order in zip(
                problem.results, shard.spec.results, flat.result_orders, strict=True
            )
            if isinstance(tensor, Tensor) and order != result.labels
        ]
        # Reading across lines wastes most of each sector.
        copied += [
            4 * tensor.bytes(problem.batch)
            for tensor in problem.operands
            if tensor.row_stride and tensor.column_stride and not tensor.is_dense
        ]
        return sum(self._pass_seconds(2 * size) for size in copied)

    def _state_copy_seconds(self, epilogue: Epilogue, arrays: Sequence[Atom]) -> float:
        """XLA updates an optimizer's state in place, but must copy it around a custom call."""
        flow, width = self._flow, self._site.inputs[0].dtype.itemsize
        given = [aval_of(var) for var in variables(arrays) if var not in flow.definitions]
        updated = [
            var
            for var in epilogue.stored
            if var in flow.outputs and aval_of(var) in given and aval_of(var).dtype.itemsize > width
        ]
        return sum(
            self._pass_seconds(2 * size_in_bytes(var) / self._shards)
            for var in updated[: len(given)]
        )

    def _factor_bytes(self, factor: Input) -> float:
        sizes = self.plain.flat.sizes
        return math.prod(sizes[label] for label in labels_of(factor.axes)) * bits(factor.dtype) / 8

    def _side_seconds(self, traffic: float) -> float:
        """A kernel that waits for nothing. XLA merges or overlaps those, which hides the launch."""
        return xla.memory_seconds(traffic, self._device)

    def _pass_seconds(self, traffic: float) -> float:
        return xla.pass_seconds(traffic, self._device)
