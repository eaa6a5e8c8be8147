"""Takes the routing weights off the gathered cotangent of experts, so that it needs no copy.

With `rows = dy[tokens]`, `y = ragged(h, w)` and `p = ragged(rows, w.mT)`:

    ragged(s * rows, w.mT)      ->    s * p
    ragged(h.T, s * rows)       ->    ragged((s * h).T, rows)
    (rows * y).sum(1)           ->    (p * h).sum(1)

The backward pass then needs no `y`, and one epilogue computes all three from the pre-activations.

The first two only round at another place. bfloat16 has the range of float32, so `p` or `s * h` can
leave it only beyond 1e38, where `rows * y` does too. float16 has no such room, and is left alone.
A row that belongs to no group gives 0 in the first and the third, whatever its `s` and `h` hold.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32
from jax_cutlass._base.jaxprs import Atom, aval_of, is_ordinary, read
from jax_cutlass._base.placement import conform, varying_axes, varying_over
from jax_cutlass._epilogue.operations import is_elementwise
from jax_cutlass._fusion.analysis.dataflow import Graph
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.analysis.routes import picks_rows
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.dots import is_ragged

_DTYPES = (BFLOAT16, FLOAT32)


def move_row_scales(body: Body) -> Body:
    dots = list(filter(is_ragged, body.equations))
    if not body.policy.is_tuned or not dots or not any(map(picks_rows, body.equations)):
        return body
    claimed = set[JaxprEqn]()
    found = (_replacement(body.graph, dot, claimed) for dot in dots)
    return splice(body, list(filter(None, found)))


@dataclass(frozen=True)
class _ScaledRows:
    gather: JaxprEqn
    # Each is a scalar, or has one value for each row.
    scales: Sequence[Atom]

    @property
    def atoms(self) -> list[Atom]:
        return [*self.gather.invars, *self.scales]

    def rows(self, values: Values, like: Atom) -> jax.Array:
        source, indices = (read(atom, values) for atom in self.gather.invars)
        return bind(self.gather, [source.astype(aval_of(like).dtype), indices])[0]

    def times(self, values: Values, array: jax.Array, used: jax.Array | None = None) -> jax.Array:
        for scale in self.scales:
            own = jnp.asarray(read(scale, values), FLOAT32).reshape(-1)
            if used is not None and isinstance(scale, Var):
                own = jnp.where(used, own, 0)
            array = array * own[:, None]
        return array


def _behind_casts(graph: Graph, atom: Atom) -> Atom:
    """Follows a value back through casts between bfloat16 and float32."""
    while (eqn := graph.producer(atom)) and eqn.primitive.name in ("convert_element_type", "pvary"):
        if not {aval_of(atom).dtype, aval_of(eqn.invars[0]).dtype} <= set(_DTYPES):
            break
        atom = eqn.invars[0]
    return atom


def _row_scale(graph: Graph, atom: Atom) -> Atom | None:
    """Returns the scalar or the column that a factor of a matrix holds, if that is all it holds."""
    aval, step = aval_of(atom), graph.element_maps.get(atom) if isinstance(atom, Var) else None
    if aval.shape[1:] in ((), (1,)):
        return atom
    is_broadcast = step and step.eqn.primitive is lax.broadcast_in_dim_p
    return step.eqn.invars[0] if step and is_broadcast and 1 not in step.sources[0] else None


def _scaled_rows(graph: Graph, atom: Atom) -> _ScaledRows | None:
    scales, shape = list[Atom](), aval_of(atom).shape
    while eqn := graph.producer(atom := _behind_casts(graph, atom)):
        if aval_of(atom).dtype not in _DTYPES or aval_of(atom).shape != shape:
            break
        if picks_rows(eqn):
            return _ScaledRows(eqn, scales)
        if eqn.primitive is not lax.mul_p or not is_ordinary(eqn):
            break
        one, other = (_row_scale(graph, factor) for factor in eqn.invars)
        if (scale := other if one is None else one) is None:
            break
        scales.append(scale)
        atom = eqn.invars[one is not None]
    return None


def _summed_axes(dot: JaxprEqn) -> tuple[int, int] | None:
    """Returns the axis that each factor of an ordinary grouped product is summed over."""
    numbers = dot.params["ragged_dot_dimension_numbers"]
    (left, right), (batch, _) = numbers.dot_dimension_numbers
    a, b = map(aval_of, dot.invars[:2])
    is_plain = a.ndim == 2 and b.ndim == 2 + len(numbers.rhs_group_dimensions) and len(left) == 1
    is_plain = is_plain and tuple(numbers.lhs_ragged_dimensions) == (0,) and not batch
    has_dtypes = {aval_of(atom).dtype for atom in (*dot.invars[:2], *dot.outvars)} <= set(_DTYPES)
    is_usual = is_ordinary(dot) and dot.params["group_offset"] is None
    return (left[0], right[0]) if is_plain and has_dtypes and is_usual else None


def _replacement(graph: Graph, dot: JaxprEqn, claimed: set[JaxprEqn]) -> Replacement | None:
    if (axes := _summed_axes(dot)) is None or not has_one_device([*dot.invars, *dot.outvars]):
        return None
    if axes[0] == 1:
        scaled = _scaled_rows(graph, dot.invars[0])
        return _scaling_after(graph, dot, scaled, claimed) if scaled and scaled.scales else None
    for side in (1, 0):
        if axes == (0, 0) and (scaled := _scaled_rows(graph, dot.invars[side])) and scaled.scales:
            return _scaling_the_other(graph, dot, side, scaled)
    return None


def _multiply(dot: JaxprEqn, inputs: Sequence[jax.Array]) -> jax.Array:
    varying = varying_axes(map(jax.typeof, inputs))
    return bind(dot, [varying_over(array, varying) for array in inputs])[0]


def _last_step(graph: Graph, atom: Atom) -> JaxprEqn | None:
    """Returns the elementwise equation that rounds a value to bfloat16."""
    eqn = graph.producer(atom)
    if eqn is None or not is_elementwise(eqn) or aval_of(atom).dtype != BFLOAT16:
        return None
    is_arithmetic = eqn.primitive.name in ("mul", "div", "add", "sub", "max", "square")
    return eqn if is_arithmetic or eqn.primitive is lax.convert_element_type_p else None


def _sources(graph: Graph, atom: Atom) -> list[Atom]:
    return step.invars if (step := _last_step(graph, atom)) else [atom]


def _unrounded(graph: Graph, atom: Atom, values: Values) -> jax.Array:
    """Repeats a value's last step in float32, so that the value itself need not be kept."""
    inputs = [jnp.asarray(read(x, values), FLOAT32) for x in _sources(graph, atom)]
    step = _last_step(graph, atom)
    is_cast = step is None or step.primitive is lax.convert_element_type_p
    return inputs[0] if step is None or is_cast else bind(step, inputs)[0]


