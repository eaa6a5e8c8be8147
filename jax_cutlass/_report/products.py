"""Finds every product in a jaxpr, and the problem that each of our kernels gets."""

import functools
from collections.abc import Iterator, Sequence
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import open_jaxpr, without_dead_code
from jax_cutlass._base.jaxprs import aval_of, bodies_of, equations_in, trace_beside
from jax_cutlass._primitive.chains.core import chain_p
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import check_runs_on_kernels, is_product
from jax_cutlass._primitive.float8.products import in_float8
from jax_cutlass._primitive.lowering.local_problem import (
    LocalProblem,
    local_problem,
    problem_in_place,
)
from jax_cutlass._primitive.notes import LeftToXlaError
from jax_cutlass._primitive.pieces import Call, Window, pieces_p


def nested_products(jaxpr: Any) -> Iterator[tuple[JaxprEqn, ...]]:
    """Yields the products as `jit` lowers them: only the used ones, with only the used results.

    Each comes last in a tuple of the loops and calls around it.
    """

    def search(jaxpr: Any, around: tuple[JaxprEqn, ...]) -> Iterator[tuple[JaxprEqn, ...]]:
        for eqn in open_jaxpr(jaxpr).eqns:
            if is_product(eqn) or eqn.primitive is chain_p:
                yield *around, as_multiplied(eqn)
            if eqn.primitive is pieces_p:
                yield from ((*around, _as_one_call(eqn, call)) for call in eqn.params["calls"])
            for body in bodies_of(eqn):
                yield from search(body, (*around, eqn))

    return search(without_dead_code(jaxpr), ())


def only_call(jaxpr: Any) -> JaxprEqn:
    (call,) = (eqn for eqn in equations_in(jaxpr) if eqn.primitive is gemm_p)
    return call


def quantizes(eqn: JaxprEqn) -> bool:
    """Whether an equation is a call that quantises its own factors to float8."""
    return eqn.primitive is gemm_p and eqn.params["spec"].quantizes


def as_multiplied(eqn: JaxprEqn) -> JaxprEqn:
    """Returns the product that a quantising call runs on its copies, only to describe it."""
    if not quantizes(eqn):
        return eqn
    traced = trace_beside(eqn, functools.partial(in_float8, **eqn.params), eqn.invars)
    return only_call(traced).replace(source_info=eqn.source_info)


def _as_one_call(eqn: JaxprEqn, call: Call[int]) -> JaxprEqn:
    """Returns an equation to describe and not to run, which carries the call's problem."""
    avals, types = list(map(aval_of, eqn.invars)), eqn.params["types"]

    def stand_ins(windows: Sequence[Window[int]], arrays: Sequence[Any]) -> list[Any]:
        return [Var(ShapedArray(window.shape, arrays[window.array].dtype)) for window in windows]

    local = problem_in_place(call, avals, types)
    return eqn.replace(
        primitive=gemm_p,
        invars=stand_ins(call.inputs, avals),
        outvars=stand_ins(call.results, types),
        params={"spec": call.spec, "local": local},
    )


def launched_problem(eqn: JaxprEqn) -> LocalProblem:
    """Returns what each device runs for a call of ours. Raises LeftToXlaError if XLA runs it."""
    check_runs_on_kernels(eqn)
    if "local" in eqn.params:
        return eqn.params["local"]
    return local_problem(eqn.params["spec"], [aval_of(atom) for atom in eqn.invars])


def problems_in(jaxpr: Any) -> Iterator[LocalProblem]:
    """Yields what each device runs, for each call of the primitive that our kernels take."""
    for *_, eqn in nested_products(jaxpr):
        if eqn.primitive is gemm_p:
            try:
                local = launched_problem(eqn)
            except LeftToXlaError:
                continue
            yield local
