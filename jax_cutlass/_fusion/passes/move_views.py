"""Turns the views of a product into views of its factors, so that an epilogue can continue.

    gelu((x @ w + b).reshape(batch, length, n))    ->    gelu(x.reshape(batch, length, k) @ w + b)
    g, u = split(x @ w, 2, axis=-1)                ->    g, u = x @ w[:, :n], x @ w[:, n:]

A view is any chain of reshapes, transposes and slices. Each part of the product becomes a product
of its own, so none is copied out for a consumer such as attention. Kernels read a range of a factor
in place, and the alternating halves of a gate. Other parts, as of a split inside each head, are
copied, which pays for many rows.

Every element is the same sum as before and goes through the same operations, whatever its value.
"""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var
from jax.sharding import NamedSharding

from jax_cutlass._base.compat.equations import bind, constrained_sharding
from jax_cutlass._base.graphs import reach
from jax_cutlass._base.index import Cut, Digit, Index, Piece, take
from jax_cutlass._base.jaxprs import aval_of, is_ordinary, read, size_in_bytes, variables
from jax_cutlass._base.labels import Axes, labels_of, own_axes, with_axes
from jax_cutlass._base.placement import conform, divided_axes
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.operations import is_elementwise
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.equations import is_constraint, is_move
from jax_cutlass._fusion.analysis.placements import reshapes_of
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.analysis.routes import picks_rows
from jax_cutlass._fusion.passes.regrouping import Regrouping
from jax_cutlass._primitive.dots import input_axes, is_product
from jax_cutlass._primitive.sharding.constraints import dividing_axes

# Each part is a kernel that reads A again. Packed weights hold at most four, as an LSTM's do.
_MOST_PARTS = 4

# The pieces of a dot's labels that make up one axis of a new dot. A piece's axis is its label.
Group = tuple[Piece, ...]


def moved_views(flow: Dataflow) -> Iterator[Regrouping]:
    return filter(None, (_proposal(flow, region) for region in flow.regions))


def _proposal(flow: Dataflow, region: SiteRegion) -> Regrouping | None:
    site = region.site
    if site.is_ours or len(site.equations) > 1 or site.is_too_long:
        return None
    dot, *steps = chain = _chain(flow, region)
    whole, finder = chain[-1].outvars[0], _Finder(flow, site, steps)
    views = reach([whole], lambda var: [view for _, _, view in finder.views_of(var)])
    # The search is slow, and only a view that is stored or computed with can make it pay.
    if not any(_is_stored(flow, x) or _goes_on(flow, x) for x in views if x not in region.axes):
        return None
    parts = finder.parts(whole, Index.of(aval_of(whole).shape))
    if not parts or any(var in region.axes for var in parts):
        return None
    copied = [var for var, part in parts.items() if part.is_strided and _is_stored(flow, var)]
    if not copied and not all(part.is_direct and _goes_on(flow, v) for v, part in parts.items()):
        return None
    computed = {eqn.outvars[0] for eqn in chain}
    read_by_chain = [source.atom for source in site.inputs] + [x for e in steps for x in e.invars]
    # A part of each expert's bias is cut from the table, so that a kernel can still gather it.
    operands = (flow.producer(x) for e in steps for x in e.invars if site.spec.ragged)
    gathers = {eqn.outvars[0]: eqn for eqn in operands if eqn and picks_rows(eqn)}
    read_by_chain += [x for eqn in gathers.values() for x in eqn.invars]
    inputs = [var for var in variables(read_by_chain) if var not in computed]

    def function(values: Values) -> list[jax.Array]:
        return [x.computed(steps, gathers, values, aval_of(var)) for var, x in parts.items()]

    saved = 2 * sum(map(size_in_bytes, copied))
    cuts = [(x.cut, x.groups) for x in parts.values()]
    signature = chain, gathers, [*map(vars, site.inputs)], cuts
    replacement = Replacement.on_values(dot, function, inputs, list(parts), signature)
    return Regrouping(replacement, [dot], saved)


def _chain(flow: Dataflow, region: SiteRegion) -> list[JaxprEqn]:
    """Returns the dot, and the elementwise work and constraints that are its only consumers."""
    chain = [region.site.equations[0]]
    while (var := chain[-1].outvars[0]) not in flow.outputs and len(flow.users[var]) == 1:
        (eqn,) = flow.users[var]
        is_step = is_constraint(eqn) or (is_elementwise(eqn) and not eqn.params.get("sharding"))
        if not is_step or eqn.outvars[0] not in region.axes:
            break
        chain.append(eqn)
    return chain


def _goes_on(flow: Dataflow, var: Var) -> bool:
    """Whether elementwise work follows a value."""
    maps = (flow.element_maps.get(result) for eqn in flow.users[var] for result in eqn.outvars[:1])
    return any(not is_move(step) or _goes_on(flow, step.eqn.outvars[0]) for step in maps if step)


