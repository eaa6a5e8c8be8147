"""Who decides whether a dot is taken: the user's `take`, and then the cost model."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
from jax.extend.core import JaxprEqn

from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.places import Place, rounded_gain, users_line
from jax_cutlass._fusion.analysis.products import as_multiplied, only_call
from jax_cutlass._fusion.analysis.records import Gemm, describe
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._fusion.pricing.gain import Appraiser
from jax_cutlass._kernels.device import H100, Device

Take = Callable[[Gemm], bool | None]


@dataclass(frozen=True)
class Policy:
    # None on an accelerator that our kernels do not run on.
    device: Device | None
    take: Take | None = None
    # Whether XLA may run a dot through Triton, and not only through cuBLASLt.
    has_triton: bool = True
    # Whether JAX is known to differentiate the rewritten program, as in `grad(fuse(f))`.
    expects_gradient: bool = False
    float8: bool | Take = False
    # The cost model for a region's kernels.
    appraiser: type[Appraiser] = Appraiser

    def __hash__(self) -> int:
        """The user's functions need not be hashable."""
        functions = id(self.take), id(self.float8)
        return hash((self.device, functions, self.has_triton, self.expects_gradient))

    @property
    def is_tuned(self) -> bool:
        """Whether our estimates fit the device. Elsewhere, only `take` can take a dot."""
        return self.device is not None and self.device.capability == H100.capability

    @property
    def works_in_place(self) -> bool:
        """Whether kernels will get pieces of arrays uncopied, which a later `grad` undoes."""
        return self.is_tuned and not self.expects_gradient

    @property
    def reads_records(self) -> bool:
        return self.take is not None or callable(self.float8)

    def appraise(self, flow: Dataflow, residency: Residency, region: SiteRegion) -> Appraiser:
        """Raises UnfitError if the region's product is too large for a kernel."""
        assert self.device is not None
        return self.appraiser(flow, residency, region, self.device, self.has_triton)

    def ask(
        self, dot: JaxprEqn, jaxpr: Any, gain: float | None, around: Place, whom: str = "take"
    ) -> bool | None:
        """The answer of `take` or `float8`, about the one kernel in a jaxpr that replaces a dot."""
        assert self.device is not None
        gemm = describe(as_multiplied(only_call(jaxpr)), self.device)
        if gemm.config is None:
            return None
        gain = None if gain is None else rounded_gain(gain)
        gemm = replace(gemm, source=users_line([dot]), scope=around.of(dot).path, gain=gain)
        answer = getattr(self, whom)(gemm)
        if answer is not None and not isinstance(answer, bool | np.bool_):
            raise TypeError(f"{whom} returned {answer!r}, but must return True, False or None.")
        return answer if answer is None else bool(answer)
