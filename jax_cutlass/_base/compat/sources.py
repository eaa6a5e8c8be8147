"""Reads the name stack and the traceback that JAX keeps on each equation."""

from collections.abc import Iterator
from typing import Any


def scopes_in(name_stack: Any) -> tuple[str, ...]:
    """Its named scopes, without the transformations between them."""
    return tuple(entry.name for entry in name_stack.stack if type(entry).__name__ == "Scope")


def transposes_in(name_stack: Any) -> int:
    return sum(
        type(entry).__name__ == "Transform" and entry.name == "transpose"
        for entry in name_stack.stack
    )


def frames_in(source_info: Any) -> Iterator[tuple[str, int, str]]:
    """The file, line and function of each frame, from the innermost."""
    for frame in source_info.traceback.frames if source_info.traceback else ():
        yield frame.file_name, frame.line_num, frame.function_name
