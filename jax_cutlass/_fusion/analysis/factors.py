"""Looks at the work just before a dot, such as `w.astype(bf16)` in `x @ w.astype(bf16)`.

XLA can do some of it as it loads the factor. Our kernels need it done beforehand, except for casts.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.dtypes import HALVES, QUANTISED, bits
from jax_cutlass._base.jaxprs import aval_of, variables
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._primitive.dots import Input

_SLICES = frozenset(["slice", "dynamic_slice"])
_DONE_WHILE_LOADING = frozenset(["convert_element_type", "add", "sub", "mul", "div"])
# Bounds the search before each dot. Casts and scales of weights take far fewer.
_MOST_EQUATIONS = 16


def _private_producer(flow: Dataflow, site: DotSite, factor: Input) -> JaxprEqn | None:
    """Returns the equation that computes a factor, if nothing but this site reads that factor."""
    eqn = flow.producer(factor.atom)
    is_private = eqn and factor.atom not in flow.outputs and flow.is_read_only_by(site, factor.atom)
    return eqn if is_private else None


@dataclass(frozen=True)
class Preparation:
    """How a factor that is not in memory is made from arrays that are."""

    # The bits that those arrays hold for each of the factor's elements.
    bits: int
    # Whether an array is sliced at a run-time index, which Triton's GEMM cannot do.
    is_sliced: bool


def preparation(
    flow: Dataflow, residency: Residency, site: DotSite, factor: Input
) -> Preparation | None:
    """Returns how a dot could make a factor as it loads it, or None if it is stored anyway."""
    root = factor.atom
    if not isinstance(root, Var) or _private_producer(flow, site, factor) is None:
        return None
    pending, is_copied, is_sliced = [root], False, False
    widths: dict[Var, int] = {}
    for _ in range(_MOST_EQUATIONS):
        var = pending.pop()
        eqn = flow.definitions.get(var)
        if eqn is None or var in residency.results or (var is not root and residency.holds(var)):
            widths[var] = bits(aval_of(var).dtype)
            is_sliced |= var in flow.outer.slices
        elif eqn.primitive.name in _SLICES:
            pending += variables(eqn.invars[:1])
            is_copied = True
        elif traits_of(eqn).moves_axes or eqn.primitive.name in _DONE_WHILE_LOADING:
            pending += [v for v in variables(eqn.invars) if aval_of(v).size == aval_of(var).size]
            is_copied |= not traits_of(eqn).moves_axes
        else:
            return None
        if not pending:
            return Preparation(sum(widths.values()), is_sliced) if is_copied else None
    return None


def narrow_factors(flow: Dataflow, residency: Residency, site: DotSite) -> tuple[Input, ...] | None:
    """Returns the site's inputs with 8-bit or 4-bit weights in place of their cast, or None.

    The main loop then widens them itself, and the cast is never written.
    """
    a, *matrices = site.spec.named(site.inputs).values
    if site.is_ours or a.dtype not in HALVES or matrices[0].dtype != a.dtype:
        return None

    def before_cast(factor: Input) -> Input:
        eqn = _private_producer(flow, site, factor)
        if eqn is None or eqn.primitive.name != "convert_element_type":
            return factor
        (source,) = eqn.invars
        if not isinstance(source, Var) or not residency.holds(source):
            return factor
        return replace(factor, atom=source, dtype=aval_of(source).dtype)

    def narrow(side: Sequence[Input]) -> list[Input]:
        sources = list(map(before_cast, side))
        dtype, *others = {source.dtype for source in sources}
        return sources if dtype in QUANTISED and not others else []

    if sources := narrow(matrices):
        return (a, *sources)
    return (*sources, *matrices) if (sources := narrow([a])) else None