def _scaling_the_other(graph: Graph, dot: JaxprEqn, side: int, scaled: _ScaledRows) -> Replacement:
    other = dot.invars[1 - side]

    def function(values: Values) -> list[jax.Array]:
        factor = scaled.times(values, _unrounded(graph, other, values))
        factors = [factor.astype(aval_of(other).dtype), scaled.rows(values, dot.invars[side])]
        return [_multiply(dot, [*factors[:: 1 if side else -1], read(dot.invars[2], values)])]

    atoms = [*scaled.atoms, *_sources(graph, other), dot.invars[2]]
    return Replacement.on_values(dot, function, atoms, dot.outvars)


@dataclass(frozen=True)
class _RowSum:
    """`(rows * (y + addends)).sum(1)`, in which `y` is a product of `hidden`."""

    eqn: JaxprEqn
    hidden: Atom
    addends: Sequence[Atom]


def _row_sums(graph: Graph, dot: JaxprEqn, rows: Var) -> Iterator[_RowSum]:
    """Yields the sums that multiply these rows by the product whose transpose `dot` is."""

    def readers(var: Var) -> Iterator[JaxprEqn]:
        for eqn in graph.readers[var]:
            is_cast = (
                len(eqn.outvars) == 1 and _behind_casts(graph, eqn.outvars[0]) is not eqn.outvars[0]
            )
            yield from readers(eqn.outvars[0]) if is_cast else [eqn]

    def is_forward(atom: Atom) -> bool:
        eqn, own = graph.producer(atom), _summed_axes(dot)
        axes = eqn and is_ragged(eqn) and _summed_axes(eqn)
        if not (eqn and axes and own) or axes[0] != 1 or axes[1] == own[1]:
            return False
        groups = [x.params["ragged_dot_dimension_numbers"].rhs_group_dimensions for x in (eqn, dot)]
        is_same = all(x is y for x, y in zip(eqn.invars[1:], dot.invars[1:], strict=True))
        return is_same and tuple(groups[0]) == tuple(groups[1])

    for product in (eqn for eqn in readers(rows) if eqn.primitive is lax.mul_p):
        one, other = (_behind_casts(graph, atom) for atom in product.invars)
        terms = [other if one is rows else one]
        if (addition := graph.producer(terms[0])) and addition.primitive is lax.add_p:
            terms = [_behind_casts(graph, atom) for atom in addition.invars]
        forward = next(filter(is_forward, terms), None)
        for eqn in readers(product.outvars[0]) if isinstance(forward, Var) else ():
            if eqn.primitive is lax.reduce_sum_p and tuple(eqn.params["axes"]) == (1,):
                assert isinstance(forward, Var)
                terms.remove(forward) if forward in terms else None
                yield _RowSum(eqn, graph.definitions[forward].invars[0], terms)


