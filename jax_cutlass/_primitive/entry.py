"""How a user's call enters the primitive: with its sharding fixed, and its config checked."""

from collections.abc import Sequence
from typing import Any

import jax

from jax_cutlass._epilogue.capture import CapturedEpilogue
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._kernels.device import H100
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.lowering.folding import fold_axes
from jax_cutlass._primitive.lowering.outer_scales import with_outer_scales
from jax_cutlass._primitive.sharding.assignment import Assignment, axes_by_label, pinned
from jax_cutlass._runtime.devices import target_device


def enter(
    spec: GemmSpec,
    factors: Sequence[Any],
    fused: CapturedEpilogue,
    preferred: Sequence[Assignment] = (),
) -> Sequence[jax.Array]:
    """Binds the primitive for `cutlass_gemm` or `ragged_dot`.

    A config that cannot run raises ValueError on every backend. With no GPU, an H100 is assumed.
    """
    inputs = [*factors, *fused.operands]
    avals = list(map(jax.typeof, inputs))
    # An epilogue that reshards its result has each device compute just that part.
    wishes = [axes_by_label(own, aval.sharding.spec) for own, aval in fused.types]
    spec = pinned(spec, avals, [*preferred, *wishes])
    has_kernel = all(isinstance(size, int) and size > 0 for aval in avals for size in aval.shape)
    if has_kernel and spec.config != GemmConfig():
        device = target_device()
        device = device if device and device.has_kernels else H100
        whole, avals = with_outer_scales(spec.without_rules().with_companions()[0], avals)
        choose(fold_axes(whole, avals).problem, spec.config, device)
    return gemm(spec, *inputs)
