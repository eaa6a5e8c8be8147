"""Finds a *head*: a product of which the program wants only statistics of rows, and gradients.

The search goes on where a region ends, through values that need a finished statistic, as
`z - max(z)` does, and so into a backward pass as far as the products of the logits' cotangent.
"""

from dataclasses import dataclass, field, replace

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import is_own_softmax
from jax_cutlass._base.jaxprs import aval_of, is_ordinary, variables
from jax_cutlass._base.labels import Axes, labels_of
from jax_cutlass._base.refusal import Refusal
from jax_cutlass._epilogue.front_end import Region
from jax_cutlass._epilogue.picks import may_be_respelled
from jax_cutlass._epilogue.view_labels import ViewLabels
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.sums import Scale, scaling_by
from jax_cutlass._primitive.dots import Input, is_product

# Otherwise the search would follow a residual stream through every later layer.
_MOST_VALUES = 128


@dataclass(frozen=True)
class Gradient:
    """A product of one of a head's values with one of its factors, or with a part of one."""

    site: DotSite
    cotangent: Var
    # Which factor it is the gradient of, and its axes in the head's labels.
    side: int
    axes: Axes
    # What it multiplies the cotangent by, in the head's labels.
    other: Input
    # What the program applies to the cotangent for this product alone.
    sign: int = 1
    scales: tuple[Scale, ...] = ()


@dataclass(kw_only=True)
class Head(Region):
    site: DotSite
    views: ViewLabels
    gradients: list[Gradient] = field(default_factory=list)
    # The values that something outside the head reads, and why each such consumer is outside.
    escaping: set[Var] = field(default_factory=set)
    consumers: dict[JaxprEqn, Refusal] = field(default_factory=dict)
    has_exponential: bool = False
    # Why the search gave up, if it did. Otherwise only the algebra can tell that this is a head.
    refusal: str | None = None

    @property
    def product(self) -> Var:
        return self.site.outputs[0]

    @property
    def needs_respelling(self) -> bool:
        """Whether one of its values is picked from, and is not just an embedding's update."""
        return any(
            eqn.primitive.name == "cond"
            or not self.axes.keys().isdisjoint(variables(eqn.invars[:1]))
            for eqn in filter(may_be_respelled, self.consumers)
        )

    @property
    def has_positions(self) -> bool:
        return any(each.reducer.locates for each in self.reductions)


def head_of(flow: Dataflow, product: Var) -> Head | None:
    """Follows a product's values as far as they go. Returns None unless it is a bare product."""
    site = flow.site_of(flow.definitions[product]) if product in flow.definitions else None
    if site is None or not site.is_bare:
        return None
    views = ViewLabels(aval_of(product), site.starts[product])
    head = Head(dict(site.starts), site=site, views=views, finds_positions=True)
    seen: set[JaxprEqn] = set()
    # Each value, and whether it follows an exponential.
    pending = [(product, False)]
    while pending and not head.refusal:
        var, is_exponential = pending.pop()
        leaves_by = "the function returns a value" if var in flow.outputs else None
        for eqn in (eqn for eqn in flow.users.get(var, ()) if eqn not in seen):
            if refusal := _add(flow, head, eqn, var):
                head.consumers[eqn] = refusal
                head.escaping.add(var)
                if not may_be_respelled(eqn):
                    leaves_by = f"{refusal}, and reads a value"
                if is_own_softmax(eqn) and aval_of(eqn.outvars[0]).shape == aval_of(var).shape:
                    head.axes[eqn.outvars[0]] = head.axes[var]
                    pending.append((eqn.outvars[0], True))
                continue
            seen.add(eqn)
            is_exp = eqn.primitive.name == "exp"
            head.has_exponential |= is_exp
            pending += [(new, is_exponential or is_exp) for new in eqn.outvars if new in head.axes]
        head.escaping.update([var] * (var in flow.outputs))
        # Exponentials that leave the head, as attention's do, would have to be stored.
        if leaves_by and is_exponential:
            head.refusal = f"{leaves_by} that follows the exponential"
        elif len(head.axes) > _MOST_VALUES:
            head.refusal = f"more than {_MOST_VALUES} values follow from the product"
    if product in flow.reranked:
        head.refusal = "both passes of a checkpoint rank the product, and must round it alike"
    return head


def _add(flow: Dataflow, head: Head, eqn: JaxprEqn, var: Var) -> Refusal | None:
    """Adds a consumer of one of the head's values, or says why it cannot be part of the head."""
    if not is_ordinary(eqn) or not head.site.shares_context(eqn):
        return Refusal(eqn.primitive.name, "has an effect, or another context than the product")
    if (site := flow.site_of(eqn)) is None:
        return head.add(eqn, flow.element_maps.get)
    if (gradient := _as_gradient(flow, head, site, var)) is None:
        return Refusal(eqn.primitive.name, "is no gradient of a factor")
    head.gradients.append(gradient)
    return None


def _as_gradient(flow: Dataflow, head: Head, site: DotSite, var: Var) -> Gradient | None:
    spec, axes, result = head.site.spec, head.axes[var], site.outputs[0]
    is_plain = site.is_bare and not any(site.spec.scalings + spec.scalings)
    has_every_label = set(labels_of(axes)) == set(spec.space)
    if not (is_plain and has_every_label) or aval_of(result).dtype.kind in "biu":
        return None
    for cotangent, other in (site.inputs, site.inputs[::-1]):
        for side, factor in enumerate(head.site.inputs[::-1]):
            if cotangent.atom is not var:
                continue
            pairs = set(zip(cotangent.axes, axes, strict=True))
            if other.atom is factor.atom:
                pairs |= set(zip(other.axes, factor.axes, strict=True))
            elif _is_part_of(flow, other, factor):
                # A part has a K of its own length, and may lie in another order.
                depth = (label for label in labels_of(other.axes) if label not in cotangent.axes)
                pairs |= set(zip(depth, spec.contracted, strict=False))
            else:
                continue
            labels = dict(pairs)
            given, made = (tuple(map(labels.get, x)) for x in (other.axes, site.starts[result]))
            if (
                len(pairs) == len(labels) == len(set(labels.values()))
                and set(labels_of(other.axes)) <= labels.keys()
                and set(labels_of(given)) == set(labels_of(factor.axes))
                and set(labels_of(made)) >= set(labels_of(head.site.inputs[side].axes))
            ):
                relabelled = replace(factor, atom=other.atom, axes=given)
                found = Gradient(site, var, side, made, relabelled)
                return found if other.atom is factor.atom else _with_scales_apart(flow, found)
    return None


def _with_scales_apart(flow: Dataflow, found: Gradient) -> Gradient:
    """`(s * dz) @ b` is `s * (dz @ b)` while that is finite in float32, and can share dz."""
    while scaling := scaling_by(flow.definitions[found.cotangent]):
        array, sign, scales = scaling
        found = replace(
            found, cotangent=array, sign=sign * found.sign, scales=(*found.scales, *scales)
        )
    return found


def _is_part_of(flow: Dataflow, part: Input, factor: Input) -> bool:
    """Whether a factor is a concatenation, and is made from this array with no product between."""
    eqn = flow.producer(factor.atom)
    if not eqn or eqn.primitive.name != "concatenate" or aval_of(part.atom).dtype != factor.dtype:
        return False
    made_by = flow.definitions
    found = flow.ancestors(eqn.outvars, lambda var: var not in made_by or is_product(made_by[var]))
    return any(var is part.atom for var in found)
