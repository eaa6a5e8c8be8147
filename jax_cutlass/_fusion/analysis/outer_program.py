"""What `fuse` must know of the program around a jaxpr."""

from dataclasses import dataclass, field, replace
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import is_recomputation, open_jaxpr
from jax_cutlass._base.jaxprs import Atom, equations_in
from jax_cutlass._base.traits import traits_of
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
        bodies = [
            eqn.params["jaxpr"] for eqn in equations_in(jaxpr) if _is_users_recomputation(eqn)
        ]
        reranks = any(traits_of(eqn).ranks for body in bodies for eqn in equations_in(body))
        return cls(recomputes=bool(bodies), reranks=reranks, place=current_place())

    def in_a_call(self) -> "OuterProgram":
        return replace(self, slices=frozenset(), stacked=frozenset())

    def inside(self, eqn: JaxprEqn) -> "OuterProgram":
        """For the bodies of a loop, a branch or a call."""
        if eqn.primitive.name != "scan":
            return replace(self.in_a_call(), place=self.place.of(eqn))
        body = open_jaxpr(eqn.params["jaxpr"])
        inputs = zip(body.invars, eqn.invars, strict=True)
        outputs = enumerate(zip(body.outvars, eqn.outvars, strict=True))
        # XLA dissolves a loop of one turn, and with it the stacks.
        is_rolled = eqn.params["unroll"] == 1 and eqn.params["length"] != 1
        return replace(
            self,
            place=self.place.of(eqn),
            slices=frozenset(part for part, whole in inputs if _rank(part) < _rank(whole)),
            stacked=frozenset(
                index
                for index, (part, whole) in outputs
                if is_rolled and _rank(part) < _rank(whole)
            ),
        )


def _is_users_recomputation(eqn: JaxprEqn) -> bool:
    return is_recomputation(eqn) and eqn.params["policy"] is not saves_only_inputs


def _rank(atom: Atom) -> int:
    return getattr(atom.aval, "ndim", 0)
