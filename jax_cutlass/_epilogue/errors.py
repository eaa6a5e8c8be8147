"""The error for an epilogue that cannot be fused, and the limits on one."""

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

MAX_OPERATIONS = 1024
MAX_OPERANDS = 24
MAX_RESULTS = 8


class EpilogueError(ValueError):
    """An epilogue does something that cannot run inside the matrix product's kernel."""

    __module__ = "jax_cutlass"


def cannot_fuse(eqn: JaxprEqn, reason: str) -> EpilogueError:
    name = eqn.params.get("name") if "name" in eqn.params else eqn.primitive.name
    return EpilogueError(
        f"epilogue cannot fuse `{name}` at {source_info_util.summarize(eqn.source_info)}: "
        f"{reason}. Return what it needs from the epilogue, and apply it to the result."
    )


def check_limit(what: str, count: int, limit: int) -> None:
    if count > limit:
        raise EpilogueError(
            f"epilogue has {count} {what}, but a kernel takes at most {limit}. Move some of its "
            "work before or after the call."
        )
