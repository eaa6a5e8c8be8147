"""Registers the lowerings: our kernels for a target, and XLA's operations everywhere else."""

import functools
from collections.abc import Callable
from typing import Any

from jax.interpreters import mlir

from jax_cutlass._kernels.target import Target, cuda_target
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.custom_call import run_kernels
from jax_cutlass._primitive.reference import reference
from jax_cutlass._primitive.sharding import lower_sharded
from jax_cutlass._primitive.spec import Spec


def lower(target: Target | None, context: Any, *values: Any, spec: Spec) -> Any:
    local = reference if target is None else functools.partial(run_kernels, target)
    return lower_sharded(local, context, values, spec.without_rules())


def register_target(platform: str | None, find_target: Callable[[], Target | None]) -> None:
    def rule(context: Any, *values: Any, **params: Any) -> Any:
        return lower(find_target(), context, *values, **params)

    mlir.register_lowering(gemm_p, rule, platform=platform)


register_target(None, lambda: None)
register_target("cuda", cuda_target)
