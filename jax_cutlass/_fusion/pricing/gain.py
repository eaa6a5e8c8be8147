"""Estimates how much time a kernel saves over what XLA would run in its place."""

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Var
from jax.sharding import PartitionSpec, get_abstract_mesh

from jax_cutlass._base.dtypes import FLOAT32, DType, bits
from jax_cutlass._base.jaxprs import Atom, aval_of, size_in_bytes, variables
from jax_cutlass._base.labels import Axes, labels_of
from jax_cutlass._fusion.analysis.candidates import Candidate, Epilogue
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.factors import Preparation, preparation
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._fusion.pricing import copies, xla
from jax_cutlass._fusion.pricing.absorption import Absorption, DotCall, is_merged
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._kernels.planning import estimated_seconds, recipe_for
from jax_cutlass._kernels.problem import Partials
from jax_cutlass._kernels.tiling import UnfitError
from jax_cutlass._primitive.dots import Input, label_dot
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.lowering.local_problem import LocalProblem, likely_problem
from jax_cutlass._primitive.sharding.local_pieces import shard_of


def aval_as_read(source: Input) -> Any:
    """Returns an input's type as the primitive gets it."""
    aval = aval_of(source.atom)
    kept = [axis for axis, label in enumerate(source.axes) if label is not None]
    spec = PartitionSpec(*(aval.sharding.spec[axis] for axis in kept))
    return aval.update(
        shape=tuple(aval.shape[axis] for axis in kept),
        dtype=source.dtype,
        sharding=aval.sharding.update(spec=spec),
    )


def problem_of(spec: GemmSpec, inputs: Sequence[Input]) -> LocalProblem:
    """Returns one object for all equal calls. Raises UnfitError if the product is too large."""
    types = tuple((aval_of(source.atom), source.axes, source.dtype) for source in inputs)
    return _problem(spec.without_rules(), types, get_abstract_mesh())


@functools.lru_cache(maxsize=1024)
def _problem(spec: GemmSpec, types: tuple[tuple[Any, Axes, DType], ...], _: Any) -> LocalProblem:
    """Builds a problem. The last argument is the current mesh, which counts if no input has one."""
    inputs = [Input(Var(aval), axes, dtype) for aval, axes, dtype in types]
    return likely_problem(spec, list(map(aval_as_read, inputs)))


@functools.lru_cache(maxsize=1024)
def _kernel_seconds(local: LocalProblem, device: Device) -> float:
    problem = local.folded.problem
    tiling = choose(problem, local.spec.config, device)
    seconds = estimated_seconds(problem, tiling, device)
    if any(isinstance(result, Partials) for result in problem.results):
        # Partials are written once, and read once to be folded.
        shapes = recipe_for(problem, tiling, device).partials_shapes.values()
        seconds += xla.pass_seconds(2 * FLOAT32.itemsize * sum(map(math.prod, shapes)), device)
    return seconds


def bare_problem(site: DotSite) -> LocalProblem:
    """Returns the problem of one of a site's dots, with no epilogue."""
    spec, inputs = site.spec, (*site.inputs[:2], *site.spec.named(site.inputs).group_sizes)
    return problem_of(spec.bare(spec.factor_dtypes(inputs), spec.result_dtypes[:1]), inputs)


def fills_the_gpu(dot: JaxprEqn, device: Device) -> bool:
    """Whether one of lax's dots has nothing to gain from sharing a kernel with other work."""
    labelled = label_dot(dot)
    try:
        local = problem_of(labelled.spec, labelled.inputs)
        return xla.is_long_arithmetic(local.folded.problem, device)
    except UnfitError:
        return False


