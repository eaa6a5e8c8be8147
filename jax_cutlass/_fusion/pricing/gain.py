"""Estimates how much time a kernel saves over what XLA would run in its place."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var
from jax.sharding import PartitionSpec

from jax_cutlass._base.dtypes import bits
from jax_cutlass._base.jaxprs import Atom, aval_of, size_in_bytes, variables
from jax_cutlass._base.labels import labels_of
from jax_cutlass._fusion.analysis.candidates import Candidate, Epilogue
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.factors import source_bits
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._fusion.pricing import xla
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._kernels.planning import estimated_seconds, recipe_for
from jax_cutlass._kernels.problem import Partials, Tensor
from jax_cutlass._primitive.dots import Input
from jax_cutlass._primitive.lowering.local_problem import LocalProblem, local_problem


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
    """Prices the candidates for one region. A gain is `saved_seconds` less `lost_seconds`."""

    def __init__(
        self, flow: Dataflow, residency: Residency, region: SiteRegion, device: Device
    ) -> None:
        self._flow, self._residency, self._device = flow, residency, device
        self._site = site = region.site
        self.xla_dot = xla.dot_call(flow, residency, region)
        spec, inputs = site.spec, site.inputs
        if not site.is_ours:
            spec, inputs = (
                spec.bare((inputs[0].dtype, inputs[1].dtype), spec.result_dtypes[:1]),
                (*inputs[:2], *spec.grouping(inputs)),
            )
        # The existing kernel, or one bare product.
        self.plain = local_problem(spec, [_aval(source) for source in inputs])
        sizes = self.plain.folded.sizes
        self._shards = site.elements // math.prod(sizes[label] for label in self.plain.spec.space)

    def saved_seconds(self, epilogue: Epilogue, is_reread: bool) -> float:
        """The time of XLA's passes that the epilogue replaces, less those that write operands."""
        saved = xla.epilogue_seconds(
            self._flow, epilogue, self.xla_dot, is_reread, self._shards, self._device
        )
        arrays = [s.atom for s in epilogue.operands if aval_of(s.atom).size == self._site.elements]
        for atom in arrays:
            if isinstance(atom, Var) and not self._residency.holds(atom):
                saved -= self._side_seconds(size_in_bytes(atom) / self._shards)
        return saved - self._state_copy_seconds(epilogue, arrays)

    def lost_seconds(self, candidate: Candidate) -> float:
        """How much longer the kernel takes than the site's own equations."""
        local = local_problem(candidate.spec, [_aval(source) for source in candidate.inputs])
        ours = self._kernel_seconds(local) + self._copy_seconds(local, candidate.inputs)
        read = [source.atom for source in candidate.inputs]
        for factor, width in self._prepared:
            if any(factor.atom is atom for atom in read):
                ours += self._preparing_seconds(factor, width)
        return ours + self._wider_sum_seconds() - self._own_seconds

    def _wider_sum_seconds(self) -> float:
        """Extra time on the network, if Auto axes turn out to shard a long K.

        We would then sum float32 accumulators over the devices, where XLA sums 16-bit results.
        """
        site, problem = self._site, self.plain.folded.problem
        product = aval_of(site.outputs[0])
        mesh = product.sharding.mesh
        is_auto = any(mesh.shape[axis] > 1 for axis in mesh.auto_axes)
        if site.is_ours or not is_auto or problem.k <= min(problem.m, problem.n):
            return 0.0
        extra = problem.accumulator.itemsize - product.dtype.itemsize
        return (
            site.spec.products
            * site.elements
            * extra
            / self._device.profile.xla.network_bytes_per_second
        )

    @functools.cached_property
    def _prepared(self) -> list[tuple[Input, int]]:
        """The factors that XLA can cast or scale as it loads them, and their stored bit widths."""
        factors = () if self._site.is_ours else self._site.inputs[: 1 + self._site.spec.products]
        widths = ((f, source_bits(self._flow, self._residency, self._site, f)) for f in factors)
        return [(factor, width) for factor, width in widths if width is not None]

    @functools.cached_property
    def _own_seconds(self) -> float:
        """The time of the site's own equations, as they stand."""
        site, problem, device = self._site, self.plain.folded.problem, self._device
        plain, copies = (
            self._kernel_seconds(self.plain),
            self._copy_seconds(self.plain, site.inputs),
        )
        if site.is_ours:
            return plain + copies
        count = site.spec.products
        dots = count * xla.dot_seconds(problem, plain, device)
        if not self._prepared:
            return dots + copies
        # XLA either prepares the factors first, as we must, or does so in the dot.
        before = sum(self._preparing_seconds(factor, width) for factor, width in self._prepared)
        extra = sum(self._elements(f) * (width - bits(f.dtype)) / 8 for f, width in self._prepared)
        inside = count * xla.converting_dot_seconds(problem, extra / count, device)
        return copies + min(dots + before, inside if extra < 0 else max(inside, dots))

    def _preparing_seconds(self, factor: Input, width: int) -> float:
        return self._side_seconds(self._elements(factor) * (width + bits(factor.dtype)) / 8)

    def _kernel_seconds(self, local: LocalProblem) -> float:
        problem = local.folded.problem
        tiling = choose(problem, local.spec.config, self._device)
        seconds = estimated_seconds(problem, tiling, self._device)
        if any(isinstance(result, Partials) for result in problem.results):
            # Partials are written once, and read once to be folded.
            shapes = recipe_for(problem, tiling, self._device).partials_shapes.values()
            seconds += self._pass_seconds(2 * 4 * sum(map(math.prod, shapes)))
        return seconds

    def _copy_seconds(self, local: LocalProblem, inputs: Sequence[Input]) -> float:
        """For XLA's transposing copies of arrays that the kernel cannot use as they lie."""
        folded, problem = local.folded, local.folded.problem
        copied: list[float] = [
            math.prod(folded.sizes[label] for label in order) * source.dtype.itemsize
            for source, order in zip(inputs, folded.input_orders, strict=False)
            if order != tuple(label for label in labels_of(source.axes) if label in order)
        ]
        copied += [
            tensor.bytes(problem.batch)
            for tensor, result, order in zip(
                problem.results, local.spec.results, folded.result_orders, strict=True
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

    def _elements(self, factor: Input) -> int:
        return math.prod(self.plain.folded.sizes[label] for label in labels_of(factor.axes))

    def _side_seconds(self, traffic: float) -> float:
        """For a pass that does not need the GEMM. XLA merges it with others: it has no launch."""
        return xla.memory_seconds(traffic, self._device)

    def _pass_seconds(self, traffic: float) -> float:
        return xla.pass_seconds(traffic, self._device)
