"""Finds sums of products that could share one accumulator."""

import functools
import math
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jax_cutlass._base.dtypes import FLOAT16, FLOAT32, HALVES
from jax_cutlass._base.jaxprs import Atom, aval_of, is_ordinary, variables
from jax_cutlass._base.labels import Axes, Labels, labels_of, own_axes
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dot_sites import site_of
from jax_cutlass._fusion.analysis.equations import is_move, widens
from jax_cutlass._fusion.analysis.placements import MOST_TERMS, has_known_shards, has_one_device
from jax_cutlass._kernels.problem import TERM_STEP_BYTES
from jax_cutlass._primitive.dots import Input, is_ragged
from jax_cutlass._primitive.sharding.assignment import MeshAxes, axes_by_label, mesh_axes, until

ADDITIONS = {"add": 1, "add_any": 1, "sub": -1}
# Factors that are ready further apart, counted in products, would have to wait in memory.
_MOST_DELAY = 2

# A scalar with the exponent 1 or -1, to multiply or divide by.
Scale = tuple[Atom, int]


@dataclass(frozen=True)
class Term:
    """A product, whose factors are labelled by the sum's axes. The labels of K come after those."""

    dot: JaxprEqn
    # The factor that has the sum's first axis, and then the other factor.
    factors: tuple[Input, Input]
    summed: Labels
    sign: int
    scales: tuple[Scale, ...]
    # The label of B's groups, if groups divide the rows.
    groups: Labels = ()

    @property
    def group_sizes(self) -> list[Atom]:
        return self.dot.invars[2:]

    @property
    def k(self) -> int:
        a = self.factors[0]
        sizes = zip(aval_of(a.atom).shape, a.axes, strict=True)
        return math.prod(size for size, label in sizes if label in self.summed)

    @property
    def is_thin(self) -> bool:
        """Whether the term fills no more than one step of the main loop."""
        return self.k * self.factors[0].dtype.itemsize <= TERM_STEP_BYTES

    @property
    def shared_k(self) -> MeshAxes:
        """The Explicit mesh axes that shard the outermost axis of K in both factors."""
        a, b = (_sharding_of(factor).get(self.summed[0], ()) for factor in self.factors)
        sizes = aval_of(self.factors[0].atom).sharding.mesh.shape
        return a if a == b and any(sizes[name] > 1 for name in a) else ()

    def free(self, side: int) -> Labels:
        """Returns the labels of a factor that the sum has."""
        others = self.summed + self.groups
        return tuple(x for x in labels_of(self.factors[side].axes) if x not in others)


def _sharding_of(factor: Input) -> dict[int, MeshAxes]:
    return axes_by_label(factor.axes, aval_of(factor.atom).sharding.spec)


@dataclass(frozen=True, eq=False)
class Sum:
    """A sum whose products can be joined into fewer kernels."""

    result: Var
    # Each group becomes one kernel. It has two terms or more, and the first is the longest.
    groups: Sequence[Sequence[Term]]
    # The other addends, with their signs.
    others: Sequence[tuple[Atom, int]]


def sums_in(flow: Dataflow) -> Iterator[Sum]:
    depths = functools.cache(lambda: _depths(flow))
    inner: set[JaxprEqn] = set()
    for eqn in reversed(flow.equations):
        if eqn in inner or not _is_addition(eqn):
            continue
        addends = list(_addends(flow, eqn, inner))
        result = eqn.outvars[0]
        terms = [_term(flow, result, *addend) for addend in addends]
        if len(found := list(filter(None, terms))) > 1 and (groups := _groups(found, depths())):
            joined = {term.dot for group in groups for term in group}
            pairs = zip(addends, terms, strict=True)
            others = [addend for addend, term in pairs if not term or term.dot not in joined]
            yield Sum(result, groups, others)


def _depths(flow: Dataflow) -> dict[Var, int]:
    """Returns the number of products on the longest path to each value."""
    depths: dict[Var, int] = defaultdict(int)
    for eqn in flow.equations:
        facts = flow.facts[eqn]
        depth = max(map(depths.__getitem__, facts.variables), default=0)
        depths |= dict.fromkeys(eqn.outvars, depth + facts.is_product)
    return depths


