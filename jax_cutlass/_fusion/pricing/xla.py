"""What XLA does with a product and the work that follows it, and how long that takes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Literal, Var

from jax_cutlass._base.dtypes import FLOAT32, FLOAT64, HALVES, bits
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._epilogue.program import keep
from jax_cutlass._epilogue.weight import weight
from jax_cutlass._fusion.analysis.candidates import Epilogue
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.equations import is_move
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.problem import Problem, Tensor


def pass_seconds(traffic: float, device: Device, instructions: float = 0) -> float:
    """The time of one elementwise kernel that moves `traffic` bytes."""
    arithmetic = instructions / (device.profile.xla.instructions * device.multiprocessors)
    return device.profile.xla.launch_seconds + max(memory_seconds(traffic, device), arithmetic)


def memory_seconds(traffic: float, device: Device) -> float:
    return traffic / (device.profile.memory.efficiency * device.memory_bytes_per_second)


def _bounds(problem: Problem, device: Device) -> tuple[float, float]:
    """The least seconds for a bare product's traffic, and for its arithmetic."""
    tensors = [t for t in (problem.a, *problem.b, *problem.results) if isinstance(t, Tensor)]
    traffic = sum(tensor.bytes(problem.batch) for tensor in tensors)
    width = max(bits(problem.a.dtype), bits(problem.b[0].dtype))
    slowness = width / 16 if width <= 32 and problem.allows_tf32 else 14
    operations = 2 * problem.m * problem.n * problem.k * math.prod(problem.batch)
    rate = device.profile.xla.operations * device.multiprocessors / slowness
    return memory_seconds(traffic, device), operations / rate


