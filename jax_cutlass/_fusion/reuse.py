"""Lets a kernel write its results over the saved arrays that it is the last to read."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._epilogue.graph import Atom, variables
from jax_cutlass._primitive.core import gemm_p


def with_reuse(equations: Sequence[JaxprEqn], outputs: Sequence[Atom]) -> list[JaxprEqn]:
    readers = Counter(variables([*outputs, *(atom for eqn in equations for atom in eqn.invars)]))
    saved = {var for eqn in equations if eqn.primitive is gemm_p for var in eqn.outvars}

    def marked(eqn: JaxprEqn) -> JaxprEqn:
        spec = eqn.params["spec"]
        spent = tuple(
            index
            for index, atom in enumerate(spec.split(eqn.invars)[2])
            if isinstance(atom, Var) and atom in saved and readers[atom] == 1
        )
        return eqn.replace(params=eqn.params | {"spec": replace(spec, spent=spent)})

    return [marked(eqn) if eqn.primitive is gemm_p else eqn for eqn in equations]
