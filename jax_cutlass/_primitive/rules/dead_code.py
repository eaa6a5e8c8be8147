"""Drops unused results, and the inputs that only they needed."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.rules import define_dead_code
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._epilogue.program import Builder, Node, keep
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.sharding.assignment import pinned


def only_results(
    spec: GemmSpec, avals: Sequence[Any], kept: Sequence[int]
) -> tuple[GemmSpec, list[int]]:
    """The call that gives just the results `kept`, and the positions of its inputs."""
    program = spec.program.rewritten(keep, kept)
    products = program.inputs("product") or [0]
    operands = program.inputs("operand")
    # An operand that alone has a label also gives its size.
    sized = {
        label
        for labels in (*spec.named(spec.inputs).of_products, *(spec.operands[i] for i in operands))
        for label in labels
    }
    operands = [
        i for i, labels in enumerate(spec.operands) if i in operands or not sized.issuperset(labels)
    ]

    def renumber(builder: Builder, node: Node) -> int | None:
        remaining = {"product": products, "operand": operands}.get(node.operation)
        if remaining is None:
            return None
        return builder.add(node.operation, (), node.dtype, remaining.index(node.detail))

    pruned = replace(
        pinned(spec, avals),
        program=program.rewritten(renumber),
        products=len(products),
        operands=tuple(spec.operands[index] for index in operands),
        donated=tuple(new for new, old in enumerate(operands) if old in spec.donated),
        results=tuple(spec.results[index] for index in kept),
    )
    places = range(len(avals))
    a, *matrices = spec.factors(places)
    return pruned.on_factors(
        [a, *(matrices[index] for index in products)],
        spec.named(places).group_sizes,
        [spec.places.operands[index] for index in operands],
    )


def equation_for(eqn: JaxprEqn, kept: Sequence[int]) -> tuple[JaxprEqn, list[int]]:
    """As `only_results`, for an equation."""
    spec, needed = only_results(eqn.params["spec"], list(map(aval_of, eqn.invars)), kept)
    pruned = eqn.replace(
        invars=[eqn.invars[index] for index in needed],
        outvars=[eqn.outvars[index] for index in kept],
        params=eqn.params | {"spec": spec},
    )
    return pruned, needed


def _prune(used: list[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used):
        return [False] * len(eqn.invars), None
    if all(used):
        return [True] * len(eqn.invars), eqn
    pruned, needed = equation_for(eqn, [index for index, flag in enumerate(used) if flag])
    return [index in needed for index in range(len(eqn.invars))], pruned


define_dead_code(gemm_p, _prune)
