"""Registers the lowerings: our kernels for a target, and XLA's operations everywhere else."""

from collections.abc import Callable
from typing import Any

from jax.interpreters import mlir

from jax_cutlass._primitive.core import gemm_p, in_own_dtypes
from jax_cutlass._primitive.sharding import lower_sharded
from jax_cutlass._primitive.spec import Spec
from jax_cutlass._runtime.target import Target, cuda_target


def register_target(platform: str | None, find_target: Callable[[], Target | None]) -> None:
    def rule(context: Any, *values: Any, spec: Spec) -> Any:
        return lower_sharded(find_target(), context, values, spec.without_rules())

    mlir.register_lowering(gemm_p, in_own_dtypes(rule), platform=platform)


register_target(None, lambda: None)
register_target("cuda", cuda_target)