def _is_addition(eqn: JaxprEqn) -> bool:
    """Whether an equation adds arrays of floats. Adding a scalar can be meant to round."""
    if eqn.primitive.name not in ADDITIONS or not is_ordinary(eqn):
        return False
    is_float = aval_of(eqn.outvars[0]).dtype in (*HALVES, FLOAT32)
    return is_float and all(aval_of(atom).shape for atom in eqn.invars)


def _absorbable_producer(flow: Dataflow, atom: Atom, context: JaxprEqn) -> JaxprEqn | None:
    """Returns a value's producer, if it has one consumer and the sum's context."""
    eqn = flow.producer(atom)
    return eqn if eqn and eqn.ctx == context.ctx and flow.is_read_once(atom) else None


def _addends(
    flow: Dataflow, addition: JaxprEqn, inner: set[JaxprEqn]
) -> Iterator[tuple[Atom, int]]:
    """Yields a sum's addends in order with their signs, and adds its additions to `inner`.

    An addition with no product in it stays whole. In `(a - b) + x @ w`, a and b may be huge and
    cancel, and the product would be lost if it met one of them first.
    """
    opened = {*addition.outvars, *_additions_with_terms(flow, addition)}
    pending: list[tuple[Atom, int]] = [(addition.outvars[0], 1)]
    while pending:
        atom, sign = pending.pop()
        if isinstance(atom, Var) and atom in opened:
            inner.add(eqn := flow.definitions[atom])
            signs = sign, sign * ADDITIONS[eqn.primitive.name]
            pending += reversed(list(zip(eqn.invars, signs, strict=True)))
        else:
            yield atom, sign


def _additions_with_terms(flow: Dataflow, root: JaxprEqn) -> set[Var]:
    """Returns the results of the additions between this one and its products."""
    result, tree, found = root.outvars[0], list[JaxprEqn](), set[Var]()
    pending = variables(root.invars)
    while pending:
        eqn = _absorbable_producer(flow, var := pending.pop(), root)
        if eqn and _is_addition(eqn) and aval_of(var).shape == aval_of(result).shape:
            tree.append(eqn)
            pending += variables(eqn.invars)
        elif _term(flow, result, var, 1):
            found.add(var)
    for eqn in reversed(tree):
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found & {eqn.outvars[0] for eqn in tree}


def _term(flow: Dataflow, result: Var, atom: Atom, sign: int) -> Term | None:
    """Returns an addend as a term, if it is a product that is at most moved, widened and scaled."""
    shape, addition = aval_of(result).shape, flow.definitions[result]
    axes, scales = own_axes(shape), list[Scale]()
    if aval_of(atom).shape != shape:
        return None
    while eqn := _absorbable_producer(flow, atom, addition):
        element_map = flow.element_maps.get(eqn.outvars[0])
        if (eqn.primitive is lax.dot_general_p or is_ragged(eqn)) and flow.site_of(eqn):
            term = _labelled(flow, eqn, axes, sign, tuple(scales))
            return term if term and _can_join(term, aval_of(result)) else None
        if element_map is None or not eqn.invars:
            break
        atom = eqn.invars[0]
        if is_move(element_map):
            axes = element_map.input_axes(axes)[0]
        elif scaling := scaling_by(eqn):
            atom, sign, scales = scaling[0], sign * scaling[1], scales + scaling[2]
        elif not widens(eqn):
            break
    return None


def scaling_by(eqn: JaxprEqn) -> tuple[Var, int, list[Scale]] | None:
    """Returns the array that an equation negates or scales, with the sign and any scale."""
    match eqn.primitive.name, [bool(aval_of(atom).shape) for atom in eqn.invars], eqn.invars:
        case "neg", _, [Var() as array]:
            return array, -1, []
        case "mul" | "div" as name, [True, False], [Var() as array, scale]:
            return array, 1, [(scale, 1 if name == "mul" else -1)]
        case "mul", [False, True], [scale, Var() as array]:
            return array, 1, [(scale, 1)]
    return None


