"""Estimates how long XLA takes for a product, and for the work that follows it."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.core import Var

from jax_cutlass._base.dtypes import FLOAT32, FLOAT64, HALVES, bits
from jax_cutlass._base.jaxprs import aval_of, size_in_bytes
from jax_cutlass._epilogue.program import Program, keep
from jax_cutlass._epilogue.weight import weight
from jax_cutlass._fusion.analysis.candidates import Epilogue
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._fusion.pricing.absorption import DotCall
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.problem import Problem, Tensor
from jax_cutlass._primitive.sharding.assignment import likely_share


def pass_seconds(traffic: float, device: Device, instructions: float = 0) -> float:
    """Returns the time of one elementwise kernel that moves `traffic` bytes."""
    arithmetic = instructions / (device.profile.xla.instructions * device.multiprocessors)
    return device.profile.xla.launch_seconds + max(memory_seconds(traffic, device), arithmetic)


def memory_seconds(traffic: float, device: Device) -> float:
    return traffic / (device.profile.memory.efficiency * device.memory_bytes_per_second)


def error_seconds(bare_seconds: float, device: Device) -> float:
    """Returns how far off a comparison with XLA may be, for a product that takes so long."""
    return device.profile.xla.error_seconds + device.profile.xla.error_share * bare_seconds


def disturbance_seconds(flow: Dataflow, residency: Residency, device: Device) -> float:
    """Returns how much XLA's own passes may lose once custom calls change what it can merge."""
    written = (v for v in flow.element_maps if residency.holds(v) and v not in residency.results)
    sizes = ((size_in_bytes(var), likely_share(aval_of(var))) for var in written)
    traffic = sum(2 * size * share for size, share in sizes if isinstance(size, int))
    return device.profile.xla.disturbed_share * memory_seconds(traffic, device)


def _matrices(problem: Problem) -> list[Tensor]:
    return [t for t in (problem.a, *problem.b, *problem.results) if isinstance(t, Tensor)]


def _bounds(problem: Problem, device: Device) -> tuple[float, float]:
    """Returns the least seconds for a bare product's traffic, and for its arithmetic."""
    traffic = sum(tensor.bytes(problem.batch) for tensor in _matrices(problem))
    width = max(bits(problem.a.dtype), bits(problem.b[0].dtype))
    costs = device.profile.xla
    slowness = width / 16 if width <= 32 and problem.allows_tf32 else costs.precise_slowness
    operations = 2 * problem.m * problem.n * problem.k * math.prod(problem.batch)
    rate = costs.operations * device.multiprocessors / slowness
    return memory_seconds(traffic, device), operations / rate


def is_long_arithmetic(problem: Problem, device: Device) -> bool:
    """Whether a product is bound by the tensor cores, and keeps them all busy."""
    traffic, arithmetic = _bounds(problem, device)
    return arithmetic > max(traffic, device.profile.xla.full_wave_seconds)


