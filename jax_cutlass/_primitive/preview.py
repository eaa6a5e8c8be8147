"""What the lowering will choose, worked out while tracing."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_cutlass._kernels.device import H100, target_device
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._primitive.flatten import flatten
from jax_cutlass._primitive.spec import Spec


def check_config(spec: Spec, inputs: Sequence[Any]) -> None:
    """Raises, on every backend, if the config cannot run on the target GPU or else an H100."""
    avals = [jax.typeof(value) for value in inputs]
    if all(isinstance(size, int) and size > 0 for aval in avals for size in aval.shape):
        choose(flatten(spec, avals).problem, spec.config, target_device() or H100)