def _is_stored(flow: Dataflow, var: Var) -> bool:
    """Whether XLA needs a view as an array of its own. Its dots would transpose it anyway."""
    views = reshapes_of(flow, var)
    is_factor = any(is_product(eqn) for view in views for eqn in flow.users[view])
    return not is_factor and not flow.roots.isdisjoint(views)


@dataclass(frozen=True)
class _Finder:
    """Searches the consumers of a product for views that could be products of their own."""

    flow: Dataflow
    site: DotSite
    # The elementwise equations between the dot and its views.
    steps: Sequence[JaxprEqn]

    def parts(self, var: Var, index: Index) -> dict[Var, "_Part"]:
        """Returns the views to compute in place of a value: itself, later ones, or none."""
        flow, later = self.flow, dict[Var, _Part]()
        for eqn, place, result in self.views_of(var):
            moved = index.through(eqn, place)
            if not isinstance(moved, Index) or not (found := self.parts(result, moved)):
                return self._alone(var, index)
            later |= found
        pairs = itertools.combinations(later.values(), 2)
        are_apart = (one.cut.is_apart_from(other.cut) for one, other in pairs)
        if not 0 < len(later) <= _MOST_PARTS or not all(are_apart):
            return self._alone(var, index)
        (last, part), *_ = later.items()
        is_cut = aval_of(last).size < aval_of(var).size
        is_needed = is_cut or (part.is_direct and _goes_on(flow, last))
        return later if is_needed else self._alone(var, index)

    @property
    def _sharded_labels(self) -> set[int | None]:
        """The labels that a mesh axis divides, in the product, a factor or a constraint."""
        site = self.site
        found: set[int | None] = set(divided_axes(aval_of(site.outputs[0])))
        found.update(x.axes[axis] for x in site.inputs for axis in divided_axes(aval_of(x.atom)))
        for sharding in filter(None, map(constrained_sharding, self.steps)):
            found.update(i for i, x in enumerate(sharding.spec) if dividing_axes(x, sharding.mesh))
        return found

    def views_of(self, var: Var) -> list[tuple[JaxprEqn, int, Var]]:
        """Returns the results of a value's consumers, if all of those only take views of it."""
        flow, users = self.flow, self.flow.users[var]
        if var in flow.outputs or not all(
            is_ordinary(eqn) and (traits_of(eqn).moves_axes or traits_of(eqn).cuts) for eqn in users
        ):
            return []
        results = ((eqn, *pair) for eqn in users for pair in enumerate(eqn.outvars))
        return [view for view in results if flow.users.get(view[2]) or view[2] in flow.outputs]

    def _alone(self, var: Var, index: Index) -> dict[Var, "_Part"]:
        """Returns a value as the only part, or nothing if no product of views gives it."""
        product = aval_of(self.site.outputs[0])
        if (cut := index.along_axes(product.shape)) is None:
            return {}
        by_label = (_pieces(cut, label) for label in labels_of(own_axes(product.shape)))
        layouts = [tuple(filter(None, pieces)) for pieces in (cut.pieces, by_label)]
        for groups in layouts[: 1 + (sum(layouts[0], ()) == sum(layouts[1], ()))]:
            part = _Part(self.site, cut, groups, is_direct=groups == layouts[0])
            operands = (aval_of(atom).shape for eqn in self.steps for atom in eqn.invars)
            suits_the_operands = all(map(part.suits, filter(None, operands)))
            if suits_the_operands and part.suits_the_factors(self._sharded_labels):
                return {var: part}
        return {}


def _pieces(cut: Cut, label: int) -> Group:
    return tuple(Piece(label, digit) for digit in cut.digits(label))


