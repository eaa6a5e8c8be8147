"""Teaches `checkify`, `jet` and `sparsify` a primitive, by spelling it out in `lax`.

`sparsify` is slow to import, so it gets its rules only once the program has imported it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax import lax
from jax.experimental import jet
from jax.extend.core import Primitive, primitives
from jax.interpreters import partial_eval as pe

_CHECKIFY = "jax._src.checkify"
_SPARSIFY = "jax.experimental.sparse.transform"
_JET_RULES: dict[Any, Any] = jet.jet_rules


def add_missing_rules() -> None:
    """Adds the rules that JAX lacks for those of its primitives which `fuse` adds to a program.

    A rule that JAX has is never replaced.
    """
    _JET_RULES.setdefault(lax.optimization_barrier_p, _expand_barrier)
    _JET_RULES.setdefault(lax.scatter_p, _expand_scatter)
    _JET_RULES.setdefault(lax.reduce_precision_p, _expand_rounding)
    if sparsify := sys.modules.get(_SPARSIFY):
        for rules in (sparsify.sparse_rules_bcoo, sparsify.sparse_rules_bcsr):
            rules.setdefault(lax.optimization_barrier_p, _sparse_barrier)
            rules.setdefault(primitives.stop_gradient_p, _sparse_stop_gradient)


def _expand_barrier(primals: Sequence[Any], series: Sequence[Any]) -> Any:
    return lax.optimization_barrier((list(primals), list(series)))


def _expand_scatter(primals: Sequence[Any], series: Sequence[Any], **params: Any) -> Any:
    if not params["unique_indices"]:
        raise NotImplementedError("jet has no rule for a scatter whose indices may repeat.")

    def scatter(operand: Any, updates: Any) -> Any:
        return lax.scatter_p.bind(operand, primals[1], updates, **params)

    return scatter(primals[0], primals[2]), list(map(scatter, series[0], series[2]))


def _expand_rounding(primals: Sequence[Any], series: Sequence[Any], **params: Any) -> Any:
    rounded = functools.partial(lax.reduce_precision_p.bind, **params)
    return rounded(primals[0]), list(map(rounded, series[0]))


def _sparse_barrier(environment: Any, *values: Any) -> Any:
    sparsify = sys.modules[_SPARSIFY]
    matrices = sparsify.spvalues_to_arrays(environment, values)
    return sparsify.arrays_to_spvalues(environment, lax.optimization_barrier(matrices))


def _sparse_stop_gradient(environment: Any, value: Any) -> Any:
    """The result is dense. Ours starts a shortcut, whose operations may have no sparse form."""
    dense = sys.modules[_SPARSIFY].spvalues_to_arrays(environment, value).todense()
    return [environment.dense(lax.stop_gradient(dense))]


class DefinedPrimitive(Primitive):
    """A primitive with several results, and a definition `spelled_out(*inputs, **params)`."""

    multiple_results = True
    spelled_out: Callable[..., Sequence[jax.Array]]
    # The definition for `jet`, where `spelled_out` has the right values but not their derivatives.
    differentiable_form: Callable[..., Sequence[jax.Array]] | None = None

    def bind(self, *inputs: Any, **params: Any) -> Any:
        if checkify := sys.modules.get(_CHECKIFY):
            checkify.error_checks[self] = self._check
        _JET_RULES[self] = self._expand
        if sparsify := sys.modules.get(_SPARSIFY):
            sparsify.sparse_rules_bcoo[self] = sparsify.sparse_rules_bcsr[self] = self._sparsify
        return super().bind(*inputs, **params)

    def _check(self, *arguments: Any, **params: Any) -> tuple[Any, Sequence[jax.Array]]:
        """The results are the primitive's. XLA repeats the work only for the enabled checks."""
        checkify = sys.modules[_CHECKIFY]
        # From JAX 0.11 on, a context comes before the error.
        count = 2 if isinstance(arguments[0], checkify.Error) else 3
        (*context, error, enabled), inputs = arguments[:count], arguments[count:]
        jaxpr = jax.make_jaxpr(functools.partial(self.spelled_out, **params))(*inputs)
        error, _ = checkify.checkify_jaxpr(*context, jaxpr, enabled, error, *inputs)
        return error, self.bind(*inputs, **params)

    def _expand(self, primals: Sequence[Any], series: Sequence[Any], **params: Any) -> Any:
        definition = self.differentiable_form or self.spelled_out
        return jet.jet2(functools.partial(definition, **params), primals, series)

    def _sparsify(self, environment: Any, *values: Any, **params: Any) -> Any:
        function = sys.modules[_SPARSIFY].sparsify_raw(
            functools.partial(self.spelled_out, **params)
        )
        return function(environment, *values)[0]


def are_staged(inputs: Sequence[Any]) -> bool:
    """Whether a call on these inputs is only put in a jaxpr, and neither run nor transformed."""
    tracers = [each for each in inputs if isinstance(each, jax.core.Tracer)]
    return bool(tracers) and all(isinstance(each, pe.DynamicJaxprTracer) for each in tracers)


class StagedPrimitive(DefinedPrimitive):
    """A primitive that is only ever put in a jaxpr. Anything else gets its definition."""

    def bind(self, *inputs: Any, **params: Any) -> Any:
        if are_staged(inputs):
            return super().bind(*inputs, **params)
        return self.spelled_out(*inputs, **params)
