"""The handler refuses a result that would overwrite what a kernel has yet to read."""

import jax.numpy as jnp
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm
from jax_cutlass._kernels import plan
from tests.ffi.checking_driver import ACCEPTED, REFUSED, Buffer, apart, try_plan
from tests.ffi.plans import HOPPER, WARP, encoded, planned


def outcome(launches, needs, operands, over, *, shift=0, in_place=(), version=plan.PLAN_VERSION):
    """Tries the plan with the first result `shift` bytes after the start of the buffer `over`."""
    steps, images = encoded(launches, needs, version, in_place)
    buffers = apart([size for size, _ in needs], operands)
    buffers[operands] = buffers[operands]._replace(address=buffers[over].address + shift)
    return try_plan(steps, images, buffers)


@pytest.mark.parametrize("version", [1, 2, 3])
@pytest.mark.parametrize("config", [HOPPER, WARP], ids=["hopper", "warp"])
@pytest.mark.parametrize("transposed", [False, True])
def test_a_result_over_a_factor(version, config, transposed):
    def pair(a, b, second):
        return cutlass_gemm(a, (b, second), epilogue=jnp.add, transpose_b=transposed, config=config)

    launches, needs = planned(pair, 3)
    for over in range(3):
        for shift, expected in [(0, REFUSED), (-4096, REFUSED), (4096, REFUSED), (2**19, ACCEPTED)]:
            assert outcome(launches, needs, 3, over, shift=shift, version=version) == expected


@pytest.mark.parametrize("config", [HOPPER, WARP], ids=["hopper", "warp"])
def test_a_result_exactly_over_an_operand_of_the_epilogue(config):
    call = (*planned(lambda a, b, c: cutlass_gemm(a, b, c, config=config), 3), 3, 2)
    assert outcome(*call) == REFUSED
    assert outcome(*call, in_place=[(2, 3)]) == outcome(*call, version=1) == ACCEPTED
    assert outcome(*call, in_place=[(2, 3)], shift=1024) == REFUSED
    assert outcome(*call, version=1, shift=1024) == REFUSED


def test_version_1_refuses_an_operand_that_lies_otherwise():
    def function(a, b, c):
        return cutlass_gemm(a, b, epilogue=lambda z: z + c.T, config=HOPPER)

    assert outcome(*planned(function, 3), 3, 2, version=1) == REFUSED


def test_version_1_runs_if_only_an_earlier_step_reads_the_operand():
    launches, needs = planned(lambda a, b: cutlass_gemm(a, b, config=GemmConfig(split_k=2)), 2)
    assert [outcome(launches, needs, 2, over, version=1) for over in (0, 1)] == [ACCEPTED] * 2


def test_results_never_share_memory():
    launches, needs = planned(lambda a, b: cutlass_gemm(a, b, config=GemmConfig(split_k=2)), 2)
    assert outcome(launches, needs, 2, over=3) == REFUSED


@pytest.mark.parametrize(("version", "size"), [(1, 512 * 512), (2, 512 * 256)])
def test_each_version_has_its_count_of_4_bit_elements(version, size):
    launches, needs = planned(lambda a, b: cutlass_gemm(a, b.astype(jnp.int4)), 2)
    assert needs[1][0] == 512 * 256
    steps, images = encoded(launches, [needs[0], (size, 16), *needs[2:]], version)
    buffers = apart([size for size, _ in needs])
    for elements, expected in [(512 * 512, ACCEPTED), (512 * 256, REFUSED)]:
        buffers[1] = Buffer(buffers[1].address, elements, bits=4)
        assert try_plan(steps, images, buffers) == expected
