"""Estimates what a product saves in float8, quantising included."""

import math

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import aval_of, size_in_bytes
from jax_cutlass._epilogue.errors import EpilogueError, check_limits
from jax_cutlass._fusion.analysis.constraints import Divisions
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.quantized_results import Merger
from jax_cutlass._fusion.analysis.routes import picks_rows
from jax_cutlass._fusion.pricing import xla
from jax_cutlass._fusion.pricing.gain import aval_as_read, problem_of
from jax_cutlass._fusion.pricing.policy import Policy
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._kernels.problem import BLOCK, Tensor
from jax_cutlass._kernels.tiling import UnfitError
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.float8.products import forms_of
from jax_cutlass._primitive.lowering.custom_call import is_final
from jax_cutlass._primitive.lowering.local_problem import LocalProblem, likely_problem
from jax_cutlass._primitive.notes import LeftToXlaError
from jax_cutlass._primitive.ragged import pooled_labels
from jax_cutlass._report.products import as_multiplied, launched_problem


def gain_and_error(
    flow: Dataflow, divisions: Divisions, site: DotSite, call: JaxprEqn, policy: Policy
) -> tuple[float, float]:
    """Returns the seconds that `call` saves over our kernel without float8, and their error."""
    device = policy.device
    avals = list(map(aval_as_read, site.inputs))
    plain, multiplied = problem_of(site.spec, site.inputs), as_multiplied(call)
    narrow = likely_problem(multiplied.params["spec"], list(map(aval_of, multiplied.invars)))
    before, after = plain.seconds(device), narrow.seconds(device)
    may_share = not (policy.expects_gradient or site.spec.sums_groups)
    may_share = may_share and divisions.keep_blocks_whole(site, avals)
    for source, local, form in zip(
        site.inputs, plain.avals, forms_of(site.spec, avals), strict=False
    ):
        sharers = 1
        if isinstance(source.atom, Var) and may_share:
            sharers = max(1, sum(map(is_product, flow.users[source.atom])))
        elements = math.prod(local.shape)
        stored = elements * aval_of(source.atom).dtype.itemsize
        # The quantiser reads it once for all its products. A pass for its scales is this one's own.
        after += xla.pass_seconds(stored / sharers + elements, device)
        after += xla.pass_seconds(stored, device) * (not form.has_blocks)
        if site.spec.ragged and (gather := flow.producer(source.atom)) and picks_rows(gather):
            # A 16-bit kernel gathers the rows itself, but a quantiser needs their copy.
            after += xla.pass_seconds(2 * stored / sharers, device) * policy.works_in_place
        after += xla.pass_seconds(2 * stored, device) * (not form.layout.is_in_order)
    return before - after, xla.error_seconds(before, device)


def gain_of_merging(merger: Merger, policy: Policy) -> float:
    """Returns the seconds saved by quantising in the epilogue, or 0 if no kernel can."""
    device, spec, quantizer = policy.device, merger.spec, merger.quantizer
    # A config that the user has given may be for a tile that holds no whole blocks.
    if spec.config != GemmConfig() or pooled_labels(spec):
        return 0
    try:
        check_limits(spec.program, len(spec.operands), len(spec.results))
        apart, merged = launched_problem(merger.call), likely_problem(spec, merger.types)
        if apart.is_partial_sum or not _has_blocks_along_n(merged):
            return 0
        before, after = apart.seconds(device), merged.seconds(device)
    except (EpilogueError, UnfitError, LeftToXlaError):
        return 0
    traffic = sum(map(size_in_bytes, (*quantizer.invars, *quantizer.outvars)))
    error = device.profile.xla.quantizing_error * after
    return before + xla.pass_seconds(traffic, device) - after - error


def _has_blocks_along_n(local: LocalProblem) -> bool:
    """Whether the kernel writes each quantised result as it is, with its last label along N."""
    stores = zip(
        local.spec.results, local.folded.problem.results, local.folded.result_orders, strict=True
    )
    return local.folded.problem.n % BLOCK == 0 and all(
        is_final(result, order) and isinstance(tensor, Tensor) and tensor.column_stride == 1
        for result, tensor, order in stores
        if result.quantized
    )
