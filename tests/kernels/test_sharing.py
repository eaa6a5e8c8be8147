"""Kernels share the card: whichever blocks run, and in whatever order, the bits are the same."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, cutlass_gemm, quantize, ragged_dot
from tests import emulator
from tests.kernels.harness import E4M3, Product, check, recording


def normal(*shape, dtype="bfloat16"):
    """Unlike small integers, these show any change in the order of a sum."""
    return np.random.default_rng(shape).normal(size=shape).astype(jnp.dtype(dtype))


def hopper(schedule, cluster=(1, 1), tile_m=128, split_k=1, **fields):
    fields = {"tile_n": 32, "stages": 2, "swap_operands": False, **fields}
    return GemmConfig(schedule=schedule, cluster=cluster, tile_m=tile_m, split_k=split_k, **fields)


def product(config, m, n, k, epilogue=None):
    gemm = functools.partial(cutlass_gemm, config=config, epilogue=epilogue, transpose_b=True)
    return gemm, normal(m, k), normal(n, k)


def with_statistics(z):
    return z, z.sum(0), z.sum(1)


def grouped(x, w, cotangent):
    sizes, config = jnp.array([150, 0, 31, 200]), hopper("pingpong", tile_m=64, tile_n=64)
    result, pull_back = jax.vjp(lambda x, w: ragged_dot(x, w, sizes, config=config), x, w)
    return result, pull_back(cotangent)


def mixed(x, w):
    config = GemmConfig(kernel="mixed", tile_m=16, tile_n=128, cluster=(1, 2), split_k=1)
    return cutlass_gemm(x, quantize(w, "int8", (64, 1)), config=config)


def in_blocks(a, b):
    a, b = quantize(a, E4M3, (1, 128)), quantize(b, E4M3, (128, 128))
    return cutlass_gemm(a, b.mT, config=hopper("pingpong", tile_m=64))


CASES = {
    "cooperative": product(hopper("cooperative"), 380, 120, 136, with_statistics),
    "pingpong": product(hopper("pingpong", tile_m=64, stages=6), 300, 150, 40, with_statistics),
    "deferred": product(hopper("cooperative", tile_n=256), 1100, 256, 72),
    "pairs": product(hopper("cooperative", (2, 1)), 500, 150, 136),
    "squares": product(hopper("pingpong", (2, 2), tile_m=64), 380, 190, 72),
    "split": product(hopper("pingpong", tile_m=64, split_k=3), 120, 64, 380),
    "last-wave": product(hopper("cooperative", split_k=2, split_last_wave=True), 1660, 32, 136),
    "groups": (grouped, normal(400, 136), normal(4, 136, 72), normal(400, 72)),
    "mixed": (mixed, normal(70, 256), normal(256, 256)),
    "float8": (in_blocks, normal(190, 384), normal(128, 384)),
}


def bits(function, arguments):
    return [np.asarray(array).tobytes() for array in jax.tree.leaves(function(*arguments))]


@pytest.mark.usefixtures("emulator")
@pytest.mark.parametrize("name", CASES)
def test_the_bits_do_not_depend_on_who_takes_which_tile(name, monkeypatch):
    function, *arguments = CASES[name]
    with monkeypatch.context() as patch:
        for family in ("hopper.family", "mixed"):
            patch.setattr(f"jax_cutlass._kernels.families.{family}.claims_units", lambda *_: False)
        jax.clear_caches()
        in_fixed_turn = bits(jax.jit(function), arguments)
    jax.clear_caches()

    with recording() as launches:
        claiming = jax.jit(function).lower(*arguments).compile()
    assert any("WithCounter" in launch.source.text for launch in launches)
    for held, seed in [(0, 0), (1, 1), (3, 2)]:
        with emulator.crowded(held, seed):
            assert bits(claiming, arguments) == in_fixed_turn
    # With one multiprocessor free, the first cluster to start takes everything.
    assert np.count_nonzero(emulator.claimed_units()) == 1


@pytest.mark.usefixtures("emulator")
def test_a_late_block_finds_no_work():
    with emulator.crowded(held=1):
        check(Product(640, 128, 72), hopper("cooperative"))
    *punctual, late = emulator.claimed_units()
    assert (sum(punctual), late) == (20, 0)
    assert min(punctual) > 0


def test_a_single_wave_claims_nothing():
    with recording() as launches:
        check(Product(256, 64, 72), hopper("cooperative"))
    assert not any("WithCounter" in launch.source.text for launch in launches)


def test_without_a_counter_the_tiles_come_in_a_fixed_turn(monkeypatch):
    monkeypatch.setattr("jax_cutlass._kernels.launches.Counter", lambda: 0)
    jax.clear_caches()
    check(Product(500, 150, 136), hopper("pingpong", (2, 1)), uses=["WithCounter"])
