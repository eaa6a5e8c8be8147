"""Teaches `checkify`, `jet` and `sparsify` a primitive, by spelling it out in `lax`.

They are slow to import, so each gets its rule only once the program has imported it.
"""

import functools
import sys
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.extend.core import Primitive
from jax.interpreters import partial_eval as pe

_CHECKIFY = "jax._src.checkify"
_JET = "jax.experimental.jet"
_SPARSIFY = "jax.experimental.sparse.transform"


class DefinedPrimitive(Primitive):
    """A primitive with several results, and a definition `spelled_out(*inputs, **params)`."""

    multiple_results = True
    spelled_out: Callable[..., Sequence[jax.Array]]

    def bind(self, *inputs: Any, **params: Any) -> Any:
        if checkify := sys.modules.get(_CHECKIFY):
            checkify.error_checks[self] = self._check
        if jet := sys.modules.get(_JET):
            jet.jet_rules[self] = self._expand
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
        return sys.modules[_JET].jet2(
            functools.partial(self.spelled_out, **params), primals, series
        )

    def _sparsify(self, environment: Any, *values: Any, **params: Any) -> Any:
        function = sys.modules[_SPARSIFY].sparsify_raw(
            functools.partial(self.spelled_out, **params)
        )
        return function(environment, *values)[0]


class StagedPrimitive(DefinedPrimitive):
    """A primitive that is only ever put in a jaxpr. Anything else gets its definition."""

    def bind(self, *inputs: Any, **params: Any) -> Any:
        tracers = [each for each in inputs if isinstance(each, jax.core.Tracer)]
        if tracers and all(isinstance(each, pe.DynamicJaxprTracer) for each in tracers):
            return super().bind(*inputs, **params)
        return self.spelled_out(*inputs, **params)