class Appraiser:
    """Prices the candidates for one region. A gain is `saved_seconds` less `lost_seconds`."""

    def __init__(
        self,
        flow: Dataflow,
        residency: Residency,
        region: SiteRegion,
        device: Device,
        has_triton: bool,
    ) -> None:
        self.flow, self.residency, self.region = flow, residency, region
        self.device, self._costs, self._has_triton = device, device.profile.xla, has_triton
        self._site = site = region.site
        self.is_rewritten = False
        self._absorption = Absorption(flow, residency, region)
        self.xla_dot = self._absorption.by_cublas(has_triton)
        # The existing kernel, or one bare product.
        self.plain = problem_of(site.spec, site.inputs) if site.is_ours else bare_problem(site)
        sizes = self.plain.folded.sizes
        # How many devices share the product.
        self.shards = site.elements // math.prod(sizes[label] for label in self.plain.spec.space)

    def measure_against(self, seconds: float, copied: Sequence[Atom]) -> None:
        """Sets XLA's time for dots that a pass made, and the factors that they need copied."""
        self.is_rewritten, self._prepared = True, []
        shards = (shard_of(aval_of(atom)) for atom in copied)
        self._site_seconds = seconds - self.copy_seconds(x.size * x.dtype.itemsize for x in shards)

    @property
    def replaceable_seconds(self) -> float:
        return self._site_seconds - sum(self._preparing_seconds(*each) for each in self._prepared)

    def saved_seconds(self, epilogue: Epilogue, is_reread: bool) -> float:
        """Returns the time of XLA's passes that the epilogue replaces, less any that it adds."""
        # XLA's autotuner takes whichever of its calls is faster.
        saved = min(
            extra
            + xla.epilogue_seconds(self.flow, epilogue, call, is_reread, self.shards, self.device)
            for call, extra in self._xla_calls
        )
        arrays = [s.atom for s in epilogue.operands if aval_of(s.atom).size == self._site.elements]
        for atom in arrays:
            if isinstance(atom, Var) and not self.residency.holds(atom):
                saved -= xla.memory_seconds(size_in_bytes(atom) / self.shards, self.device)
        copied = copies.updated_state(self.flow, self._site, arrays, epilogue.stored)
        if not self._has_triton:
            copied += copies.padded_for_cublas(self.flow, epilogue.stored)
        return saved - self.copy_seconds(size_in_bytes(var) / self.shards for var in copied)

    def lost_seconds(self, candidate: Candidate) -> float:
        """Returns how much longer the kernel takes than the site's own equations."""
        local = problem_of(candidate.spec, candidate.inputs)
        transposed = copies.transposed_sizes(local, candidate.inputs, self._costs)
        ours = _kernel_seconds(local, self.device) + self.copy_seconds(transposed)
        read = [source.atom for source in candidate.inputs]
        for factor, how in self._prepared:
            if any(factor.atom is atom for atom in read):
                ours += self._preparing_seconds(factor, how)
        if not self._site.is_ours:
            parts = copies.bytes_cut_out_for_us(self.flow, self.residency, candidate.inputs)
            ours += self._side_copy_seconds(parts)
        return ours - self._site_seconds

    def padded_factors(self, candidate: Candidate) -> list[Var]:
        """Returns the factors that the kernel reads from padded copies, and the site does not."""
        if self._site.is_ours or all(t.is_aligned for t in self.plain.folded.problem.factors):
            return []
        local = problem_of(candidate.spec, candidate.inputs)
        problem = local.folded.problem
        recipe = recipe_for(problem, choose(problem, local.spec.config, self.device), self.device)
        return variables(candidate.inputs[buffer].atom for buffer in recipe.paddings)

    def error_seconds(self, candidate: Candidate) -> float:
        """Returns how far off a gain may be. It must be greater than this to count."""
        costs, bare = self._costs, self._site.spec.products * self._dot.ours
        epilogue = max(0.0, self.kernel_seconds(candidate) - bare)
        error = self.bare_error_seconds + costs.epilogue_error * epilogue
        arrays = sum(result.reducer is None for result in candidate.spec.results)
        if self._has_triton and arrays > 1:
            error += costs.reloading_error * self._dot.memory_bound_seconds
        return error

    @property
    def bare_error_seconds(self) -> float:
        return xla.error_seconds(self._site.spec.products * self._dot.ours, self.device)

    def kernel_seconds(self, candidate: Candidate) -> float:
        return _kernel_seconds(problem_of(candidate.spec, candidate.inputs), self.device)

    @property
    def is_slow_in_xla(self) -> bool:
        """Whether even a kernel with no epilogue might gain."""
        problem = self.plain.folded.problem
        if problem.groups or self.is_rewritten or self._regrouping_seconds:
            return True
        if self._dot.is_two_passes:
            return True
        if self._has_triton:
            return xla.awkwardness(problem, self.device) > 1 or self._slice_seconds > 0
        return self._dot.is_merged or self._dot.cropping_seconds > 0

    @functools.cached_property
    def _dot(self) -> xla.Dot:
        problem, ours = self.plain.folded.problem, _kernel_seconds(self.plain, self.device)
        merged = is_merged(self.flow, self.region, self._costs)
        flow, site = self.flow, self._site
        is_alone = all(flow.is_read_only_by(site, factor.atom) for factor in site.factors)
        is_alone = is_alone and flow.roots.issuperset(site.outputs)
        return xla.Dot(problem, self.device, self._has_triton, ours, merged, is_alone)

    @functools.cached_property
    def _xla_calls(self) -> list[tuple[DotCall, float]]:
        """The calls that XLA chooses from, and how much longer than a bare product each takes."""
        calls = [(self.xla_dot, 0.0)]
        triton = self._absorption.by_triton(self._costs) if self._has_triton else self.xla_dot
        if triton != self.xla_dot:
            count = self._site.spec.products
            moved = sum(map(size_in_bytes, (*triton.results, *triton.arrays)))
            extra = (moved - sum(map(size_in_bytes, self._site.outputs))) / self.shards / count
            calls.append((triton, count * (self._dot.absorbing_seconds(extra) - self._dot.seconds)))
        return calls

    @property
    def _slice_seconds(self) -> float:
        """The time to copy a layer's weights, which Triton's GEMM needs under `scan`."""
        sliced = copies.sliced_bytes(self.flow, self._site.factors)
        # cuBLASLt reads one slice in place, but the weights of merged dots are joined for it.
        share = 1 if sliced and self._dot.is_merged else self._costs.slice_copy_share
        return self._has_triton * self._side_copy_seconds(sliced) * share

    @functools.cached_property
    def _regrouping_seconds(self) -> float:
        return self._side_copy_seconds(copies.regrouped_bytes(self.flow, self._site))

    @functools.cached_property
    def _prepared(self) -> list[tuple[Input, Preparation]]:
        site = self._site
        found = ((x, preparation(self.flow, self.residency, site, x)) for x in site.factors)
        return [(factor, how) for factor, how in found if how]

    @functools.cached_property
    def _site_seconds(self) -> float:
        """The time of the site's own equations, as they stand."""
        site, dot = self._site, self._dot
        copying = self.copy_seconds(copies.transposed_sizes(self.plain, site.inputs, self._costs))
        if site.is_ours:
            return dot.ours + copying
        count = site.spec.products
        copying = max(copying, self._regrouping_seconds) + self._slice_seconds
        dots = count * dot.seconds
        before = sum(self._preparing_seconds(factor, how) for factor, how in self._prepared)
        is_sliced = any(how.is_sliced for _, how in self._prepared)
        if not self._prepared or not self._has_triton or is_sliced:
            return copying + before + dots
        # XLA either prepares the factors first, as we must, or does so in the dot.
        extra = sum(self._elements(f) * (how.bits - bits(f.dtype)) / 8 for f, how in self._prepared)
        inside = count * dot.converting_seconds(extra / count)
        return copying + min(dots + before, inside if extra < 0 else max(inside, dots))

    def _preparing_seconds(self, factor: Input, how: Preparation) -> float:
        traffic = self._elements(factor) * (how.bits + bits(factor.dtype)) / 8
        return xla.memory_seconds(traffic, self.device)

    def copy_seconds(self, sizes: Iterable[float]) -> float:
        return sum(xla.pass_seconds(2 * size, self.device) for size in sizes)

    def _side_copy_seconds(self, size: int) -> float:
        """Prices a copy that XLA merges with other passes, so that it has no launch of its own."""
        return xla.memory_seconds(2 * size / self.shards, self.device)

    def _elements(self, factor: Input) -> int:
        return math.prod(self.plain.folded.sizes[label] for label in labels_of(factor.axes))
