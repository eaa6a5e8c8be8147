"""A `scan`, taken apart into its constants, its carry and its stacks."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import open_jaxpr
from jax_cutlass._base.jaxprs import Atom, aval_of, is_ordinary, variables

T = TypeVar("T")


def count_inputs(body: Any, inputs: Sequence[Any], outputs: Sequence[Any]) -> tuple[int, int]:
    """How many are constants and how many are carried, from the ranks outside and inside."""

    def whole(inner: Sequence[Atom], outer: Sequence[Any]) -> int:
        pairs = zip(inner, outer, strict=True)
        return sum(aval_of(part).ndim == array.ndim for part, array in pairs)

    carried = whole(open_jaxpr(body).outvars, outputs)
    return whole(open_jaxpr(body).invars, inputs) - carried, carried


@dataclass(frozen=True)
class Loop:
    eqn: JaxprEqn
    # The body.
    jaxpr: Any
    # How many of its inputs are constants, and how many are carried. The rest are slices.
    constants: int
    carried: int

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Loop | None":
        """None unless it is a `scan` without effects, and with a known length above 0."""
        if eqn.primitive.name != "scan" or not is_ordinary(eqn):
            return None
        if not isinstance(length := eqn.params["length"], int) or length == 0:
            return None
        jaxpr = open_jaxpr(eqn.params["jaxpr"])
        inputs, outputs = ([aval_of(atom) for atom in own] for own in (eqn.invars, eqn.outvars))
        return cls(eqn, jaxpr, *count_inputs(jaxpr, inputs, outputs))

    @property
    def length(self) -> int:
        return self.eqn.params["length"]

    def parts(self, inputs: Sequence[T]) -> tuple[Sequence[T], Sequence[T], Sequence[T]]:
        """The constants, the carry and the stacks, of anything in the order of the inputs."""
        first_stack = self.constants + self.carried
        return inputs[: self.constants], inputs[self.constants : first_stack], inputs[first_stack:]

    @property
    def given(self) -> dict[Var, Atom]:
        """For each of the body's constants and slices, the array outside the loop."""
        constants, _, stacks = self.parts(
            list(zip(self.jaxpr.invars, self.eqn.invars, strict=True))
        )
        return dict([*constants, *stacks])

    @property
    def slices(self) -> Sequence[Var]:
        return self.parts(self.jaxpr.invars)[2]


def updates_of_slices(body: Any, first_stack: int, carried: int) -> dict[JaxprEqn, tuple[int, int]]:
    """Finds each `dynamic_update_slice` that alone reads a slice, and whose result is stacked.

    It gives the position of that slice among the slices, and of that result among the stacked ones.
    """
    jaxpr = open_jaxpr(body)
    inputs = (atom for eqn in jaxpr.eqns for atom in eqn.invars)
    readers = Counter(variables([*inputs, *jaxpr.outvars]))
    slices, stacked = jaxpr.invars[first_stack:], jaxpr.outvars[carried:]
    return {
        eqn: (slices.index(eqn.invars[0]), stacked.index(eqn.outvars[0]))
        for eqn in jaxpr.eqns
        if eqn.primitive is lax.dynamic_update_slice_p and eqn.outvars[0] in stacked
        if eqn.invars[0] in slices and readers[eqn.invars[0]] == 1
    }
