"""A plan of every released version still opens and runs. These files never change.

Each `version_N.npz` is an int8 product of 48x512 by 512x80 for sm_90, with a transpose, a cluster
and a split. From version 3, its blocks claim their tiles from a counter.

The others are from version 1, for sm_90, and multiply 256x128 by 128x512 in bfloat16:
`int4` has 4-bit weights, and `in_place` adds a matrix that XLA may also give it as its result.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass._kernels.plan import PLAN_VERSION
from jax_cutlass._runtime.devices import attached_device
from jax_cutlass._runtime.target import CUDA_CALL_NAME
from tests.compiled import needs_slice_fusion
from tests.ffi.checking_driver import ACCEPTED, REFUSED, apart, try_plan
from tests.ffi.plans import stored
from tests.kernels.harness import Product, assert_matches, integers

every_version = pytest.mark.parametrize("name", [f"version_{v + 1}" for v in range(PLAN_VERSION)])


def run(name, result, *operands, **options):
    if not attached_device().has_wgmma:
        pytest.skip("its kernels are for sm_90")
    steps, images, sizes = stored(name)
    workspaces = [jax.ShapeDtypeStruct((size,), np.uint8) for size in sizes[len(operands) + 1 :]]
    call = jax.ffi.ffi_call(CUDA_CALL_NAME, [result, *workspaces], **options)
    return np.asarray(jax.jit(lambda *x: call(*x, plan=steps, images=images)[0])(*operands))


@every_version
def test_it_opens(name):
    steps, images, sizes = stored(name)
    assert try_plan(steps, images, apart(sizes)) == ACCEPTED


def test_4_bit_weights_open():
    steps, images, sizes = stored("version_1_int4")
    buffers = apart(sizes)
    buffers[1] = buffers[1]._replace(bits=4)
    assert try_plan(steps, images, buffers) == ACCEPTED


@pytest.mark.parametrize(("over", "expected"), [(0, REFUSED), (1, REFUSED), (2, ACCEPTED)])
def test_only_the_epilogues_operand_may_be_overwritten(over, expected):
    steps, images, sizes = stored("version_1_in_place")
    buffers = apart(sizes, operands=3)
    buffers[3] = buffers[3]._replace(address=buffers[over].address)
    assert try_plan(steps, images, buffers) == expected


@pytest.mark.gpu
@every_version
def test_it_runs(name):
    product = Product(48, 80, 512, "int8")
    result = run(name, jax.ShapeDtypeStruct((48, 80), np.int32), *product.stored())
    assert_matches([result], product.exact())


@pytest.mark.gpu
def test_4_bit_weights_run():
    product = Product(256, 512, 128, "bfloat16", "int4")
    result = run(
        "version_1_int4", jax.ShapeDtypeStruct((256, 512), jnp.bfloat16), *product.stored()
    )
    assert_matches([result], product.exact())


@pytest.mark.gpu
def test_it_runs_in_place():
    product, c = Product(256, 512, 128), integers((256, 512), "bfloat16")
    result = run("version_1_in_place", c, *product.stored(), c, input_output_aliases={2: 0})
    assert_matches(result, product.exact()[0] + c)


@pytest.mark.gpu
@needs_slice_fusion
def test_an_old_export_with_an_overlap_is_refused():
    if not attached_device().has_wgmma:
        pytest.skip("its kernels are for sm_90")
    steps, images, _ = stored("version_1_in_place")
    b, c = integers((128, 512), "bfloat16"), integers((256, 512), "bfloat16")
    call = jax.ffi.ffi_call(CUDA_CALL_NAME, c)

    def function(rows, b, c):
        a = rows[:64].reshape(256, 128)
        return rows.at[:256].set(call(a, b, c, plan=steps, images=images))

    with pytest.raises(jax.errors.JaxRuntimeError, match="overlaps buffer 0"):
        np.asarray(jax.jit(function, donate_argnums=0)(jnp.ones((512, 512), jnp.bfloat16), b, c))