def misalignment(problem: Problem, device: Device) -> float:
    """How many times slower XLA's tensor cores run, because rows do not start on 16 bytes."""
    if bits(problem.a.dtype) > 16:
        return 1.0
    tensors = [t for t in (problem.a, *problem.b, *problem.results) if isinstance(t, Tensor)]
    least = min(tensor.alignment * bits(tensor.dtype) // 8 for tensor in tensors)
    costs = device.profile.xla
    return costs.odd_width if least < 4 else costs.even_width if least < 16 else 1.0


def dot_seconds(problem: Problem, ours: float, device: Device) -> float:
    """XLA's time for a bare product, given our own estimate for it.

    Taking XLA to be a little faster than we are, whatever the shape, keeps an error in our
    estimate from passing for a gain.
    """
    traffic, arithmetic = _bounds(problem, device)
    if problem.groups:
        # It multiplies every row by every group's matrix, and masks the rest.
        return device.profile.xla.dot_latency_seconds + max(traffic, arithmetic)
    dtype = problem.a.dtype
    parity = 0.97 if dtype in HALVES else 0.85 if dtype in (FLOAT32, FLOAT64) else 0.92
    efficient = device.profile.xla.dot_latency_seconds + 1.08 * max(traffic, arithmetic)
    return max(min(parity * ours, efficient), misalignment(problem, device) * arithmetic * parity)


def converting_dot_seconds(problem: Problem, extra_bytes: float, device: Device) -> float:
    """XLA's time for a dot that casts or scales its factors, and so reads `extra_bytes` more."""
    traffic, arithmetic = _bounds(problem, device)
    traffic += memory_seconds(extra_bytes, device)
    traffic /= device.profile.xla.widening_efficiency if extra_bytes < 0 else 1
    return device.profile.xla.launch_seconds + max(
        traffic, arithmetic / device.profile.xla.converting_efficiency
    )


@dataclass(frozen=True)
class DotCall:
    """What XLA's own GEMM call does of a region: a scale, a bias, a residual and a ReLU."""

    # The values that it writes.
    results: frozenset[Var]
    # How many arrays of the product's size it adds.
    residuals: int = 0


def dot_call(flow: Dataflow, residency: Residency, region: SiteRegion) -> DotCall:
    """Follows each product through the operations that XLA's GEMM absorbs."""
    site = region.site
    if site.is_ours:
        return DotCall(frozenset(site.starts))
    results, residuals = set(), 0
    for var in site.starts:
        done: set[str] = set()
        while var not in flow.roots and len(flow.users[var]) == 1:
            (eqn,) = flow.users[var]
            if eqn.outvars[0] not in region.axes:
                break
            role = _role(flow, residency, eqn, var)
            if role is None or (role != "move" and not done.isdisjoint([role, "relu"])):
                break
            done.add(role)
            var = eqn.outvars[0]
        results.add(var)
        residuals += "residual" in done
    return DotCall(frozenset(results), residuals)


def _role(flow: Dataflow, residency: Residency, eqn: JaxprEqn, var: Var) -> str | None:
    """What XLA's GEMM would make of an equation that reads `var`.

    That is "move", "scale", "bias", "residual" or "relu", or None if it takes a pass of its own.
    """
    element_map, name = flow.element_maps[eqn.outvars[0]], eqn.primitive.name
    others = [atom for atom in eqn.invars if atom is not var]
    if is_move(element_map) or name in ("copy", "name", "stop_gradient"):
        return "move"
    if element_map.body is not None:
        operations = [node.operation for node in element_map.body.nodes]
        return "relu" if sorted(operations) == ["constant", "max", "operand"] else None
    if len(others) != 1:
        return None
    (other,) = others
    if name == "max" and isinstance(other, Literal):
        return "relu"
    size = aval_of(var).size
    while isinstance(other, Var) and (inner := residency.element_map(other, size)):
        if inner.eqn.primitive.name != "broadcast_in_dim":
            break
        other = inner.eqn.invars[0]
    if name in ("mul", "div") and aval_of(other).size == 1:
        return "scale"
    if name not in ("add", "add_any"):
        return None
    if aval_of(other).size < size:
        return "bias"
    # For `p + q`, XLA tries only the GEMM of p, and a GEMM adds at most one full array.
    left = eqn.invars[0]
    return None if isinstance(left, Var) and residency.has_xlas_residual(left) else "residual"


def epilogue_seconds(
    flow: Dataflow,
    epilogue: Epilogue,
    xla_dot: DotCall,
    is_reread: bool,
    shards: int,
    device: Device,
) -> float:
    """The time of the passes after XLA's GEMM that an epilogue makes unnecessary.

    `is_reread` says that XLA still has to go over the product's elements afterwards. `shards` is
    the number of devices that share them.
    """
    region, program = epilogue.region, epilogue.program
    elements = region.site.elements / shards
    first_operand = len(region.site.spec.operands)

    def seconds(outputs: Sequence[int], written: Sequence[Var]) -> float:
        part = program.rewritten(keep, outputs).without_rules()
        operands = [epilogue.operands[i - first_operand] for i in part.inputs("operand")]
        arrays = [s.atom for s in operands if aval_of(s.atom).size == region.site.elements]
        moved = [*xla_dot.results, *arrays[xla_dot.residuals :], *written]
        width = sum(aval_of(atom).dtype.itemsize for atom in moved)
        instructions = device.profile.xla.instructions_for_each_of_ours * weight(part)
        return pass_seconds(elements * width, device, elements * instructions)

    roots = [var for var in epilogue.stored if var in flow.roots and var not in xla_dot.results]
    total = seconds([epilogue.stored.index(var) for var in roots], roots) if roots else 0.0

    passes: dict[frozenset[int], list[int]] = {}
    for index, reduction in enumerate(epilogue.reductions):
        passes.setdefault(reduction.reduced_labels, []).append(index)
    for indices in passes.values():
        reduction = epilogue.reductions[indices[0]]
        shape = aval_of(reduction.source).shape
        is_row = (
            reduction.positions == (len(shape) - 1,) and shape[-1] <= device.profile.xla.longest_row
        )
        if is_row and is_reread:
            # Assumed: softmax always takes one pass, and a layer norm half the time.
            share = 0.0 if reduction.reducer.selects else 0.5
        else:
            # Assumed: half the time, a reduction shares the kernel that writes its input.
            share = 0.5 if roots else 1.0
        total += share * seconds([len(epilogue.stored) + index for index in indices], ())
    return total
