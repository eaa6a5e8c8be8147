"""A plan of every released version still opens and runs. These files never change.

Each is an int8 product of 48x512 by 512x80 for sm_90, with a transpose, a cluster and a split.
"""

import jax
import numpy as np
import pytest

from jax_cutlass._kernels.device import attached_device
from jax_cutlass._kernels.plan import PLAN_VERSION
from jax_cutlass._kernels.target import CUDA_CALL_NAME
from tests.ffi.checking_driver import ACCEPTED, try_plan
from tests.kernels.harness import Product, assert_matches
from tests.processes import ROOT


@pytest.fixture(params=range(1, PLAN_VERSION + 1))
def stored(request):
    with np.load(ROOT / f"tests/stored/plans/version_{request.param}.npz") as file:
        return file["plan"].tobytes(), file["images"].tobytes(), file["buffer_bytes"].tolist()


def test_it_opens(stored):
    assert try_plan(*stored) == ACCEPTED


@pytest.mark.gpu
def test_it_runs(stored):
    if not attached_device().has_wgmma:
        pytest.skip("its kernels are for sm_90")
    steps, images, sizes = stored
    product = Product(48, 80, 512, "int8")
    results = [jax.ShapeDtypeStruct((48, 80), np.int32)]
    results += [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes[3:]]
    call = jax.ffi.ffi_call(CUDA_CALL_NAME, results)
    result, *_ = call(*product.stored(), plan=steps, images=images)
    assert_matches([result], product.exact())