@dataclass(frozen=True)
class _Part:
    """A view of a product, as a product of views of the factors."""

    site: DotSite
    cut: Cut
    # The axes of the new product. If it is not direct, they are not the view's own, and a reshape
    # follows at which an epilogue must end.
    groups: tuple[Group, ...]
    is_direct: bool

    @property
    def is_strided(self) -> bool:
        """Whether it takes only a part of some axis but the first, so that XLA must copy it."""
        sizes = list(enumerate(aval_of(self.site.outputs[0]).shape))[1:]
        return any(math.prod(x.size for x in self.cut.digits(axis)) != n for axis, n in sizes)

    def _whole(self, label: int) -> Group:
        return (Piece(label, Digit(self.site.sizes[label], 1)),)

    def _of_label(self, label: int) -> Group:
        return _pieces(self.cut, label) if label in self.site.spec.space else self._whole(label)

    def _factor_groups(self, side: int) -> list[Group]:
        """Returns the axes of a new factor, in the order in which they lie in the old one."""
        groups = {piece: group for group in self.groups for piece in group}
        pieces = sum(map(self._of_label, labels_of(self.site.inputs[side].axes)), ())
        return list(dict.fromkeys(groups.get(piece, (piece,)) for piece in pieces))

    @property
    def _keeps_its_labels(self) -> bool:
        return sorted(self.groups) == [_pieces(self.cut, label) for label in self.site.spec.space]

    def suits_the_factors(self, sharded: set[int | None]) -> bool:
        """Whether each factor gets its axes without a transpose, and no other device's data."""
        spec = self.site.spec
        fixed = sharded | (set(spec.a) & set(spec.b))
        if spec.ragged:
            fixed |= set(spec.a) | {spec.ragged.groups}
        if any(self._whole(label) not in self.groups for label in spec.space if label in fixed):
            return False
        return (not spec.ragged or self._keeps_its_labels) and all(
            sum(self._factor_groups(side), ()) == sum(map(self._of_label, labels), ())
            for side, labels in enumerate((spec.a, spec.b))
        )

    def suits(self, shape: Sequence[int]) -> bool:
        """Whether an operand of this shape varies along all or none of each new axis."""
        return all(len({shape[piece.axis] == 1 for piece in group}) == 1 for group in self.groups)

    def _view(self, array: jax.Array, axes: Axes, groups: Sequence[Group]) -> jax.Array:
        """Gives a labelled array an axis for each group, of size 1 where it is constant."""
        array = with_axes(array, axes, labels := labels_of(axes))
        for axis, label in reversed(list(enumerate(labels))):
            start = self.cut.starts[label] if label in self.site.spec.space else 0
            array = take(array, axis, tuple(piece.digit for piece in self._of_label(label)), start)
        pieces = sum(map(self._of_label, labels), ())
        order = [pieces.index(x) for group in groups for x in group if x in pieces]
        sizes = (math.prod(x.digit.size for x in group if x in pieces) for group in groups)
        return lax.reshape(lax.transpose(array, order), tuple(sizes))

    def _product(self, values: Values) -> jax.Array:
        """Returns the new product, with its axes in the order of the groups."""
        (dot,), sides = self.site.equations, list(map(self._factor_groups, (0, 1)))
        factors = [
            self._view(read(source.atom, values), source.axes, groups)
            for source, groups in zip(self.site.inputs, sides, strict=False)
        ]
        if self._keeps_its_labels:
            labels = [tuple(group[0].axis for group in groups) for groups in (*sides, self.groups)]
            rest = [read(source.atom, values) for source in self.site.inputs[2:]]
            (product,) = bind(dot, [*map(with_axes, factors, labels, input_axes(dot)), *rest])
            return with_axes(product, self.site.starts[dot.outvars[0]], labels[2])
        shared = [group for group in sides[0] if group in sides[1]]
        batch = [group for group in shared if group in self.groups]
        summed = [group for group in shared if group not in batch]
        numbers = tuple(tuple(tuple(map(x.index, kind)) for x in sides) for kind in (summed, batch))
        order = batch + [group for groups in sides for group in groups if group not in shared]
        if sharding := dot.params["out_sharding"]:
            sharding = self._regrouped(sharding, order)
        params = dot.params | {"dimension_numbers": numbers, "out_sharding": sharding}
        (product,) = bind(dot.replace(params=params), factors)
        return lax.transpose(product, list(map(order.index, self.groups)))

    def _regrouped(self, sharding: NamedSharding, groups: Sequence[Group]) -> NamedSharding:
        """Restates a sharding of the old product for new axes."""
        entries = {self._whole(label): entry for label, entry in enumerate(sharding.spec)}
        return sharding.update(spec=jax.P(*map(entries.get, groups)))

    def computed(
        self, steps: Sequence[JaxprEqn], gathers: Mapping[Var, JaxprEqn], values: Values, aval: Any
    ) -> jax.Array:
        """Runs the new product and the elementwise equations after it, for a view of this type."""
        value, previous = self._product(values), self.site.outputs[0]

        def argument(atom: Any) -> Any:
            if atom is previous:
                return value
            array, shape = read(atom, values), aval_of(atom).shape
            is_gathered = shape == aval_of(self.site.outputs[0]).shape and atom in gathers
            if is_gathered and self.groups[0] == self._whole(0) and len(self.groups) == 2:
                table, indices = (read(x, values) for x in gathers[atom].invars)
                digits = tuple(piece.digit for piece in self._of_label(1))
                table = take(table, 1, digits, self.cut.starts[1]).reshape(len(table), -1)
                return table.at[indices[:, 0]].get(mode="clip", wrap_negative_indices=False)
            return self._view(array, own_axes(shape), self.groups) if shape else array

        for eqn in steps:
            if sharding := constrained_sharding(eqn):
                value = lax.with_sharding_constraint(value, self._regrouped(sharding, self.groups))
            else:
                (value,) = bind(eqn, list(map(argument, eqn.invars)))
            previous = eqn.outvars[0]
        return conform(lax.reshape(value, aval.shape), aval)
