"""Drops unused results, and the operands that only they needed."""

from dataclasses import replace
from typing import Any

from jax.extend.core import JaxprEqn
from jax.interpreters import partial_eval as pe

from jax_cutlass._epilogue.operations import aval_of
from jax_cutlass._epilogue.program import Builder, Node, keep
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.partition import pinned
from jax_cutlass._primitive.spec import Spec


def _prune(used: list[bool], *rest: Any) -> tuple[list[bool], JaxprEqn | None]:
    # JAX 0.12 passes the live inputs before the equation.
    eqn: JaxprEqn = rest[-1]
    spec: Spec = eqn.params["spec"]
    if not any(used):
        return [False] * len(eqn.invars), None
    if all(used):
        return [True] * len(eqn.invars), eqn

    kept = [index for index, flag in enumerate(used) if flag]
    program = spec.program.rewritten(keep, kept)
    operands = program.inputs("operand")
    # An operand that alone has a label also gives its size.
    sized = {
        label
        for labels in (*spec.inputs[: spec.first_operand], *(spec.operands[i] for i in operands))
        for label in labels
    }
    operands = [
        i for i, labels in enumerate(spec.operands) if i in operands or not sized.issuperset(labels)
    ]

    def renumber(builder: Builder, node: Node) -> int | None:
        if node.operation != "operand":
            return None
        return builder.add("operand", (), node.dtype, operands.index(node.detail))

    pruned = replace(
        pinned(spec, list(map(aval_of, eqn.invars))),
        program=program.rewritten(renumber),
        operands=tuple(spec.operands[index] for index in operands),
        spent=tuple(new for new, old in enumerate(operands) if old in spec.spent),
        results=tuple(spec.results[index] for index in kept),
    )
    needed = [True] * spec.first_operand + [i in operands for i in range(len(spec.operands))]
    return needed, eqn.replace(
        invars=[var for var, flag in zip(eqn.invars, needed, strict=True) if flag],
        outvars=[eqn.outvars[index] for index in kept],
        params=eqn.params | {"spec": pruned},
    )


pe.dce_rules[gemm_p] = _prune