def _is_in_a_group(sizes: jax.Array, rows: int) -> jax.Array:
    clipped = sizes.clip(0, min(rows, jnp.iinfo(sizes.dtype).max))
    return jnp.arange(rows, dtype=jnp.uint32) < clipped.astype(jnp.uint32).sum(dtype=jnp.uint32)


def _scaling_after(
    graph: Graph, dot: JaxprEqn, scaled: _ScaledRows, claimed: set[JaxprEqn]
) -> Replacement:
    gathered = scaled.gather.outvars[0]
    sums = [each for each in _row_sums(graph, dot, gathered) if each.eqn not in claimed]
    claimed.update(each.eqn for each in sums)
    outputs = [*dot.outvars, *(each.eqn.outvars[0] for each in sums)]

    def function(values: Values) -> list[jax.Array]:
        rows = scaled.rows(values, dot.invars[0])
        others = [read(atom, values) for atom in dot.invars[1:]]
        product = _multiply(dot, [rows, *others]).astype(FLOAT32)
        is_in_a_group = _is_in_a_group(others[1], len(rows))
        results = [scaled.times(values, product, is_in_a_group)]
        for each in sums:
            hidden = _unrounded(graph, each.hidden, values).astype(aval_of(each.hidden).dtype)
            total = jnp.where(is_in_a_group, (product * hidden.astype(FLOAT32)).sum(1), 0)
            for addend in each.addends:
                total += (rows.astype(FLOAT32) * jnp.asarray(read(addend, values), FLOAT32)).sum(1)
            results.append(total)
        avals = map(aval_of, outputs)
        return [conform(x.astype(aval.dtype), aval) for x, aval in zip(results, avals, strict=True)]

    atoms = [*scaled.atoms, *dot.invars[1:]]
    atoms += [x for each in sums for x in (*_sources(graph, each.hidden), *each.addends)]
    return Replacement.in_steps(dot, function, atoms, outputs)
