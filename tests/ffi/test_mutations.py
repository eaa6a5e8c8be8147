"""A mutated plan is refused, or stays inside its buffers. It never ends the process."""

import collections
import functools
import random
import struct
from unittest import mock

import jax
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm
from jax_cutlass._kernels import plan
from tests.emulator import emulating
from tests.ffi.checking_driver import ACCEPTED, REFUSED, apart, driver_calls, try_plan
from tests.ffi.plans import with_checksum


@pytest.fixture(scope="module")
def real_plan():
    """A transpose, a split product by TMA, and the sum of its parts."""
    config = GemmConfig(kernel="hopper", split_k=2)
    function = jax.jit(lambda a, b: cutlass_gemm(a, b, config=config))
    with emulating(), mock.patch.object(plan, "encode", wraps=plan.encode) as encode:
        function.lower(*(jax.ShapeDtypeStruct(shape, "int8") for shape in [(48, 512), (512, 80)]))
    launches, buffers, *_ = encode.call_args.args
    steps, images = plan.encode(launches, buffers, lambda source: source.kernel_name.encode())
    return steps, images, [size for size, _ in buffers]


@pytest.fixture(scope="module")
def attempt(real_plan):
    _, images, sizes = real_plan
    return functools.partial(try_plan, images=images, buffers=apart(sizes))


def test_all_loading_comes_before_the_first_launch(real_plan, attempt):
    assert attempt(real_plan[0], loads=2) == ACCEPTED
    assert driver_calls() == "LA(F)LA(F)LA(F)|KKK"


def test_every_flipped_bit_is_noticed(real_plan, attempt):
    steps = real_plan[0]
    for index in range(len(steps)):
        flipped = steps[index] ^ 1 << index // 8 % 8
        assert attempt(steps[:index] + bytes([flipped]) + steps[index + 1 :]) == REFUSED, index


def test_every_truncation_is_refused(real_plan, attempt):
    body = real_plan[0][16:]
    assert {attempt(with_checksum(body[:length])) for length in range(len(body))} == {REFUSED}


def test_mutations_with_a_valid_checksum(real_plan, attempt):
    generator = random.Random(0)
    original = [word for (word,) in struct.iter_unpack("<q", real_plan[0][16:])]
    extremes = [0, -1, 3, 16, 255, 4096, 2**31, 2**32, 2**40, 2**63 - 1, -(2**63)]
    outcomes = collections.Counter()
    for _ in range(20_000):
        words = list(original)
        for _ in range(generator.randint(1, 3)):
            index = generator.randrange(len(words))
            near = [words[index] ^ 1 << generator.randrange(20), generator.choice(original)]
            replacement = [generator.choice(generator.choice([extremes, near]))]
            words[index : index + 1] = replacement * generator.choice([0, 2, *[1] * 10])
        outcomes[attempt(with_checksum(struct.pack(f"<{len(words)}q", *words)))] += 1
    assert set(outcomes) == {ACCEPTED, REFUSED}, outcomes
