"""Describes a dot, or an existing call of the primitive, as a place where a kernel can go."""

import functools
import math
from collections.abc import Callable, Hashable, Mapping
from dataclasses import dataclass, replace

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.dtypes import accumulator_for
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import Axes, labels_of
from jax_cutlass._epilogue.program import casts
from jax_cutlass._epilogue.scalarize import ElementMap
from jax_cutlass._fusion.analysis.equations import is_move
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import Input, LabelledDot, check_runs_on_kernels
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.lowering.folding import LONGEST_AXIS


@dataclass(frozen=True, eq=False)
class DotSite:
    """A dot, a pair of dots, or an existing call of the primitive."""

    # One equation, or two dots that make a pair. Their outputs are the results of `spec`.
    equations: tuple[JaxprEqn, ...]
    spec: GemmSpec
    inputs: tuple[Input, ...]
    # The outputs from which an epilogue can continue, with their labels. Reductions are not.
    starts: Mapping[Var, Axes]

    @property
    def is_ours(self) -> bool:
        return self.equations[0].primitive is gemm_p

    @property
    def outputs(self) -> list[Var]:
        return [var for eqn in self.equations for var in eqn.outvars]

    @property
    def is_bare(self) -> bool:
        """Whether the site is one product with no groups, at which an epilogue can start."""
        is_simple = not (self.spec.ragged or self.spec.quantizes)
        return self.spec.is_plain and is_simple and self.outputs[0] in self.starts

    @property
    def is_batched(self) -> bool:
        return any(label in self.spec.a and label in self.spec.b for label in self.spec.space)

    @property
    def is_too_long(self) -> bool:
        """Whether the site has so many rows or so long a sum that it might fit no kernel."""
        return any(aval_of(source.atom).size > LONGEST_AXIS for source in self.inputs)

    @property
    def factors(self) -> tuple[Input, ...]:
        """The factors of a dot or a pair that XLA would run. Our own call has none to price."""
        return () if self.is_ours else tuple(self.spec.named(self.inputs).values)

    def shares_context(self, eqn: JaxprEqn) -> bool:
        """Whether an equation keeps its `compute_on` and its XLA metadata in this site's kernel."""
        return bool(eqn.ctx == self.equations[0].ctx)

    @functools.cached_property
    def sizes(self) -> dict[int, int]:
        return self.spec.sizes([source.shape for source in self.inputs])

    @functools.cached_property
    def elements(self) -> int:
        return math.prod(self.sizes[label] for label in self.spec.space)


def site_of(
    eqn: JaxprEqn, element_maps: Mapping[Var, ElementMap], label: Callable[[JaxprEqn], LabelledDot]
) -> DotSite:
    """Returns a product's site. Raises LeftToXlaError if no kernel can run the product.

    A kernel reads a factor in any order of axes, so the site's inputs precede any transposes.
    """
    if eqn.primitive is gemm_p:
        check_runs_on_kernels(eqn)
        return _call_site(eqn)
    dot = label(eqn)
    a, b = (behind_moves(source, element_maps) for source in dot.inputs[:2])
    is_moved = (a.axes, b.axes) != (dot.inputs[0].axes, dot.inputs[1].axes)
    spec = replace(dot.spec, a=labels_of(a.axes), b=labels_of(b.axes)) if is_moved else dot.spec
    return DotSite((eqn,), spec, (a, b, *dot.inputs[2:]), {eqn.outvars[0]: dot.product_axes})


def _call_site(eqn: JaxprEqn) -> DotSite:
    spec: GemmSpec = eqn.params["spec"]
    inputs = tuple(
        Input(atom, labels, aval_of(atom).dtype)
        for atom, labels in zip(eqn.invars, spec.inputs, strict=True)
    )
    starts = {
        var: result.labels
        for var, result in zip(eqn.outvars, spec.results, strict=True)
        if result.reducer is None and not result.interleave and 1 not in aval_of(var).shape
    }
    return DotSite((eqn,), spec, inputs, starts)


def behind_moves(source: Input, element_maps: Mapping[Var, ElementMap]) -> Input:
    """Follows an input back through transposes and axes of size 1, adjusting its labels."""
    while isinstance(source.atom, Var) and (step := element_maps.get(source.atom)):
        if not is_move(step):
            break
        source = Input(step.eqn.invars[0], step.input_axes(source.axes)[0], source.dtype)
    return source


def _layout(factor: Input) -> Hashable:
    """Returns a factor's type without the mesh, which an array gets from its first operation."""
    aval = aval_of(factor.atom)
    return aval.shape, aval.dtype, aval.sharding.spec, aval.manual_axis_type


def paired(first: DotSite, second: DotSite) -> DotSite | None:
    """Returns one site for two dots that share a factor, if a kernel can compute both."""
    if first.is_ours or second.is_ours or first.spec != second.spec:
        return None
    if not first.shares_context(second.equations[0]):
        return None
    grouping = first.inputs[2:]
    if any(one.atom is not two.atom for one, two in zip(grouping, second.inputs[2:], strict=True)):
        return None
    for shared, other in [(0, 1)] + [(1, 0)] * (not grouping):
        a, b, b_too = first.inputs[shared], first.inputs[other], second.inputs[other]
        if a.atom is second.inputs[shared].atom and _layout(b) == _layout(b_too):
            spec = replace(
                first.spec,
                a=labels_of(a.axes),
                b=labels_of(b.axes),
                products=2,
                program=casts(accumulator_for(a.dtype, b.dtype), first.spec.result_dtypes * 2),
                results=first.spec.results * 2,
            )
            starts = {**first.starts, **second.starts}
            equations = first.equations + second.equations
            return DotSite(equations, spec, (a, b, b_too, *grouping), starts)
    return None
