"""Separates a call's known results from those that wait for a tangent.

`fuse` in a `custom_jvp` rule can put a value and its tangent into one kernel. Reverse mode needs
the value in the forward pass, where the tangent does not exist.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.interpreters import partial_eval as pe

from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dead_code import only_results
from jax_cutlass._primitive.spec import Spec


def known_and_unknown(
    spec: Spec, avals: Sequence[Any], is_unknown: Sequence[bool]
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


def _evaluate(trace: Any, *tracers: Any, spec: Spec) -> Sequence[Any]:
    avals = list(map(jax.typeof, tracers))
    parts = known_and_unknown(spec, avals, [not tracer.is_known() for tracer in tracers])
    if not all(parts):
        return trace.default_process_primitive(gemm_p, tracers, {"spec": spec})
    results: dict[int, Any] = {}
    for kept in parts:
        part, needed = only_results(spec.without_buffer_hints(), avals, kept)
        inputs = [tracers[index] for index in needed]
        values = trace.default_process_primitive(gemm_p, inputs, {"spec": part})
        results |= dict(zip(kept, values, strict=True))
    return [results[index] for index in sorted(results)]


pe.custom_partial_eval_rules[gemm_p] = _evaluate
