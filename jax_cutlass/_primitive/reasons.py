"""Leaves on a dot the reason why XLA runs it.

The reason travels in the name stack, which outlives `jit`, `grad` and `vmap` and changes no code.
"""

import re

from jax.extend.core import JaxprEqn

_PATTERN = re.compile(r"jax_cutlass\[(.*?)\]")


def scope_name(reason: str) -> str:
    return f"jax_cutlass[{reason}]"


def is_reason(scope: str) -> bool:
    return _PATTERN.fullmatch(scope) is not None


def with_reason(eqn: JaxprEqn, reason: str) -> JaxprEqn:
    source = eqn.source_info
    stack = source.name_stack.extend(scope_name(reason))
    return eqn.replace(source_info=source.replace(name_stack=stack))


def reason_of(eqn: JaxprEqn) -> str | None:
    found = _PATTERN.findall(str(eqn.source_info.name_stack))
    return found[-1] if found else None


class LeftToXlaError(Exception):
    """Our kernels cannot run a product. The message says why."""
