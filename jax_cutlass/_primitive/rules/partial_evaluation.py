"""Separates a call's known results from those that wait for a tangent.

`fuse` in a `custom_jvp` rule can put a value and its tangent into one kernel. Reverse mode needs
the value in the forward pass, where the tangent does not exist.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax

from jax_cutlass._base.compat.rules import define_partial_evaluation
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.rules.dead_code import only_results


def known_and_unknown(
    spec: GemmSpec, avals: Sequence[Any], is_unknown: Sequence[bool]
) -> tuple[list[int], list[int]]:
    """The results that need no unknown input, and the others."""
    results = range(len(spec.results))
    if not any(is_unknown):
        return list(results), []
    unknown = [
        result
        for result in results
        if len(results) == 1 or any(is_unknown[i] for i in only_results(spec, avals, [result])[1])
    ]
    return [result for result in results if result not in unknown], unknown


def _evaluate(
    bind: Callable[..., Any], inputs: Sequence[Any], is_unknown: Sequence[bool], *, spec: GemmSpec
) -> Sequence[Any]:
    avals = list(map(jax.typeof, inputs))
    parts = known_and_unknown(spec, avals, is_unknown)
    if not all(parts):
        return bind(inputs, spec=spec)
    results: dict[int, Any] = {}
    for kept in parts:
        part, needed = only_results(spec.without_buffer_hints(), avals, kept)
        results |= dict(zip(kept, bind([inputs[i] for i in needed], spec=part), strict=True))
    return [results[index] for index in sorted(results)]


define_partial_evaluation(gemm_p, _evaluate)