def awkwardness(problem: Problem, device: Device) -> float:
    """Returns how many times slower Triton's tensor cores run because of how the matrices lie."""
    costs = device.profile.xla
    if bits(problem.a.dtype) > 16:
        return 1.0
    least = min(tensor.alignment * bits(tensor.dtype) // 8 for tensor in _matrices(problem))
    if least < 16:
        return costs.odd_width if least < 4 else costs.even_width
    is_transposed = bits(problem.a.dtype) == 8 and not all(
        factor.rows_contiguous for factor in problem.factors
    )
    return costs.transposed_bytes if is_transposed else 1.0


@dataclass(frozen=True)
class Dot:
    """One bare product as XLA runs it."""

    problem: Problem
    device: Device
    has_triton: bool
    # Our own estimate for it, copies included.
    ours: float
    # Whether XLA makes one dot of it and others that share its A.
    is_merged: bool = False
    # Whether no other work could share the padding of its factors, or the cropping of its result.
    is_alone: bool = True

    @property
    def seconds(self) -> float:
        """XLA's time for the product.

        Taking XLA to be a little faster than we are, whatever the shape, keeps an error in our
        estimate from passing for a gain.
        """
        problem, costs = self.problem, self.device.profile.xla
        traffic, arithmetic = _bounds(problem, self.device)
        if problem.groups:
            # It writes a masked copy of the rows for each group, and multiplies all of those.
            copies = problem.batch[-1] * problem.a.bytes(problem.batch)
            dense = costs.dot_latency_seconds + costs.dot_overhead * max(traffic, arithmetic)
            return dense + pass_seconds(copies, self.device)
        if self.is_two_passes:
            written = FLOAT32.itemsize * problem.n * problem.k
            return traffic + 2 * pass_seconds(written, self.device)
        dtype = problem.a.dtype
        other = costs.wide_parity if dtype in (FLOAT32, FLOAT64) else costs.narrow_parity
        parity = costs.half_parity if dtype in HALVES else other
        efficient = self._latency + costs.dot_overhead * max(traffic, arithmetic)
        # Nothing is faster than memory, unless it all fits in L2.
        least = traffic * (traffic > memory_seconds(self.device.l2_bytes, self.device))
        like_ours = max(parity * self.ours, min(least, self.ours))
        if self.has_triton:
            awkward = awkwardness(problem, self.device) * arithmetic * parity
            return max(min(like_ours, efficient), awkward)
        padded = min(like_ours, efficient + self._copying_seconds)
        return padded + self.cropping_seconds + self._merging_seconds

    @property
    def is_two_passes(self) -> bool:
        """Whether XLA writes out each elementwise product, and sums the columns in another kernel.

        It does so for a vector times a small matrix, such as a router's for one token.
        """
        problem, costs = self.problem, self.device.profile.xla
        is_vector = problem.m * math.prod(problem.batch) == 1 and not problem.b[0].rows_contiguous
        is_narrow = costs.fewest_summed_columns <= problem.n <= costs.most_summed_columns
        is_small = costs.fewest_summed_rows <= problem.k <= costs.most_summed_rows
        return is_vector and is_narrow and is_small and problem.b[0].dtype in HALVES

    @property
    def memory_bound_seconds(self) -> float:
        """The time of the product's traffic, or 0 if its arithmetic takes longer."""
        traffic, arithmetic = _bounds(self.problem, self.device)
        return traffic * (traffic > arithmetic)

    def absorbing_seconds(self, extra_bytes: float) -> float:
        """Returns Triton's time, with elementwise work after it that moves `extra_bytes` more."""
        traffic, arithmetic = _bounds(self.problem, self.device)
        costs = self.device.profile.xla
        slower = arithmetic * (1 / costs.absorbing_efficiency - 1)
        traffic += memory_seconds(extra_bytes, self.device)
        return max(self.seconds + slower, min(self._latency, self.seconds) + traffic)

    def converting_seconds(self, extra_bytes: float) -> float:
        """Returns Triton's time, if it casts or scales factors and so reads `extra_bytes` more."""
        traffic, arithmetic = _bounds(self.problem, self.device)
        costs = self.device.profile.xla
        traffic += memory_seconds(extra_bytes, self.device)
        traffic /= costs.widening_efficiency if extra_bytes < 0 else 1
        return self._latency + max(traffic, arithmetic / costs.converting_efficiency)

    @property
    def _latency(self) -> float:
        """The time to start the product. Dots that are merged share one start."""
        costs = self.device.profile.xla
        return costs.dot_latency_seconds / (costs.merged_dots if self.is_merged else 1)

    @property
    def cropping_seconds(self) -> float:
        """The time that XLA takes to copy the real result out of cuBLASLt's padded one."""
        result = _matrices(self.problem)[-1]
        is_cropped = self.is_alone and bits(self.problem.a.dtype) <= 16 and not result.is_aligned
        return is_cropped * pass_seconds(2 * result.bytes(self.problem.batch), self.device)

    @property
    def _copying_seconds(self) -> float:
        """The time to pad factors for cuBLASLt, and to transpose those of 8 bits."""
        copied = [
            factor.bytes(self.problem.batch)
            for factor in self.problem.factors
            if (bits(factor.dtype) <= 16 and not factor.is_aligned and self.is_alone)
            or (bits(factor.dtype) == 8 and not factor.rows_contiguous)
        ]
        return sum(pass_seconds(2 * size, self.device) for size in copied)

    @property
    def _merging_seconds(self) -> float:
        """The time to copy the merged dots' Bs into one matrix for cuBLASLt."""
        size = self.problem.b[0].bytes(self.problem.batch)
        return self.is_merged * memory_seconds(2 * size, self.device)


@functools.lru_cache(maxsize=1024)
def _demands(program: Program, outputs: tuple[int, ...]) -> tuple[list[int], float]:
    """Returns the operands that some of a program's outputs read, and their instructions."""
    part = program.rewritten(keep, outputs)
    return part.inputs("operand"), weight(part)


def epilogue_seconds(
    flow: Dataflow,
    epilogue: Epilogue,
    xla_dot: DotCall,
    is_reread: bool,
    shards: int,
    device: Device,
) -> float:
    """Returns the time of the passes after XLA's GEMM that an epilogue makes unnecessary.

    `is_reread` says that XLA still has to go over the product's elements afterwards. `shards` is
    the number of devices that share them.
    """
    region, program = epilogue.region, epilogue.program.without_rules()
    elements = region.site.elements / shards
    first_operand, costs = len(region.site.spec.operands), device.profile.xla

    def seconds(outputs: Sequence[int], written: Sequence[Var]) -> float:
        numbers, our_instructions = _demands(program, tuple(outputs))
        operands = [epilogue.operands[i - first_operand] for i in numbers]
        arrays = [s.atom for s in operands if aval_of(s.atom).size == region.site.elements]
        moved = [*xla_dot.results, *arrays[len(xla_dot.arrays) :], *written]
        width = sum(aval_of(atom).dtype.itemsize for atom in moved)
        instructions = costs.instructions_for_each_of_ours * our_instructions
        return pass_seconds(elements * width, device, elements * instructions)

    roots = [var for var in epilogue.stored if var in flow.roots and var not in xla_dot.results]
    total = seconds([epilogue.stored.index(var) for var in roots], roots) if roots else 0.0
    has_rows = any(each.is_along_rows_up_to(costs.longest_row) for each in region.reductions)
    if is_reread and roots and has_rows:
        # XLA still starts a kernel for the rows, as in a softmax, and writes the roots from that.
        total -= costs.launch_seconds
    if is_reread and not roots:
        # That later pass reads what the kernel stores, which may be narrower than XLA's sums.
        theirs, ours = (
            sum(aval_of(var).dtype.itemsize for var in values)
            for values in (xla_dot.results, epilogue.stored)
        )
        total += memory_seconds(elements * (theirs - ours), device)

    passes: dict[frozenset[int], list[int]] = {}
    for index, reduction in enumerate(epilogue.reductions):
        passes.setdefault(reduction.reduced_labels, []).append(index)
    for indices in passes.values():
        reduction = epilogue.reductions[indices[0]]
        if is_reread and reduction.is_along_rows_up_to(costs.longest_row):
            share = 0.0 if reduction.reducer.selects else costs.norm_pass_share
        else:
            share = costs.reduction_pass_share if roots else 1.0
        total += share * seconds([len(epilogue.stored) + index for index in indices], ())
    return total
