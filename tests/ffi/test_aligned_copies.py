"""The handler runs a plan on buffers that start anywhere."""

import jax
import jax.numpy as jnp
import pytest

from jax_cutlass import cutlass_gemm
from tests import emulator
from tests.ffi.checking_driver import ACCEPTED, apart, driver_calls, recording_graphs, try_plan
from tests.ffi.plans import HOPPER, encoded, planned, stored
from tests.kernels import families


@pytest.fixture(scope="module")
def with_c():
    """One kernel, whose result may lie over its third operand."""
    launches, needs = planned(lambda a, b, c: cutlass_gemm(a, b, c, config=HOPPER), 3)
    return *encoded(launches, needs, 2, [(2, 3)]), apart([size for size, _ in needs], 3)


def calls(plan, shifts, *, in_place=False):
    """What the driver is asked, loading aside, with each buffer that many bytes further on."""
    steps, images, buffers = plan
    if in_place:
        buffers = [*buffers[:3], buffers[3]._replace(address=buffers[2].address)]
    moved = [
        buffer._replace(address=buffer.address + shift)
        for buffer, shift in zip(buffers, shifts, strict=True)
    ]
    assert try_plan(steps, images, moved) == ACCEPTED
    return "".join(letter for letter in driver_calls() if letter not in "|LA")


@pytest.mark.parametrize(
    ("shifts", "expected"),
    [
        ((0, 16, 32, 48), "K"),
        ((0, 6, 0, 0), "(M<KX)"),
        ((0, 0, 0, 2), "(MK>X)"),
        ((2, 8, 0, 4), "(MMM<<K>XXX)"),
    ],
)
def test_only_misaligned_buffers_are_copied(with_c, shifts, expected):
    assert calls(with_c, shifts) == expected


def test_a_result_stays_over_its_operand(with_c):
    assert calls(with_c, (0, 0, 2, 2), in_place=True) == "(M<K>X)"


def test_graphs_share_a_copy_and_keep_it_while_they_live(with_c):
    with recording_graphs() as destroy_graphs:
        assert calls(with_c, (0, 0, 0, 0)) == "K"
        assert calls(with_c, (0, 6, 0, 0)) == "(~MSR~<K)"
        assert calls(with_c, (0, 6, 0, 0)) == "(~R~<K)"
        assert calls(with_c, (0, 2, 0, 0)) == "(~MSR~<K)"
        destroy_graphs()
        assert calls(with_c, (0, 4, 0, 0)) == "(~XXMSR~<K)"


@pytest.mark.parametrize("name", ["version_1", "version_2"])
def test_released_plans_take_misaligned_buffers(name):
    steps, images, sizes = stored(name)
    assert try_plan(steps, images, apart(sizes, first_address=4096 + 3)) == ACCEPTED
    assert driver_calls().count("<") == 2


KERNELS = {
    "tma": lambda: families.check_main_loop("pingpong"),
    "transposed": lambda: families.check_main_loop("warp-int8"),
    "split": lambda: families.check_main_loop("hopper-split"),
    "thin": lambda: families.check_main_loop("thin"),
    "hopper ports": lambda: families.check_ports("hopper"),
    "warp ports": lambda: families.check_ports("warp"),
    "mixed scales": lambda: families.check_weights_in_groups("mixed"),
    "warp scales": lambda: families.check_weights_in_groups("warp"),
    "copied scales": lambda: families.check_weights_in_groups("hopper"),
    "float8 scales": lambda: families.check_float8_in_blocks(1024, (1, 2)),
    "quantisers": families.check_quantizers,
    "groups": lambda: families.check_groups("hopper"),
}


@pytest.mark.sweep
@pytest.mark.parametrize("check", KERNELS.values(), ids=KERNELS)
@pytest.mark.usefixtures("emulator")
def test_kernels_give_the_same_results_on_misaligned_buffers(check, monkeypatch):
    """The emulator reports any misaligned access, so this also checks what a plan says it needs."""
    monkeypatch.setattr(emulator, "CALL_NAME", emulator.CALL_NAME_ON_SLICES)
    jax.clear_caches()
    x = jnp.ones((8, 8))
    try:
        assert emulator.CALL_NAME_ON_SLICES in jax.jit(cutlass_gemm).lower(x, x).as_text()
        check()
    finally:
        jax.clear_caches()
