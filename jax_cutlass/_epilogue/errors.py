"""The error for an epilogue that cannot be fused, and the limits on one."""

from pathlib import Path

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from jax_cutlass._base.compat.equations import hide_from_source_lines
from jax_cutlass._epilogue.program import Program

MAX_OPERATIONS = 1024
MAX_OPERANDS = 24
MAX_RESULTS = 8

# So that an equation's source is the user's line, not one of this package's.
hide_from_source_lines(Path(__file__).parents[1])


class EpilogueError(ValueError):
    """An epilogue does something that cannot run inside the matrix product's kernel."""

    __module__ = "jax_cutlass"


def cannot_fuse(eqn: JaxprEqn, reason: str) -> EpilogueError:
    name = eqn.primitive.name
    if "call_jaxpr" in eqn.params:
        name = eqn.params["call_jaxpr"].jaxpr.debug_info.func_name
    # One of JAX's own functions, passed as the epilogue, has no line but the call's.
    places = map(source_info_util.summarize, (eqn.source_info, source_info_util.current()))
    return EpilogueError(
        f"epilogue cannot fuse `{name}` at {next(filter(None, places), 'an unknown line')}: "
        f"{reason}. Return what it needs from the epilogue, and apply it to the result."
    )


class UnfusableError(Exception):
    """Something has no form that a kernel can compute. The message names it, and says why."""


def check_limits(program: Program, operands: int, results: int) -> None:
    _check_limit("operations", len(program.nodes), MAX_OPERATIONS)
    _check_limit("array operands", operands, MAX_OPERANDS)
    _check_limit("results", results, MAX_RESULTS)


def _check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise EpilogueError(
            f"epilogue has {count} {what}, but a kernel takes at most {limit}. Move some of its "
            "work before or after the call."
        )
