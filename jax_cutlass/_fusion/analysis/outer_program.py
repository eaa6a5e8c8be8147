"""Describes the program around a jaxpr, as far as the passes must know it."""

from dataclasses import dataclass, field, replace
from itertools import compress, count
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import is_recomputation, open_jaxpr
from jax_cutlass._base.jaxprs import equations_in
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.equations import is_rolled, is_stack_of
from jax_cutlass._primitive.rules.jvp import saves_only_inputs
from jax_cutlass._report.places import Place, current_place


@dataclass(frozen=True)
class OuterProgram:
    # Whether a checkpoint anywhere in the program computes forward values again, and whether it
    # also sorts some of them again or picks their largest.
    recomputes: bool = False
    reranks: bool = False
    # For the body of a `scan`: the inputs that it slices from larger arrays, and the positions of
    # the outputs that it stacks.
    slices: frozenset[Var] = frozenset()
    stacked: frozenset[int] = frozenset()
    place: Place = field(default_factory=Place)

    @classmethod
    def of_program(cls, jaxpr: Any) -> "OuterProgram":
        checkpoints = [eqn.params for eqn in equations_in(jaxpr) if is_recomputation(eqn)]
        # Our own derivative's checkpoints do not count.
        bodies = [each["jaxpr"] for each in checkpoints if each["policy"] is not saves_only_inputs]
        reranks = any(traits_of(eqn).ranks for body in bodies for eqn in equations_in(body))
        return cls(recomputes=bool(bodies), reranks=reranks, place=current_place())

    def in_a_call(self) -> "OuterProgram":
        return replace(self, slices=frozenset(), stacked=frozenset())

    def inside(self, eqn: JaxprEqn) -> "OuterProgram":
        """Returns what surrounds the bodies of a loop, a branch or a call."""
        outer = replace(self.in_a_call(), place=self.place.of(eqn))
        if eqn.primitive.name != "scan":
            return outer
        body = open_jaxpr(eqn.params["jaxpr"])
        slices = compress(body.invars, map(is_stack_of, eqn.invars, body.invars))
        stacked = compress(count(), map(is_stack_of, eqn.outvars, body.outvars))
        # XLA dissolves a loop of one turn, and with it the stacks.
        stacks = frozenset(stacked if is_rolled(eqn) else ())
        return replace(outer, slices=frozenset(slices), stacked=stacks)
