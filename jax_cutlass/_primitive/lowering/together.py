"""Compiles all the kernels of a program at once.

JAX lowers one call at a time, and a lowering cannot see the program around it. So `fuse` announces
its calls as it traces, and the first of them to be lowered compiles the kernels of all.
"""

import collections
import contextlib
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._kernels.planning import recipe_for
from jax_cutlass._kernels.source import Source
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.lowering.local_problem import local_problem
from jax_cutlass._runtime.target import Target
from jax_cutlass._runtime.tuning import select

# A spec, and the types of its inputs.
Call = tuple[GemmSpec, tuple[Any, ...]]

# The calls of the latest programs. Some are only ever traced, and drop off the end.
_EXPECTED: collections.deque[set[Call]] = collections.deque(maxlen=4)


def expect_together(equations: Iterable[JaxprEqn]) -> None:
    calls = {(e.params["spec"].without_rules(), tuple(map(aval_of, e.invars))) for e in equations}
    calls = {call for call in calls if all(map(_is_plannable, call[1]))}
    if len(calls) > 1:
        _EXPECTED.append(calls)


def _is_plannable(aval: Any) -> bool:
    return all(isinstance(size, int) and size > 0 for size in aval.shape)


def compile_together(target: Target, spec: GemmSpec, avals: Sequence[Any]) -> None:
    """Fills the kernel cache for the latest program that has this call, if that is not yet done.

    It raises nothing. A call that cannot be compiled says so when its own turn comes.
    """
    call = (spec, tuple(avals))
    calls = next((calls for calls in reversed(list(_EXPECTED)) if call in calls), set())
    others = list(calls)
    calls.clear()
    sources: set[Source] = set()
    for other, types in others:
        with contextlib.suppress(ValueError):
            local = local_problem(other, types)
            tiling = select(local.folded.problem, local.spec.config, target.device)
            recipe = recipe_for(local.folded.problem, tiling, target.device)
            sources.update(launch.source for launch in recipe.launches)
    with ThreadPoolExecutor() as pool:
        for source in sources:
            pool.submit(target.compile, source)
