"""Chooses what one `scan` stacks for a later one: the fewest bytes from which the rest follows.

Only work that goes element by element is done again. Products, reductions, calls and random bits
are *sources*, and so is any value whose last bit can matter.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.dtypes import NIBBLES
from jax_cutlass._base.graphs import cheapest_cut, reach
from jax_cutlass._base.jaxprs import aval_of, size_in_bytes, variables
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.assemblies import behind_reshapes
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.equations import may_round, picks_or_tests

# Besides cuts, these only move elements, and take no index that could reach another device.
_MOVING = frozenset(["concatenate", "pad", "reshape", "rev"])
# Each stack is priced this much above its size, so that of two equal cuts the one with fewer wins.
_STACK_BYTES = 64


@dataclass(frozen=True)
class Saving:
    # The values that the later loop gets, and the equations that lead from them to those it wants.
    cut: Sequence[Var]
    equations: Sequence[JaxprEqn]
    # For each turn.
    saved_bytes: int


def cheapest_saving(
    flow: Dataflow, wanted: Sequence[Var], tested: Collection[Var], prices: Mapping[Var, int]
) -> Saving:
    """`tested` are the wanted values that the later loop compares.

    `prices` has the bytes of each value that costs less than its size, as it is in memory anyway.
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
        is_local = len({frozenset(aval_of(atom).sharding.spec) - {None} for atom in atoms}) == 1
        # A kernel writes the parts of a product apart, and so does not have the whole to save.
        is_cut = traits_of(eqn).cuts and not flow.region_with(
            behind_reshapes(flow.definitions, eqn.invars[0])
        )
        is_moved = is_cut or eqn.primitive.name in _MOVING
        return is_local and (is_moved or _widens_nibbles(eqn))
    return not (eqn.outvars[0] in rounding_sensitive and may_round(element_map))


def _widens_nibbles(eqn: JaxprEqn) -> bool:
    """No epilogue reads 4 bits, so such a cast does not count as elementwise."""
    return eqn.primitive.name == "convert_element_type" and aval_of(eqn.invars[0]).dtype in NIBBLES


def _needed(
    flow: Dataflow, repeatable: Collection[JaxprEqn], wanted: Sequence[Var], given: Collection[Var]
) -> list[Var]:
    """The wanted values, and all those behind them up to a source or a given one, in order."""

    def sources(var: Var) -> list[Var]:
        return (
            flow.sources(var)
            if var not in given and flow.definitions.get(var) in repeatable
            else []
        )

    found = reach(wanted, sources)
    defined = [var for eqn in flow.equations for var in eqn.outvars if var in found]
    return [var for var in found if var not in flow.definitions] + defined
