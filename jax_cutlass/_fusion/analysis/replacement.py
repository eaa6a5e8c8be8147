"""Describes a proposed edit of a jaxpr as a JAX function."""

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, trace_beside, variables

# The array of each variable, while a function is traced.
Values = dict[Var, Any]


@dataclass(frozen=True)
class Replacement:
    """Makes `function` of `inputs` the definition of `outputs`."""

    # The new equations take its source line, and its place in the program if they can.
    anchor: JaxprEqn
    function: Callable[..., Sequence[jax.Array]]
    inputs: Sequence[Atom]
    outputs: Sequence[Var]
    # The seconds that its kernel should save, which `take` and `explain` are told.
    gain: float | None = None
    # Whether each of its equations waits only for its own inputs, which may follow from outputs.
    is_in_steps: bool = False

    @classmethod
    def on_values(
        cls,
        anchor: JaxprEqn,
        function: Callable[[Values], Sequence[jax.Array]],
        atoms: Iterable[Atom],
        outputs: Sequence[Var],
    ) -> "Replacement":
        """Builds a replacement from a function that looks up the arrays of `atoms` by variable."""
        inputs = list(dict.fromkeys(variables(atoms)))

        def on_arrays(*arrays: jax.Array) -> Sequence[jax.Array]:
            return function(dict(zip(inputs, arrays, strict=True)))

        return cls(anchor, on_arrays, inputs, outputs)

    def in_steps(self, gain: float | None = None) -> "Replacement":
        """Returns the same edit with this gain, and with each equation placed by itself."""
        new = replace(self, gain=gain, is_in_steps=True)
        vars(new)["jaxpr"] = self.jaxpr
        return new

    @functools.cached_property
    def jaxpr(self) -> Any:
        return trace_beside(self.anchor, self.function, self.inputs)
