"""Rewrites the body of a forward `shard_map` and that of its backward one as a single body.

The joint body is then divided again, and the forward call saves the fewest bytes that will do.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import open_jaxpr
from jax_cutlass._base.jaxprs import (
    Atom,
    aval_of,
    dependent_on,
    is_ordinary,
    needed_for,
    read,
    run,
    trace_beside,
    variables,
)
from jax_cutlass._base.placement import varying_axes
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.analysis.savings import cheapest_saving
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import plain_call_inliner
from jax_cutlass._fusion.passes.splice import splice, stand_in

Rewrite = Callable[[Body], Body | None]
_SETTINGS = ("mesh", "newly_manual_axes", "check_vma")


class _Outside(NamedTuple):
    """The whole array of which a value inside is a shard."""

    array: Atom
    spec: jax.P
    # Whether the shards have one more axis in front, along which they are joined.
    is_stacked: bool = False


def rewrite_shard_map_pairs(
    body: Body, may_gain: Callable[[JaxprEqn], bool], rewrite: Rewrite
) -> Body:
    """`rewrite` returns None for a joint body that it leaves alone."""
    # A rewrite replaces both calls, so the pairs are found again by their places.
    for place in range(len(list(_pairs(body, may_gain)))):
        for pair in list(_pairs(body, may_gain))[place : place + 1]:
            body = _rewritten(body, *pair, rewrite) or body
    return body


def _pairs(body: Body, may_gain: Callable[[JaxprEqn], bool]) -> Iterator[tuple[JaxprEqn, JaxprEqn]]:
    """Yields each call with a later one that reads several of its results."""
    makers: dict[Var, JaxprEqn] = {}
    for eqn in body.equations:
        if eqn.primitive.name != "shard_map" or not is_ordinary(eqn) or not may_gain(eqn):
            continue
        sources = [makers[var] for var in variables(eqn.invars) if var in makers]
        for other in dict.fromkeys(sources):
            is_alike = all(eqn.params[name] == other.params[name] for name in _SETTINGS)
            if sources.count(other) > 1 and is_alike and eqn.ctx == other.ctx:
                yield other, eqn
        makers |= dict.fromkeys(eqn.outvars, eqn)


def _rewritten(body: Body, forward: JaxprEqn, backward: JaxprEqn, rewrite: Rewrite) -> Body | None:
    first, second = (open_jaxpr(eqn.params["jaxpr"]) for eqn in (forward, backward))
    outside = map(_Outside, forward.invars, forward.params["in_specs"])
    early = {Var(own.aval): each for own, each in zip(first.invars, outside, strict=True)}
    inliner = plain_call_inliner()
    outside = map(_Outside, forward.outvars, forward.params["out_specs"])
    results = dict(zip(outside, inliner.add_body(first, list(early)), strict=True))

    def is_exact(each: _Outside) -> bool:
        """Without `check_vma`, a result that is said to be replicated may be any device's."""
        named = set(jax.tree.leaves(tuple(each.spec)))
        return bool(forward.params["check_vma"] or named >= forward.params["newly_manual_axes"])

    known: dict[_Outside, Atom] = {x: var for var, x in early.items() if isinstance(x.array, Var)}
    known |= {each: atom for each, atom in results.items() if is_exact(each)}
    late, inputs, readers = dict[Var, _Outside](), list[Atom](), body.count_readers()
    outside = map(_Outside, backward.invars, backward.params["in_specs"])
    for own, each in zip(second.invars, outside, strict=True):
        if isinstance(each.array, Var) and each in known and known[each].aval == own.aval:
            inputs.append(known[each])
            readers[each.array] -= 1
        else:
            inputs.append(var := Var(own.aval))
            late[var] = each
    kept = {each: atom for each, atom in results.items() if readers[variables([each.array])[0]]}
    # The forward kernels must not wait for anything that only the backward call has.
    inliner.add(gap := stand_in(forward, variables(kept.values()), list(late)))
    outputs = [*kept.values(), *inliner.add_body(second, inputs)]
    equations, outer = needed_for(outputs, inliner.equations), body.outer.inside(forward)
    if (joint := rewrite(Body(equations, outputs, outer, body.policy, body.constants))) is None:
        return None

    is_late = dependent_on(late, joint.equations)
    equations = [eqn for eqn in joint.equations if eqn.primitive is not gap.primitive]
    before = [eqn for eqn in equations if is_late.isdisjoint(eqn.outvars)]
    after = [eqn for eqn in equations if not is_late.isdisjoint(eqn.outvars)]
    ends = joint.outputs[len(kept) :]
    wanted = variables([*ends, *(atom for eqn in after for atom in eqn.invars)])
    wanted = [var for var in dict.fromkeys(wanted) if var not in is_late]
    saving = cheapest_saving(joint.flow, wanted, (), dict.fromkeys(early, 0))
    new = [var for var in saving.cut if var not in early]

    specs = [_joining(forward, var) for var in new]
    written = [*zip(joint.outputs, kept, strict=False)]
    written += [(var, _Outside(var, spec, True)) for var, spec in zip(new, specs, strict=True)]
    saver = _mapped(forward, early, before, written)
    arrays = [each.array for each in early.values()]
    saved = list(map(Var, trace_beside(forward, saver, arrays).out_avals[len(kept) :]))
    given = {var: early[var] for var in saving.cut if var in early} | late
    given |= {x: _Outside(y, spec, True) for x, y, spec in zip(new, saved, specs, strict=True)}
    outside = map(_Outside, backward.outvars, backward.params["out_specs"])
    reader = _mapped(
        backward, given, [*saving.equations, *after], [*zip(ends, outside, strict=True)]
    )
    replacements = [
        Replacement(forward, saver, arrays, [*variables(each.array for each in kept), *saved]),
        Replacement(backward, reader, [each.array for each in given.values()], backward.outvars),
    ]
    return replace(splice(body, replacements), outer=replace(body.outer, recomputes=True))


def _joining(call: JaxprEqn, var: Var) -> jax.P:
    """Returns the spec that joins a value's shards along a new first axis."""
    axes = call.params["newly_manual_axes"]
    axes = axes & varying_axes([aval_of(var)]) if call.params["check_vma"] else axes
    names = tuple(name for name in call.params["mesh"].axis_names if name in axes)
    return jax.P(names or None)


def _mapped(
    like: JaxprEqn,
    inputs: Mapping[Var, _Outside],
    equations: Sequence[JaxprEqn],
    outputs: Sequence[tuple[Atom, _Outside]],
) -> Callable[..., Any]:
    """Returns a `shard_map` like this one, which runs the equations."""

    def function(*shards: jax.Array) -> list[jax.Array]:
        pairs = zip(inputs.items(), shards, strict=True)
        values = {var: shard[0] if each.is_stacked else shard for (var, each), shard in pairs}
        run(needed_for([atom for atom, _ in outputs], equations), values)
        results = ((read(atom, values), each) for atom, each in outputs)
        return [array[None] if each.is_stacked else array for array, each in results]

    return jax.shard_map(
        function,
        mesh=like.params["mesh"],
        in_specs=tuple(each.spec for each in inputs.values()),
        out_specs=[each.spec for _, each in outputs],
        axis_names=like.params["newly_manual_axes"],
        check_vma=like.params["check_vma"],
    )
