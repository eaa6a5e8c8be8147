"""Names the operation at which a region ends, for `explain`."""

from jax.extend.core import Var

from jax_cutlass._base.compat.sources import operation_name
from jax_cutlass._base.graphs import reach
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._primitive.dots import is_product


def obstacle(flow: Dataflow, region: SiteRegion) -> str | None:
    """The first reader of the region's values that no epilogue can hold, other than a product.

    In softmax, `z - max(z)` is such a reader only because it needs the finished maximum. It is then
    the reduction that is named.
    """
    reductions = {each.eqn for each in region.reductions}
    for var in region.axes:
        for eqn in reversed(flow.users.get(var, ())):
            if eqn in reductions or is_product(eqn) or any(v in region.axes for v in eqn.outvars):
                continue
            if eqn.outvars and eqn.outvars[0] in flow.element_maps:
                if needed := _reduction_behind(flow, region, flow.inputs(eqn)):
                    return f"{needed}, whose result {eqn.primitive.name} needs"
                if flow.stage(eqn.outvars[0]) != flow.stage(var):
                    continue
            return operation_name(eqn)
    return None


def _reduction_behind(flow: Dataflow, region: SiteRegion, values: list[Var]) -> str | None:
    """One of the region's reductions that these values are computed from."""
    names = {each.result: each.eqn.primitive.name for each in region.reductions}
    stage = flow.stage(region.site.outputs[0])

    def sources(var: Var) -> list[Var]:
        is_end = var in names or var in region.axes or flow.stage(var) != stage
        return [] if is_end else flow.sources(var)

    return next((names[var] for var in reach(values, sources) if var in names), None)
