"""Estimates what a kernel saves by reading quantised factors as they are stored."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Var

from jax_cutlass._base.dtypes import bits
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dequantizations import Dequantization
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.pricing import xla
from jax_cutlass._fusion.pricing.gain import bare_problem
from jax_cutlass._fusion.pricing.policy import Policy
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.lowering.local_problem import likely_problem


def gain_and_error(
    flow: Dataflow,
    site: DotSite,
    found: Sequence[Dequantization | None],
    call: tuple[GemmSpec, Sequence[Any]],
    policy: Policy,
) -> tuple[float, float]:
    """Returns the seconds that `call` saves, and their error. `found` is for each factor."""
    device, dense, count = policy.device, bare_problem(site), site.spec.products
    dot = xla.Dot(dense.folded.problem, device, policy.has_triton, dense.seconds(device))
    theirs = bare_seconds = count * dot.seconds

    saved_bytes, is_absorbed = 0.0, policy.has_triton
    for factor, local, parts in zip(
        site.factors, (*dense.avals[:2], dense.avals[1]), found, strict=False
    ):
        if parts and isinstance(factor.atom, Var):
            readers = flow.users[factor.atom]
            size = local.size * aval_of(factor.atom).dtype.itemsize
            stored = local.size * bits(aval_of(parts.values.array).dtype) / 8
            # XLA writes it out once for all its readers, and still has to for any but a product.
            if factor.atom not in flow.outputs and all(map(is_product, readers)):
                writing = xla.pass_seconds(stored + size, device)
                theirs += writing / len(readers)
            saved_bytes += size - stored
            # A scale for each head of a sum over heads is one for each block of K.
            lengths = dict(zip(factor.axes, parts.block, strict=True))
            along_k = {lengths[label] for label in site.spec.contracted}
            is_absorbed = is_absorbed and max(parts.block) <= 1 and len(along_k) <= 1
            is_absorbed = is_absorbed and parts.extra != "codebook"
    if is_absorbed:
        # With no blocks to reshape for, Triton's GEMM can dequantise as it loads.
        theirs = min(theirs, count * dot.converting_seconds(-saved_bytes / count))
    # XLA dequantises sharded weights before it gathers them.
    ours = likely_problem(*call)
    theirs += count * dense.network_seconds(device) - ours.network_seconds(device)
    return theirs - ours.seconds(device), xla.error_seconds(bare_seconds, device)
