"""Turns a sum of products into one product, whose factors are concatenated along K.

    x @ w + s * (thin @ b)    ->    concatenate([x, thin], 1) @ concatenate([w, s * b], 0)

The kernel reads the parts where they lie. Only the thin ones of several terms are really copied.

The identity only reorders one sum, which stays in float32, so its error is within that of rounding
each product. `term_guards.py` has what a scale and a gate need beyond that.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.dtypes import FLOAT16, FLOAT32, DType
from jax_cutlass._base.graphs import reach
from jax_cutlass._base.jaxprs import aval_of, read, size_in_bytes, variables
from jax_cutlass._base.labels import Labels, is_in_order, labels_of, own_axes, with_axes
from jax_cutlass._base.placement import resharded
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.analysis.sums import ADDITIONS, Sum, Term, sums_in
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.regrouping import Regrouping, regroup_where_it_pays
from jax_cutlass._kernels.problem import VECTOR_BITS
from jax_cutlass._primitive.dots import as_value_of
from jax_cutlass._primitive.sharding.assignment import axes_by_label, spec_for, until
from jax_cutlass._primitive.term_guards import scaled_blocks, sign_blocks, without_infinities

# The parts of A and of B, for the dot of each term.
Factors = dict[JaxprEqn, list[jax.Array]]


def join_sums(body: Body) -> Body:
    return regroup_where_it_pays(body, joinable_sums) if body.policy.works_in_place else body


def joinable_sums(flow: Dataflow) -> Iterator[Regrouping]:
    # The halves of a gate share the first factor of their longest term.
    by_factor: dict[int, list[Sum]] = defaultdict(list)
    for each in reversed([each for each in sums_in(flow) if _may_join(flow, each)]):
        by_factor[id(each.groups[0][0].factors[0].atom)].append(each)
    for sums in by_factor.values():
        while sums:
            first = sums.pop(0)
            partners = [other for other in sums if _is_gate(flow, first, other)][:1]
            sums[:] = [other for other in sums if other not in partners]
            yield _joining([first, *partners])


def _terms(sums: Sequence[Sum]) -> list[Term]:
    return [term for each in sums for group in each.groups for term in group]


def _may_join(flow: Dataflow, total: Sum) -> bool:
    sites = (flow.site_of(term.dot) for term in _terms([total]))
    is_huge = any(site and site.is_too_long for site in sites)
    return not is_huge and total.result not in flow.must_round_alike


def _inputs(sums: Sequence[Sum]) -> list[Var]:
    atoms = [atom for total in sums for atom, _ in total.others]
    for term in _terms(sums):
        atoms += [*(factor.atom for factor in term.factors), *(atom for atom, _ in term.scales)]
        atoms += term.group_sizes
    return variables(atoms)


def _is_gate(flow: Dataflow, first: Sum, second: Sum) -> bool:
    """Whether two sums are like `x @ w + thin @ b` for one x, and multiply each other."""
    if any(len(half.groups) > 1 or not half.groups[0][1].is_thin for half in (first, second)):
        return False
    # The halves share x as it is, so neither can lengthen it.
    if any(term.scales for term in (first.groups[0][0], second.groups[0][0])):
        return False
    forms = [
        (a.axes, b.axes, aval_of(b.atom), aval_of(each.result))
        for each in (first, second)
        for a, b in [each.groups[0][0].factors]
    ]
    if forms[0] != forms[1]:
        return False

    def consumers(var: Var) -> list[Var]:
        return [x for eqn in flow.users[var] for x in eqn.outvars if x in flow.element_maps]

    one, other = (reach([each.result], consumers) for each in (first, second))
    # What only adds them is linear, and `linear_transpose` could not follow the guards of a gate.
    meetings = (x for x in one & other if flow.definitions[x].primitive.name not in ADDITIONS)
    is_gate = any(len(flow.sources(var)) > 1 for var in meetings)
    return is_gate and not flow.needs_any(_inputs([first, second]), [first.result, second.result])


def _joining(sums: Sequence[Sum]) -> Regrouping:
    """Proposes to join one sum, or the two of a gate, which then share their first factor."""
    aval = aval_of(sums[0].result)
    joints = [_Joint(groups, aval) for groups in zip(*(each.groups for each in sums), strict=True)]
    # Addends change places, so a partial sum may be larger than any of the program's.
    has_partial_sums = len(joints) > 1 or any(each.others for each in sums)
    dtype = FLOAT32 if aval.dtype == FLOAT16 and has_partial_sums else aval.dtype

    def function(values: Values) -> list[jax.Array]:
        products = zip(*(list(joint.products(values, dtype)) for joint in joints), strict=True)
        results = []
        for each, (total, *rest) in zip(sums, products, strict=True):
            others = [(read(atom, values), sign) for atom, sign in each.others]
            for addend, sign in [*((product, 1) for product in rest), *others]:
                add = lax.add if sign > 0 else lax.sub
                total = add(total, lax.convert_element_type(addend, dtype))
            results.append(as_value_of(each.result, total, tuple(range(total.ndim))))
        return results

    dots = [term.dot for term in _terms(sums)]
    # XLA reads each further product back, if only in the GEMM that adds it. That GEMM can add
    # nothing else, so a residual takes a pass of three arrays.
    residuals = sum(any(aval_of(x).size == aval.size for x, _ in each.others) for each in sums)
    saved = size_in_bytes(sums[0].result) * (len(dots) - len(sums) * len(joints) + 3 * residuals)
    added = [traffic for joint in joints for traffic in joint.passes()]
    replacement = Replacement.on_values(
        dots[0], function, _inputs(sums), [each.result for each in sums]
    )
    return Regrouping(replacement, dots, saved, added)


@dataclass(frozen=True)
class _Joint:
    """The terms of one product, or of two that share A. All factors lie as the first term's do."""

    groups: Sequence[Sequence[Term]]
    # The type of the sum.
    aval: Any

    @property
    def _lead(self) -> Term:
        return self.groups[0][0]

    def _has_k_last(self, side: int) -> bool:
        return labels_of(self._lead.factors[side].axes)[-1] in self._lead.summed

    def _order(self, term: Term, side: int) -> Labels:
        groups, free = term.groups * side, self._lead.free(side)
        return groups + (free + term.summed if self._has_k_last(side) else term.summed + free)

    def _scaled_side(self, term: Term) -> int | None:
        """Returns the side that takes the sign and the scales: the smaller, unless it is shared."""
        if term.sign > 0 and not term.scales:
            return None
        a, b = (size_in_bytes(factor.atom) for factor in term.factors)
        return int(len(self.groups) > 1 or b <= a)

    def _is_gated(self, term: Term) -> bool:
        """Whether a term's part of A meets zeros in the other group's B."""
        return term.is_thin and len(self.groups) > 1

    def _block_count(self, term: Term) -> int:
        return 1 + bool(term.scales) + self._is_gated(term)

    def passes(self) -> Iterator[int]:
        """Yields the traffic of each of XLA's passes that prepares factors."""
        terms = [term for group in self.groups for term in group]
        thin = [term for term in terms if term.is_thin]
        for side in (0, 1):
            changed = [
                term
                for term in terms
                if self._scaled_side(term) == side
                or self._block_count(term) > 1
                or not is_in_order(labels_of(term.factors[side].axes), self._order(term, side))
                or (term.is_thin and (len(thin) > 1 or self._padding(term.k)))
            ]
            if changed:
                yield sum(
                    (1 + self._block_count(term)) * size_in_bytes(term.factors[side].atom)
                    for term in changed
                )

    def _padding(self, k: int) -> int:
        return -k % (VECTOR_BITS // 8 // self._lead.factors[0].dtype.itemsize)

    def _k_axis(self, side: int) -> int:
        groups = len(self._lead.groups) * side
        return groups + len(self._lead.free(side)) * self._has_k_last(side)

    def _factor(self, values: Values, term: Term, side: int) -> jax.Array:
        """Returns a factor with one axis for K, and any sign: `-(a @ b) = a @ -b` always holds."""
        source = term.factors[side]
        array = with_axes(read(source.atom, values), source.axes, self._order(term, side))
        if (sharding := self.aval.sharding).mesh.explicit_axes:
            free = axes_by_label(own_axes(self.aval.shape), sharding.spec)
            wanted = {label: until(axes, term.shared_k) for label, axes in free.items()}
            spec = spec_for(self._order(term, side), wanted | {term.summed[0]: term.shared_k})
            array = resharded(array, sharding.update(spec=spec))
        array = lax.neg(array) if term.sign < 0 and self._scaled_side(term) == side else array
        return lax.collapse(array, self._k_axis(side), self._k_axis(side) + len(term.summed))

    def _factors(self, values: Values, term: Term) -> list[jax.Array]:
        """Returns a term's parts of A and of B, each with the blocks that guard it."""
        a, b = (self._factor(values, term, side) for side in (0, 1))
        scales = [(read(atom, values), exponent) for atom, exponent in term.scales]
        finite = without_infinities(a) if self._is_gated(term) else a
        blocks: Sequence[Sequence[jax.Array]] = [finite], [b]
        if scales and self._scaled_side(term) == 1:
            blocks = scaled_blocks(finite, b, scales)
        elif scales:
            blocks = scaled_blocks(b, finite, scales)[::-1]
        if self._is_gated(term):
            blocks = [[*run, x] for run, x in zip(blocks, sign_blocks(a, b, scales), strict=True)]
        return [self._concatenated(run, side) for side, run in enumerate(blocks)]

    def _concatenated(self, parts: Sequence[jax.Array], side: int) -> jax.Array:
        return lax.concatenate(parts, self._k_axis(side)) if len(parts) > 1 else parts[0]

    def _joined(self, factors: Factors, group: Sequence[Term], side: int) -> jax.Array:
        """Returns a group's A or B. B has zeros where A holds the thin terms of another group."""
        parts = [factors[term.dot][side] for term in group if not term.is_thin]
        axis = self._k_axis(side)
        thin = [term for terms in self.groups for term in terms if term.is_thin]

        def zeros(k: int) -> jax.Array:
            shape = parts[0].shape
            return jnp.zeros_like(parts[0], shape=(*shape[:axis], k, *shape[axis + 1 :]))

        rest = [
            factors[term.dot][side]
            if side == 0 or any(term is member for member in group)
            else zeros(self._block_count(term) * term.k)
            for term in thin
        ]
        # Both factors are padded, so these zeros meet only zeros.
        if padding := self._padding(sum(part.shape[axis] for part in rest)):
            rest.append(zeros(padding))
        if rest:
            parts.append(self._concatenated(rest, side))
        return lax.concatenate(parts, axis)

    def products(self, values: Values, dtype: DType) -> Iterator[jax.Array]:
        factors = {term.dot: self._factors(values, term) for terms in self.groups for term in terms}
        a, lead = self._joined(factors, self.groups[0], 0), self._lead
        numbers: Any = (((self._k_axis(0),), (self._k_axis(1),)), ((), ()))
        labels, given = lead.free(0) + lead.free(1), self.aval.sharding
        sharding = (
            given.update(spec=jax.P(*(given.spec[x] for x in labels))) if lead.shared_k else None
        )
        for group in self.groups:
            b = self._joined(factors, group, 1)
            precision = lead.dot.params["precision"]
            if lead.groups:
                ragged = lax.RaggedDotDimensionNumbers(numbers, [0], [0])
                sizes = read(lead.group_sizes[0], values)
                product = lax.ragged_dot_general(a, b, sizes, ragged, precision, dtype)
            else:
                product = lax.dot_general(a, b, numbers, precision, dtype, out_sharding=sharding)
            yield with_axes(product, labels, own_axes(self.aval.shape))
