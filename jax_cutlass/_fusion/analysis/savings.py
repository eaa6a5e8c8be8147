"""Finds the fewest bytes that a forward pass can save, from which its backward pass has the rest.

Only elementwise work is done again. Products, reductions, calls and random bits are *sources*, and
so is any value whose last bit can matter.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.dtypes import NIBBLES
from jax_cutlass._base.graphs import cheapest_cut
from jax_cutlass._base.jaxprs import aval_of, size_in_bytes, variables
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.assemblies import behind_reshapes
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.equations import may_round, picks_or_tests
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.routes import picks_rows
from jax_cutlass._primitive.dots import is_ragged

# Besides cuts, these only move elements, and take no index that could reach another device.
_MOVING = frozenset(["concatenate", "pad", "reshape", "rev"])
# Each stack is priced this much above its size, so that of two equal cuts the one with fewer wins.
_STACK_BYTES = 64


@dataclass(frozen=True)
class Saving:
    # The values that the later loop gets, and the equations that lead from them to those it wants.
    cut: Sequence[Var]
    equations: Sequence[JaxprEqn]
    # The bytes that each turn no longer stacks.
    saved_bytes: int


def cheapest_saving(
    flow: Dataflow, wanted: Sequence[Var], tested: Collection[Var], prices: Mapping[Var, int]
) -> Saving:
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
    return Saving(cut, [eqn for eqn in flow.equations if eqn in repeated], saved)


def _is_repeatable(flow: Dataflow, eqn: JaxprEqn, rounding_sensitive: Collection[Var]) -> bool:
    if not eqn.outvars or (element_map := flow.element_maps.get(eqn.outvars[0])) is None:
        atoms = (*eqn.invars, *eqn.outvars)
        divisions = {frozenset(aval_of(atom).sharding.spec.partitions) - {None} for atom in atoms}
        is_local = len(divisions) == 1
        # A kernel writes the parts of a product apart, and so does not have the whole to save.
        is_cut = traits_of(eqn).cuts and not flow.region_with(behind_reshapes(flow, eqn.invars[0]))
        is_moved = is_cut or eqn.primitive.name in _MOVING or _gathers_for_experts(flow, eqn)
        return is_local and (is_moved or _widens_nibbles(eqn))
    return not (eqn.outvars[0] in rounding_sensitive and may_round(element_map))


def _gathers_for_experts(flow: Dataflow, eqn: JaxprEqn) -> bool:
    """Whether an equation picks the rows of a grouped product, which its kernel can do itself."""
    if not picks_rows(eqn) or not has_one_device(eqn.outvars):
        return False
    users = flow.users[eqn.outvars[0]]
    varied = (x for user in users if user.primitive.name == "pvary" for x in user.outvars)
    return any(map(is_ragged, [*users, *(user for var in varied for user in flow.users[var])]))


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
