"""Makes every decision whether a kernel takes the place of a dot.

The user's `take` has the first word. If it returns None, the dot stays on any GPU that the cost
model is not tuned for. On the others, the cost model decides.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np

from jax_cutlass._base.jaxprs import equations_in
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._fusion.pricing.gain import Appraiser
from jax_cutlass._kernels.device import Device
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._report.chains import describe_chains
from jax_cutlass._report.places import Place, rounded_gain, users_line
from jax_cutlass._report.products import as_multiplied, only_call
from jax_cutlass._report.records import Gemm, describe

Take = Callable[[Gemm], bool | None]

NOT_TUNED = "fuse is tuned only for sm_90"
DECLINED = "take returned False"
FLOAT8_DECLINED = "float8 returned False"


@dataclass(frozen=True)
class Policy:
    device: Device
    # Whether our estimates fit the device.
    is_tuned: bool = True
    take: Take | None = None
    # Whether XLA may run a dot through Triton, and not only through cuBLASLt.
    has_triton: bool = True
    # Whether JAX is known to differentiate the rewritten program, as in `grad(fuse(f))`.
    expects_gradient: bool = False
    float8: bool | Take = False
    # The cost model for a region's kernels.
    appraiser: type[Appraiser] = Appraiser

    def __hash__(self) -> int:
        """Hashes the user's functions by identity, as they need not be hashable."""
        functions = id(self.take), id(self.float8)
        return hash((self.device, functions, self.has_triton, self.expects_gradient))

    @property
    def may_take_dots(self) -> bool:
        return self.is_tuned or self.take is not None

    @property
    def takes_chains(self) -> bool:
        return self.is_tuned and self.device.has_wgmma

    @property
    def works_in_place(self) -> bool:
        """Whether kernels will get pieces of arrays uncopied, which a later `grad` undoes."""
        return self.is_tuned and not self.expects_gradient

    def appraise(self, flow: Dataflow, residency: Residency, region: SiteRegion) -> Appraiser:
        """Returns a region's cost model. Raises UnfitError if no kernel fits the product."""
        return self.appraiser(flow, residency, region, self.device, self.has_triton)

    def decide(
        self, offers: Sequence[Replacement], objection: str | None, around: Place
    ) -> str | None:
        """Returns why the offers are refused, or None if all of them are taken.

        `objection` is the cost model's reason to refuse them, if it has one.
        """
        answers = [answer for offer in offers for answer in self._ask("take", offer, around)]
        if False in answers:
            return DECLINED
        return None if any(answers) else objection if self.is_tuned else NOT_TUNED

    def decide_float8(self, offer: Replacement, objection: str | None, around: Place) -> str | None:
        """Works as `decide` does, but `float8` has the first word, and `take` can only refuse."""
        answer = next(self._ask("float8", offer, around), None)
        if answer is False:
            return FLOAT8_DECLINED
        if answer is None and (objection or not self.is_tuned):
            return objection or NOT_TUNED
        return DECLINED if False in self._ask("take", offer, around) else None

    def _ask(self, whom: str, offer: Replacement, around: Place) -> Iterator[bool | None]:
        """Shows the user's `take` or `float8` the record of each product in an offer."""
        function, dot = getattr(self, whom), offer.anchor
        is_already_ours = whom == "take" and dot.primitive is gemm_p
        if not callable(function) or not is_product(dot) or is_already_ours:
            return
        gain = rounded_gain(offer.gain) if self.is_tuned and offer.gain is not None else None
        source, scope = users_line([dot]), around.of(dot).path
        gemms = describe_chains(equations_in(offer.jaxpr), self.device)
        for gemm in gemms or [describe(as_multiplied(only_call(offer.jaxpr)), self.device)]:
            if gemm.config is None:
                continue
            answer = function(replace(gemm, source=source, scope=scope, gain=gain))
            if answer is not None and not isinstance(answer, bool | np.bool_):
                raise TypeError(f"{whom} returned {answer!r}, but must return True, False or None.")
            yield answer if answer is None else bool(answer)
