"""Kernels are loaded before a program starts, where no collective can be waiting for this GPU."""

import jax
import numpy as np
import pytest

from jax_cutlass._runtime.target import CUDA_CALL_NAME


@pytest.mark.gpu
def test_even_the_plan_of_a_branch_that_never_runs_is_opened():
    def function(flag, x):
        call = jax.ffi.ffi_call(CUDA_CALL_NAME, x)
        return jax.lax.cond(flag, lambda: call(x, plan=bytes(8), images=b"none"), lambda: x)

    with pytest.raises(jax.errors.JaxRuntimeError, match="launch plan has version 0"):
        np.asarray(jax.jit(function)(False, np.ones(16, np.float32)))
