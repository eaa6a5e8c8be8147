"""Builds one flat list of equations, so that a dot and what follows it can see each other."""

from collections.abc import Hashable, Sequence
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn, Literal, Var

from jax_cutlass._base.compat.equations import body_of_plain_call
from jax_cutlass._base.inlining import Inliner
from jax_cutlass._base.jaxprs import Atom, aval_of, is_ordinary
from jax_cutlass._epilogue.operations import is_elementwise
from jax_cutlass._fusion.equations import MOVES
from jax_cutlass._primitive.dots import is_ragged


def _identity(eqn: JaxprEqn, inputs: Sequence[Atom]) -> Hashable:
    """Equal for equations that compute the same. Flax, say, casts an input once for each layer."""
    name = eqn.primitive.name
    is_shared = name in MOVES or name == "dot_general" or is_ragged(eqn) or is_elementwise(eqn)
    if name == "copy" or not is_ordinary(eqn) or not is_shared:
        return None
    if any(isinstance(atom, Literal) and aval_of(atom).shape for atom in inputs):
        return None
    values = tuple(
        atom if isinstance(atom, Var) else (atom.aval, np.asarray(atom.val).tobytes())
        for atom in inputs
    )
    return name, values, tuple(eqn.params.items()), eqn.ctx


def plain_call_inliner() -> Inliner:
    return Inliner(_plain_body, _identity, keeps_lines=True)


def _plain_body(eqn: JaxprEqn) -> Any:
    return body_of_plain_call(eqn) if is_ordinary(eqn) else None
