"""The fixture through which a test changes what the cost model believes."""

import functools
from dataclasses import replace

import pytest

from jax_cutlass import _fuse
from jax_cutlass._fusion.pipeline import policy_for
from jax_cutlass._fusion.pricing.gain import Appraiser
from jax_cutlass._kernels.device import H100
from jax_cutlass._primitive.softmax import derivative
from jax_cutlass._runtime.devices import target_device


@functools.cache
def _with_constants(device, constants):
    """Tests that make the same changes share a device, and so its cached tilings."""
    profile = device.profile
    for (group, name), value in constants:
        profile = replace(profile, **{group: replace(getattr(profile, group), **{name: value})})
    return replace(device, fitted=profile) if constants else device


class CostModel:
    """Changes add up, and last until the test ends."""

    def __init__(self):
        self._constants = {}
        self._appraiser = Appraiser

    def assume(self, group, **constants):
        """Replaces constants in one group of the card's profile."""
        self._constants |= {(group, name): value for name, value in constants.items()}

    def price(self, *, saved=None, lost=None):
        """`saved(epilogue)` and `lost(candidate)` give the seconds that make up a kernel's gain."""

        class Priced(self._appraiser):
            def saved_seconds(self, epilogue, is_reread):
                return saved(epilogue) if saved else super().saved_seconds(epilogue, is_reread)

            def lost_seconds(self, candidate):
                return lost(candidate) if lost else super().lost_seconds(candidate)

        self._appraiser = Priced

    def fill_the_gpu(self):
        """Every dot is then bound by the tensor cores and keeps them busy, however small it is."""
        self.assume("memory", efficiency=1e6)
        self.assume("xla", full_wave_seconds=0)

    def device(self, real):
        return real and _with_constants(real, frozenset(self._constants.items()))

    def policy_for(self, *arguments, **options):
        policy = policy_for(*arguments, **options)
        return replace(policy, device=self.device(policy.device), appraiser=self._appraiser)


@pytest.fixture
def cost_model(monkeypatch):
    """Decides what `fuse` takes and how a softmax is differentiated, but no kernel's tiling."""
    model = CostModel()
    monkeypatch.setattr(_fuse, "policy_for", model.policy_for)
    monkeypatch.setattr(derivative, "target_device", lambda: model.device(target_device() or H100))
    return model
