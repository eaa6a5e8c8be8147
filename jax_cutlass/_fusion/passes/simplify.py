"""Gives the spellings of one computation one form, so that the later passes need to know only that.

    with_sharding_constraint(z, spec)    ->    z, on a mesh of one device
    reshard(z, spec)                     ->    z, if it has that sharding
    z.reshape(8, -1).reshape(m, n).T     ->    z.T
    einsum("mn,n->mn", z, scale)         ->    z * scale
    scan(layer, x, q * s)                ->    scan(lambda x, q, s: layer(x, q * s), x, q, s)

No value changes, but for roundings within a dequantisation. XLA too runs a dot as elementwise work
if neither factor is reused.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import constrained_sharding
from jax_cutlass._base.dtypes import FLOAT32, HALVES
from jax_cutlass._base.index import Index
from jax_cutlass._base.jaxprs import aval_of, is_ordinary, variables
from jax_cutlass._base.labels import Axes, labels_of, own_axes, spread, with_axes
from jax_cutlass._base.placement import broadcast_alike, conform, divided_axes, has_pending_sum
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.equations import element_map_of, keeps_size
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.read_quantized import loops_over_stored_stacks
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.dots import as_value_of, input_axes
from jax_cutlass._primitive.sharding.assignment import auto_size


def simplify(body: Body) -> Body:
    # A result's constraint stops no epilogue, and names the sharding that the caller gets.
    results, moves, found = set(variables(body.outputs)), dict[Var, JaxprEqn](), []
    for eqn in body.equations:
        if len(eqn.outvars) != 1 or not is_ordinary(eqn):
            continue
        if eqn.primitive is lax.dot_general_p:
            found.append(_without_a_product(eqn, moves))
        elif eqn.outvars[0] in results:
            continue
        elif _is_idle_constraint(eqn):
            found.append(Replacement(eqn, lambda array: [array], eqn.invars, eqn.outvars))
        elif traits_of(eqn).moves_axes and keeps_size(eqn):
            moves[eqn.outvars[0]] = eqn
            found.append(_as_one_transpose(eqn, moves))
    return splice(body, [*filter(None, found), *loops_over_stored_stacks(body)])


def _is_idle_constraint(eqn: JaxprEqn) -> bool:
    """Whether a constraint has no effect. One that brings a value onto a mesh may pick a device."""
    if eqn.primitive.name == "reshard":
        before, after = (aval_of(atom) for atom in (*eqn.invars, *eqn.outvars))
        return bool(before == after and not after.sharding.mesh.auto_axes)
    if (sharding := constrained_sharding(eqn)) is None or auto_size(sharding.mesh) > 1:
        return False
    return bool(aval_of(eqn.invars[0]).sharding.mesh == sharding.mesh.abstract_mesh)


def _as_one_transpose(last: JaxprEqn, moves: dict[Var, JaxprEqn]) -> Replacement | None:
    """Replaces a chain of moves that regroups axes, and ends with the axes that it began with."""
    chain, aval = [last], aval_of(last.outvars[0])
    while isinstance(source := chain[0].invars[0], Var) and source in moves:
        chain.insert(0, moves[source])
        start = aval_of(chain[0].invars[0])
        if start.size != aval.size or not isinstance(aval.size, int) or not aval.size:
            return None
        if sorted(n for n in start.shape if n > 1) != sorted(n for n in aval.shape if n > 1):
            continue
        if all(map(element_map_of, chain)) or any(eqn.ctx != last.ctx for eqn in chain):
            continue
        whole = index = Index.of(start.shape)
        for eqn in chain:
            if not isinstance(moved := index.through(eqn), Index):
                return None
            index = moved
        if set(filter(None, index.digits)) == set(filter(None, whole.digits)):
            axes = tuple(whole.digits.index(run) if run else None for run in index.digits)
            function = functools.partial(_transposed, axes, aval)
            return Replacement(last, function, chain[0].invars[:1], last.outvars)
    return None


def _transposed(axes: Axes, aval: jax.core.ShapedArray, array: jax.Array) -> list[jax.Array]:
    return [conform(with_axes(array, own_axes(array.shape), axes), aval)]


def _without_a_product(dot: JaxprEqn, moves: dict[Var, JaxprEqn]) -> Replacement | None:
    """Makes elementwise work of a dot in which one factor scales the other, or all axes match."""
    (var,), axes = dot.outvars, input_axes(dot)
    avals = [aval_of(atom) for atom in (*dot.invars, var)]
    (summed, _), (batch, _) = dot.params["dimension_numbers"]
    free = [aval.ndim - len(summed) - len(batch) for aval in avals[:2]]
    has_algorithm = not isinstance(dot.params["precision"], tuple | None)
    if not batch or (max(free) if summed else min(free)) or has_algorithm or has_pending_sum(dot):
        return None
    if any(aval.dtype not in (FLOAT32, *HALVES) for aval in avals):
        return None
    # With `out_sharding`, the factors may be sharded in ways that a multiplication refuses.
    pairs = {
        (axes[i][x], avals[i].sharding.spec[x]) for i in (0, 1) for x in divided_axes(avals[i])
    }
    names = jax.tree.leaves([entry for _, entry in pairs])
    if len(dict(pairs)) < len(pairs) or len(set(names)) < len(names):
        return None
    kept = own_axes(avals[2].shape)
    # The work is done in the layout of the larger factor, or of one that was not transposed for it.
    is_moved = [isinstance(atom, Var) and atom in moves for atom in dot.invars]
    sides = sorted((0, 1), key=lambda side: (-len(labels_of(axes[side])), is_moved[side]))
    space = tuple(dict.fromkeys(label for side in sides for label in labels_of(axes[side])))
    is_alike = len({aval.dtype for aval in avals}) == 1

    def function(*factors: jax.Array) -> list[jax.Array]:
        a, b = (
            spread(with_axes(array, given, labels_of(given)), labels_of(given), space).astype(
                avals[2].dtype if is_alike and not summed else FLOAT32
            )
            for array, given in zip(factors, axes, strict=True)
        )
        terms = lax.mul(*broadcast_alike(a, b))
        if summed:
            terms = jnp.sum(terms, [i for i, label in enumerate(space) if label not in kept])
        left = tuple(label for label in space if label in kept)
        return [as_value_of(var, spread(terms, left, labels_of(kept)), kept)]

    return Replacement(dot, function, dot.invars, dot.outvars)
