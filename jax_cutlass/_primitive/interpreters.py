"""Rules for JAX's experimental interpreters, which look at every elementwise operation.

Each gets the call spelled out in `lax`. They are slow to import, so a rule is registered only once
the program has imported its interpreter.
"""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import jax
from jax.extend.core import Primitive

from jax_cutlass._epilogue.dtypes import allowing
from jax_cutlass._primitive.partition import partitioned_by_xla
from jax_cutlass._primitive.ragged import by_row
from jax_cutlass._primitive.reference import apply_epilogue, product
from jax_cutlass._primitive.spec import Spec

_CHECKIFY = "jax._src.checkify"
_JET = "jax.experimental.jet"
_SPARSIFY = "jax.experimental.sparse.transform"


def register_with_loaded_interpreters(primitive: Primitive) -> None:
    if checkify := sys.modules.get(_CHECKIFY):
        checkify.error_checks.setdefault(primitive, functools.partial(_check, primitive))
    if jet := sys.modules.get(_JET):
        jet.jet_rules.setdefault(primitive, _expand)
    if sparsify := sys.modules.get(_SPARSIFY):
        sparsify.sparse_rules_bcoo.setdefault(primitive, _sparsify)
        sparsify.sparse_rules_bcsr.setdefault(primitive, _sparsify)


def _spelled_out(spec: Spec, *inputs: Any) -> Sequence[jax.Array]:
    def function(*inputs: Any) -> list[jax.Array]:
        dense, arrays = by_row(spec, inputs)
        a, matrices, operands = dense.split(arrays)
        widens = jax.default_backend() == "cpu"
        products = [product(spec, a, b, *spec.grouping(arrays), widens=widens) for b in matrices]
        sizes = spec.sizes([array.shape for array in inputs])
        return apply_epilogue(dense, sizes, products, operands, pins_extrema=False)

    with allowing(node.dtype for node in spec.program.nodes):
        return partitioned_by_xla(function, spec, inputs)


def _check(primitive: Primitive, *arguments: Any, spec: Spec) -> tuple[Any, Sequence[jax.Array]]:
    """The results are the kernel's. XLA repeats the work only for the checks that are enabled."""
    count = len(spec.inputs)
    # From JAX 0.11 on, a context comes first.
    *context, error, enabled = arguments[:-count]
    inputs = arguments[-count:]
    jaxpr = jax.make_jaxpr(functools.partial(_spelled_out, spec))(*inputs)
    error, _ = sys.modules[_CHECKIFY].checkify_jaxpr(*context, jaxpr, enabled, error, *inputs)
    return error, primitive.bind(*inputs, spec=spec)


def _expand(primals: Sequence[Any], series: Sequence[Any], *, spec: Spec) -> Any:
    return sys.modules[_JET].jet2(functools.partial(_spelled_out, spec), primals, series)


def _sparsify(environment: Any, *values: Any, spec: Spec) -> Any:
    function = sys.modules[_SPARSIFY].sparsify_raw(functools.partial(_spelled_out, spec))
    return function(environment, *values)[0]
