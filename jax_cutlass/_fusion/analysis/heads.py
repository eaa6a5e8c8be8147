"""Finds a *head*: a product of which the program wants only statistics of rows, and gradients.

The search goes on where a region ends, through values that need a finished statistic, as
`z - max(z)` does, and so into a backward pass as far as the two products of the logits' cotangent.
"""

from dataclasses import dataclass, field

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import is_own_softmax
from jax_cutlass._base.jaxprs import aval_of, is_ordinary, variables
from jax_cutlass._base.labels import Axes, labels_of
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.front_end import Reduction, Region
from jax_cutlass._epilogue.picks import may_be_respelled
from jax_cutlass._epilogue.reducers import reducer_for
from jax_cutlass._fusion.analysis.dataflow import Dataflow, stays_on_its_devices
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.frames import CHANGES, Frames

# Otherwise the search would follow a residual stream through every later layer.
_MOST_VALUES = 128


@dataclass(frozen=True)
class Gradient:
    """A product of one of a head's values with one of the head's own factors."""

    site: DotSite
    cotangent: Var
    # Which of the head's factors it is the gradient of, and its own axes in the head's labels.
    side: int
    axes: Axes


@dataclass(kw_only=True)
class Head(Region):
    site: DotSite
    frames: Frames
    gradients: list[Gradient] = field(default_factory=list)
    # The values that something else reads.
    escaping: set[Var] = field(default_factory=set)
    # Those readers.
    outsiders: set[JaxprEqn] = field(default_factory=set)
    has_exponential: bool = False

    @property
    def product(self) -> Var:
        return self.site.outputs[0]

    @property
    def needs_respelling(self) -> bool:
        """Whether one of its values is picked from, and is not just an embedding's update."""
        return any(
            eqn.primitive.name == "cond"
            or not self.axes.keys().isdisjoint(variables(eqn.invars[:1]))
            for eqn in filter(may_be_respelled, self.outsiders)
        )

    @property
    def has_positions(self) -> bool:
        return any(each.reducer.locates for each in self.reductions)


def head_of(flow: Dataflow, product: Var) -> Head | None:
    """None if the product is plainly no head. Only the algebra can tell that it is one."""
    site = flow.site_of(flow.definitions[product]) if product in flow.definitions else None
    if site is None or not site.is_bare:
        return None
    head = Head(dict(site.starts), site=site, frames=Frames(site.sizes))
    seen: set[JaxprEqn] = set()
    # Each value, and whether it follows an exponential.
    pending = [(head.product, False)]
    while pending:
        var, is_exponential = pending.pop()
        escapes = var in flow.outputs
        for eqn in flow.users.get(var, ()):
            if eqn in seen:
                continue
            if not _add(flow, head, eqn, var):
                head.outsiders.add(eqn)
                head.escaping.add(var)
                escapes |= not may_be_respelled(eqn)
                if is_own_softmax(eqn) and aval_of(eqn.outvars[0]).shape == aval_of(var).shape:
                    head.axes[eqn.outvars[0]] = head.axes[var]
                    pending.append((eqn.outvars[0], True))
                continue
            seen.add(eqn)
            if eqn.outvars[0] in head.axes:
                head.has_exponential |= eqn.primitive.name == "exp"
                pending.append((eqn.outvars[0], is_exponential or eqn.primitive.name == "exp"))
        head.escaping.update([var] * escapes)
        # The first is how attention ends.
        if (escapes and is_exponential) or len(head.axes) > _MOST_VALUES:
            return None
    return head


def _add(flow: Dataflow, head: Head, eqn: JaxprEqn, var: Var) -> bool:
    """Adds a reader of one of the head's values, if it can be part of the head."""
    if not is_ordinary(eqn) or not head.site.shares_context(eqn):
        return False
    try:
        if (site := flow.site_of(eqn)) is not None:
            head.gradients.append(_as_gradient(head, site, var))
        elif (element_map := flow.element_maps.get(eqn.outvars[0])) is not None:
            if not stays_on_its_devices(element_map, head):
                return False
            head.add_value(eqn.outvars[0], element_map)
        elif eqn.primitive.name in CHANGES and eqn.invars[0] is var:
            head.axes[eqn.outvars[0]] = head.frames.forward(eqn, head.axes[var])
        else:
            head.reductions.append(reduction_of(head.frames, eqn, head.axes[var]))
    except UnfusableError:
        return False
    return True


def reduction_of(frames: Frames, eqn: JaxprEqn, axes: Axes) -> Reduction:
    """Raises UnfusableError unless the equation reduces whole labels of the product."""
    reducer, source = reducer_for(eqn), eqn.invars[0]
    if reducer is None or not isinstance(source, Var) or eqn.params.get("out_sharding") is not None:
        raise UnfusableError
    reduction = Reduction(eqn, reducer, source, axes)
    reduced = frames.steps_to(reduction.reduced_labels)
    if not reduction.reduced_labels or set(reduced) & set(
        frames.steps_to(labels_of(reduction.result_axes))
    ):
        raise UnfusableError
    if reducer.locates and any(step.start != 0 for step in reduced):
        raise UnfusableError
    return reduction


def _as_gradient(head: Head, site: DotSite, var: Var) -> Gradient:
    own, axes = head.site.inputs, head.axes[var]
    if not site.is_bare or any(site.spec.scalings + head.site.spec.scalings):
        raise UnfusableError
    if set(labels_of(axes)) != set(head.site.spec.space):
        raise UnfusableError
    for cotangent, other in (site.inputs, site.inputs[::-1]):
        for side in (0, 1):
            if cotangent.atom is not var or other.atom is not own[1 - side].atom:
                continue
            pairs = set(zip(cotangent.axes + other.axes, axes + own[1 - side].axes, strict=True))
            labels = dict(pairs)
            result = tuple(labels.get(label) for label in site.starts[site.outputs[0]])
            is_one_to_one = len(pairs) == len(labels) == len(set(labels.values()))
            is_float = aval_of(site.outputs[0]).dtype.kind not in "biu"
            if (
                is_one_to_one
                and is_float
                and set(labels_of(result)) >= set(labels_of(own[side].axes))
            ):
                return Gradient(site, var, side, result)
    raise UnfusableError
