"""The handler lends a kernel a counter at 0, which no kernel that may run beside it has."""

from dataclasses import replace

import jax
import numpy as np
import pytest

from jax_cutlass._kernels import plan
from jax_cutlass._kernels.parameter import Counter, Pointer
from jax_cutlass._kernels.source import Source
from tests.ffi.checking_driver import ACCEPTED, REFUSED, apart, counters_of, driver_calls, try_plan
from tests.kernels.harness import launch

CLAIM = Source(
    "claim",
    """
#include <jax_cutlass/arch/memory.h>
#include <jax_cutlass/arch/thread.h>
using namespace jax_cutlass;

struct Arguments { GlobalAddress output, counter; int64 last; };

JC_KERNEL(claim, Arguments, 32, 1) {
  if (!arch::elect_one()) return;
  const uint32 claimed = arch::increment_global(arguments.counter, arguments.last);
  arch::store_global<4>(arguments.output + 4 * arch::block_index(), {claimed}, true);
}
""",
)
STEP = plan.Launch(CLAIM, 8, 32, 1, 0, (Pointer(0), Counter(), 7))


def claims(last):
    fields, output = (Pointer(0), Counter(), last), jax.ShapeDtypeStruct((8,), np.int32)
    return sorted(launch(CLAIM, [], [output], fields, blocks=8)[0])


def attempt(step, **options):
    encoded = plan.encode([step], [(32, 16)], lambda source: b"kernel")
    return try_plan(*encoded, apart([32], operands=0), **options)


@pytest.mark.usefixtures("kernels")
def test_every_launch_counts_from_zero():
    assert claims(last=7) == claims(last=7) == list(range(8))


@pytest.mark.usefixtures("emulator")
def test_the_emulator_reports_a_counter_that_is_not_left_at_zero():
    with pytest.raises(jax.errors.JaxRuntimeError, match="does not leave its counter at 0"):
        claims(last=8)
    assert claims(last=7) == list(range(8))


def test_counters_are_made_once_and_before_the_first_launch():
    assert attempt(STEP, loads=2) == ACCEPTED
    assert driver_calls() == "L(~C0S~)(F)|K"


def test_a_step_has_at_most_one():
    assert attempt(replace(STEP, fields=(Pointer(0), Counter(), Counter()))) == REFUSED


def test_calls_share_one_only_if_they_write_to_the_same_place():
    first, other_address, other_device, again = counters_of(
        [(0, 256), (0, 512), (1, 256), (0, 256)]
    )
    assert again == first
    assert len({first, other_address, other_device}) == 3


def test_when_all_have_owners_a_new_address_gets_none():
    owners = [(0, 256 * index) for index in range(2**18 + 1)]
    *lent, beyond, again = counters_of([*owners, owners[0]])
    assert len(set(lent)) == 2**18
    assert (beyond, again) == (0, lent[0])