def _labelled(
    flow: Dataflow, dot: JaxprEqn, axes: Axes, sign: int, scales: tuple[Scale, ...]
) -> Term | None:
    """Returns a dot as a term, if a kernel can join it. `axes` labels the dot's result."""
    site = site_of(dot, flow.element_maps, flow.facts.label_dot)
    first = 1 + max(labels_of(axes), default=0)
    names = dict(enumerate(axes)) | {x: first + i for i, x in enumerate(site.spec.contracted)}
    summed = tuple(range(first, first + len(site.spec.contracted)))
    groups: Labels = ()
    if ragged := site.spec.ragged:
        is_usual = (
            site.spec.a[:1] == (ragged.rows,) == site.spec.space[:1] and len(site.spec.a) == 2
        )
        if not is_usual or site.spec.b[0] != ragged.groups or not has_one_device(dot.outvars):
            return None
        groups = (first + len(summed),)
        names[ragged.groups] = groups[0]
    a, b = (
        replace(source, axes=tuple(None if x is None else names[x] for x in source.axes))
        for source in site.inputs[:2]
    )
    term = Term(dot, (a, b), summed, sign, scales, groups)
    dtypes = {a.dtype, b.dtype, aval_of(a.atom).dtype, aval_of(b.atom).dtype}
    has_wgmma = len(dtypes) == 1 and a.dtype in (*HALVES, *[FLOAT32] * site.spec.allows_tf32)
    rows, columns = term.free(0), term.free(1)
    if not (has_wgmma and term.summed and rows and columns) or set(rows) & set(columns):
        return None
    if aval_of(dot.outvars[0]).dtype not in (a.dtype, FLOAT32):
        return None
    if groups:
        # A scale or a thin term would copy every expert's weights, or pad them.
        return None if scales or sign < 0 or term.is_thin or len(columns) > 1 else term
    return term if min(rows) < min(columns) else replace(term, factors=(b, a))


def _can_join(term: Term, total: Any) -> bool:
    """Whether the factors can take the term's scales, and need no collective that the dot does not.

    A factor must not round a scale more coarsely than the sum would. In float16, both factors could
    underflow under a scale that their product survives. A scale also lengthens K by a
    concatenation, which must not run along a sharded axis.
    """
    may_be_sharded = term.shared_k or not (term.is_thin or has_known_shards(term.dot.outvars))
    if (term.scales and may_be_sharded) or (term.shared_k and term.is_thin):
        return False
    wanted = axes_by_label(own_axes(total.shape), total.sharding.spec)
    # A sum over devices may also scatter the result, which is then sharded more than the factors.
    wanted = {label: until(axes, term.shared_k) for label, axes in wanted.items()}
    wanted[term.summed[0]] = term.shared_k
    a, b = map(_sharding_of, term.factors)
    for given, other in [(a, b), (b, a)]:
        for label, axes in given.items():
            # The dot gathers an axis that is sharded as the other factor's rows are.
            is_gathered = label not in other and set(axes) <= set(mesh_axes(other))
            is_divided = any(total.sharding.mesh.shape[name] > 1 for name in axes)
            if is_divided and axes != wanted.get(label) and not is_gathered:
                return False
    dtype = term.factors[0].dtype
    is_exact = all(
        isinstance(atom, Literal) and abs(math.frexp(atom.val)[0]) == 0.5 for atom, _ in term.scales
    )
    return not term.scales or (dtype != FLOAT16 and (dtype == total.dtype or is_exact))


def _groups(terms: Sequence[Term], depths: dict[Var, int]) -> list[list[Term]]:
    """Divides terms into groups that can share a kernel. A group's thin terms count as one."""

    def depth(term: Term) -> int:
        return depths[term.dot.outvars[0]]

    alike: dict[Hashable, list[list[Term]]] = defaultdict(list)
    for term in sorted(terms, key=depth):
        groups = alike[
            frozenset(term.free(0)),
            term.factors[0].dtype,
            term.shared_k,
            *map(id, term.group_sizes),
        ]
        last = groups[-1] if groups else []
        is_full = not term.is_thin and sum(not member.is_thin for member in last) == MOST_TERMS - 1
        if not last or is_full or depth(term) > depth(last[0]) + _MOST_DELAY:
            groups.append([])
        groups[-1].append(term)
    found = (sorted(run, key=lambda term: -term.k) for each in alike.values() for run in each)
    return [group for group in found if len(group) > 1 and not group[0].is_thin]
