"""Reads what JAX keeps of where things come from: names, tracebacks and transformations."""

from collections.abc import Iterator
from typing import Any

from jax_cutlass._base.compat.equations import open_jaxpr


def scopes_in(name_stack: Any) -> tuple[str, ...]:
    """Its named scopes, without the transformations between them."""
    return tuple(entry.name for entry in name_stack.stack if type(entry).__name__ == "Scope")


def transposes_in(name_stack: Any) -> int:
    return sum(
        type(entry).__name__ == "Transform" and entry.name == "transpose"
        for entry in name_stack.stack
    )


def is_being_differentiated(value: Any) -> bool:
    """Whether a `grad` or a `jvp` traces it. One outside a `jit` or a loop does not show."""
    kind = type(value).__name__
    if kind == "BatchTracer":
        return is_being_differentiated(value.val)
    return kind in ("JVPTracer", "LinearizeTracer")


def frames_in(source_info: Any) -> Iterator[tuple[str, int, str]]:
    """The file, line and function of each frame, from the innermost."""
    for frame in source_info.traceback.frames if source_info.traceback else ():
        yield frame.file_name, frame.line_num, frame.function_name


def operation_name(eqn: Any) -> str:
    """The primitive's name. For a call, it is that of the function called."""
    if eqn.primitive.name == "jit":
        return str(eqn.params["name"])
    if (body := eqn.params.get("call_jaxpr")) is not None:
        return str(open_jaxpr(body).debug_info.func_name).lstrip("_")
    return str(eqn.primitive.name)
