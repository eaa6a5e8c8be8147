"""Finds every product in a jaxpr, and the problem that each of our kernels gets."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import open_jaxpr, without_dead_code
from jax_cutlass._base.jaxprs import aval_of, bodies_of
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import check_runs_on_kernels, is_product
from jax_cutlass._primitive.lowering.local_problem import LocalProblem, local_problem
from jax_cutlass._primitive.reasons import LeftToXlaError


def nested_products(jaxpr: Any) -> Iterator[tuple[JaxprEqn, ...]]:
    """The products as `jit` lowers them: only those that are used, with only the used results.

    Each comes last in a tuple of the loops and calls around it.
    """

    def search(jaxpr: Any, around: tuple[JaxprEqn, ...]) -> Iterator[tuple[JaxprEqn, ...]]:
        for eqn in open_jaxpr(jaxpr).eqns:
            if is_product(eqn):
                yield *around, eqn
            for body in bodies_of(eqn):
                yield from search(body, (*around, eqn))

    return search(without_dead_code(jaxpr), ())


def launched_problem(eqn: JaxprEqn) -> LocalProblem:
    """What each device runs for a call of the primitive. Raises LeftToXlaError if XLA runs it."""
    check_runs_on_kernels(eqn)
    return local_problem(eqn.params["spec"], [aval_of(atom) for atom in eqn.invars])


def problems_in(jaxpr: Any) -> Iterator[LocalProblem]:
    """What each device runs, for each call of the primitive that our kernels take."""
    for *_, eqn in nested_products(jaxpr):
        if eqn.primitive is gemm_p:
            try:
                local = launched_problem(eqn)
            except LeftToXlaError:
                continue
            yield local
