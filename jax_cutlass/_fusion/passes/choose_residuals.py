"""Chooses afresh what a forward `scan` saves for its backward one.

    scan: g = x @ w; s = sigmoid(g); save g, s, g * s    ->    scan: g = x @ w; save g
    scan: read g, s, g * s                               ->    scan: read g; s = sigmoid(g); ...

`grad` saves every intermediate of an activation or a norm, and each costs a stack. This pass
saves the fewest bytes from which the rest follows. Only elementwise work is done again. Products,
reductions, calls and random bits are *sources*, and so is any value whose last bit can matter.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import is_recomputation
from jax_cutlass._base.dtypes import NIBBLES
from jax_cutlass._base.graphs import cheapest_cut
from jax_cutlass._base.jaxprs import Atom, aval_of, needed_for, read, run, size_in_bytes, variables
from jax_cutlass._base.loops import Loop
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.assemblies import behind_reshapes
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.equations import may_round, picks_or_tests
from jax_cutlass._fusion.analysis.replacement import Values
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.inline_calls import inline_calls
from jax_cutlass._fusion.passes.loop_pairs import rewrite_pairs, stacked_values, with_other_stacks

# Besides cuts, these only move elements, and take no index that could reach another device.
_MOVING = frozenset(["concatenate", "pad", "reshape", "rev"])
# Each stack is priced this much above its size, so that of two equal cuts the one with fewer wins.
_STACK_BYTES = 64


def choose_residuals(body: Body) -> Body:
    return rewrite_pairs(body, _with_less_saved) if body.policy.is_tuned else body


def _body_of(body: Body, loop: Loop) -> Body:
    outer = body.outer.inside(loop.eqn)
    return inline_calls(Body(loop.jaxpr.eqns, loop.jaxpr.outvars, outer, body.policy))


def _results_of(body: Body, values: Values, outputs: Sequence[Atom]) -> list[Any]:
    run(needed_for(outputs, body.equations), values)
    return [read(atom, values) for atom in outputs]


def _with_less_saved(body: Body, forward: Loop, backward: Loop) -> Body | None:
    first, second = _body_of(body, forward), _body_of(body, backward)
    stacked = stacked_values(forward, first.outputs)
    # What a checkpoint reads is its policy's to decide.
    pinned = {v for e in backward.jaxpr.eqns if is_recomputation(e) for v in variables(e.invars)}
    given = backward.given
    residuals = {
        var: stacked[stack]
        for var in backward.slices
        if isinstance(stack := given[var], Var) and stack in stacked and var not in pinned
    }
    readers = body.count_readers()
    readers.subtract(variables(given[var] for var in residuals))
    kept = {stack: value for stack, value in stacked.items() if readers[stack]}

    prices = dict.fromkeys(variables(kept.values()), 0)
    for var, array in forward.given.items():
        # The program's own inputs stay in memory, as do the arrays that the backward loop reads.
        is_held = not isinstance(array, Var) or array not in body.flow.definitions
        if is_held or any(array is other for other in given.values()):
            prices[var] = 0
        elif var not in forward.slices:
            prices[var] = size_in_bytes(var) // forward.length
    tested = variables(
        atom for var, atom in residuals.items() if var in second.flow.rounding_sensitive
    )
    saving = _cheapest_saving(first.flow, variables(residuals.values()), tested, prices)
    if saving.saved_bytes <= 0:
        return None

    arrays = forward.given | {v: stack for stack, v in kept.items() if isinstance(v, Var)}
    new = [var for var in saving.cut if var not in arrays]
    outputs = [*first.outputs[: forward.carried], *kept.values(), *new]
    # The two loops may have one body, so their variables must not meet.
    names = {var: Var(var.aval) for var in saving.cut}

    def restoring(values: Values) -> list[Any]:
        restored = {var: values[name] for var, name in names.items()}
        run(saving.equations, restored)
        values |= {var: read(atom, restored) for var, atom in residuals.items()}
        return _results_of(second, values, second.outputs)

    turns = (lambda values: _results_of(first, values, outputs)), restoring
    changes: dict[Var, Atom | None] = dict.fromkeys(residuals)
    changes |= {name: arrays[var] for var, name in names.items() if var in arrays}
    rewritten = with_other_stacks(
        body, (forward, backward), turns, list(kept), changes, [names[var] for var in new]
    )
    return replace(rewritten, outer=replace(body.outer, recomputes=True))


@dataclass(frozen=True)
class _Saving:
    # The values that the later loop gets, and the equations that lead from them to those it wants.
    cut: Sequence[Var]
    equations: Sequence[JaxprEqn]
    # The bytes that each turn no longer stacks.
    saved_bytes: int


def _cheapest_saving(
    flow: Dataflow, wanted: Sequence[Var], tested: Collection[Var], prices: Mapping[Var, int]
) -> _Saving:
    """Returns the cheapest values to stack, from which the backward loop can compute `wanted`.

    `tested` are the wanted values that it compares. `prices` has the bytes of each value that costs
    less than its size, as it is in memory anyway.
    """
    rounding_sensitive = flow.leading_to(picks_or_tests, tested)
    repeatable = {eqn for eqn in flow.equations if _is_repeatable(flow, eqn, rounding_sensitive)}
    needed = _needed(flow, repeatable, wanted, ())
    inputs: dict[Var, list[Var]] = {}
    for var in needed:
        eqn = flow.definitions.get(var)
        sources = [v for v in variables(eqn.invars) if v in inputs] if eqn in repeatable else None
        # What follows from no source at all, as an iota does, needs no place in the cut.
        if sources != []:
            inputs[var] = sources or []

    def price(var: Var) -> int:
        return prices.get(var, size_in_bytes(var) + _STACK_BYTES)

    cut = cheapest_cut(inputs, {var: price(var) for var in inputs}, set(wanted) & inputs.keys())
    repeated = {flow.definitions[v] for v in _needed(flow, repeatable, wanted, cut) if v not in cut}
    saved = sum(map(price, set(wanted))) - sum(map(price, cut))
    return _Saving(cut, [eqn for eqn in flow.equations if eqn in repeated], saved)


def _is_repeatable(flow: Dataflow, eqn: JaxprEqn, rounding_sensitive: Collection[Var]) -> bool:
    if not eqn.outvars or (element_map := flow.element_maps.get(eqn.outvars[0])) is None:
        atoms = (*eqn.invars, *eqn.outvars)
        divisions = {frozenset(aval_of(atom).sharding.spec.partitions) - {None} for atom in atoms}
        is_local = len(divisions) == 1
        # A kernel writes the parts of a product apart, and so does not have the whole to save.
        is_cut = traits_of(eqn).cuts and not flow.region_with(behind_reshapes(flow, eqn.invars[0]))
        is_moved = is_cut or eqn.primitive.name in _MOVING
        return is_local and (is_moved or _widens_nibbles(eqn))
    return not (eqn.outvars[0] in rounding_sensitive and may_round(element_map))


def _widens_nibbles(eqn: JaxprEqn) -> bool:
    """Whether an equation casts 4-bit values. No epilogue reads those, so it has no element map."""
    return eqn.primitive.name == "convert_element_type" and aval_of(eqn.invars[0]).dtype in NIBBLES


def _needed(
    flow: Dataflow, repeatable: Collection[JaxprEqn], wanted: Sequence[Var], given: Collection[Var]
) -> list[Var]:
    """Returns the wanted values in order, after all behind them up to a source or a given one."""
    found = flow.ancestors(wanted, lambda var: var in given or flow.producer(var) not in repeatable)
    defined = [var for var in flow.definitions if var in found]
    return [var for var in found if var not in flow.definitions] + defined
