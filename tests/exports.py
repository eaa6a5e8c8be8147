"""The safety checks that `jax.export` must leave out for a program with our custom calls."""

import jax

from jax_cutlass._runtime.target import CUDA_CALL_NAME
from tests import emulator

UNCHECKED = [
    jax.export.DisabledSafetyCheck.custom_call(name)
    for name in (CUDA_CALL_NAME, emulator.CALL_NAME)
]
