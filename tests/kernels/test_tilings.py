"""Tiles, stages, schedules, clusters and split-K."""

import itertools

import pytest

from jax_cutlass import ColumnMajor, GemmConfig
from tests.kernels.harness import E4M3, LOOPS, TRANSPOSES, Product, check, integers

SCHEDULES = ("cooperative", "pingpong")
CLUSTERS = ((1, 1), (2, 1), (1, 2))


@pytest.mark.parametrize("transposes", TRANSPOSES)
@pytest.mark.parametrize("cluster", CLUSTERS, ids=str)
@pytest.mark.parametrize("schedule", SCHEDULES)
def test_schedules_and_clusters(schedule, cluster, transposes):
    config = GemmConfig(
        schedule=schedule, cluster=cluster, tile_m=128, tile_n=96, stages=3, split_k=1
    )
    # Several tiles a block and a peer beyond the edge; K shorter than the ring; one tile in all.
    for sizes in [(520, 408, 264), (264, 584, 8), (8, 8, 456)]:
        check(Product(*sizes, transposes=transposes), config)


HOPPER_TILES = [("cooperative", 128, n) for n in (16, 48, 112, 160, 208, 256)]
HOPPER_TILES += [("cooperative", 256, n) for n in (32, 128, 176)]
HOPPER_TILES += [("pingpong", 64, n) for n in (16, 80, 224, 256)]
HOPPER_TILES += [("pingpong", 128, n) for n in (144, 176, 192)]
HOPPER_TILES += [("pingpong", 192, 128), ("pingpong", 256, 96)]


@pytest.mark.parametrize(("schedule", "tile_m", "tile_n"), HOPPER_TILES)
@pytest.mark.parametrize(("transposes", "cluster"), [("tn", (2, 1)), ("nt", (1, 2))], ids=str)
def test_hopper_tiles(schedule, tile_m, tile_n, transposes, cluster):
    config = GemmConfig(schedule=schedule, cluster=cluster, tile_m=tile_m, tile_n=tile_n, split_k=1)
    check(Product(2 * tile_m + 24, 2 * tile_n + 8, 136, transposes=transposes), config)


@pytest.mark.parametrize("dtype", ["float32", "int8", E4M3])
@pytest.mark.parametrize(
    ("schedule", "tile_m", "cluster"),
    [("cooperative", 256, (2, 1)), ("pingpong", 128, (1, 2))],
    ids=str,
)
def test_hopper_tiles_of_other_widths(dtype, schedule, tile_m, cluster):
    config = GemmConfig(schedule=schedule, cluster=cluster, tile_m=tile_m, tile_n=80, stages=2)
    check(Product(300, 272, 400, dtype, transposes="nt"), config)


PORTABLE_TILES = [(16, 16), (16, 256), (32, 128), (64, 32), (128, 128), (128, 256), (256, 64)]


@pytest.mark.parametrize(
    ("loop", "dtype", "tile"),
    [("warp", "bfloat16", tile) for tile in PORTABLE_TILES]
    + [("simt", "float32", tile) for tile in [(32, 16), *PORTABLE_TILES[2:]]]
    + list(itertools.product(LOOPS[1:], ["float64"], [(16, 32), (128, 128)])),
    ids=str,
)
@pytest.mark.parametrize("transposes", ["nn", "tt"])
def test_portable_tiles(loop, dtype, tile, transposes):
    config = GemmConfig(kernel=loop, tile_m=tile[0], tile_n=tile[1], split_k=1)
    k = 136 if loop == "warp" else 20
    check(Product(tile[0] + 24, tile[1] + 8, k, dtype, transposes=transposes), config)


@pytest.mark.parametrize(
    ("loop", "stages"), [("hopper", 2), ("hopper", 7), ("warp", 2), ("warp", 5)]
)
@pytest.mark.parametrize("odd", [0, 1])
def test_stages(loop, stages, odd):
    config = GemmConfig(kernel=loop, tile_m=64, tile_n=32, stages=stages, split_k=1)
    for k in (64, 1096):
        check(Product(136, 104, k + odd), config)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("dtype", ["bfloat16", "int8"])
@pytest.mark.parametrize("splits", [2, 5, 19])
def test_split_k(loop, dtype, splits):
    config = GemmConfig(kernel=loop, tile_m=64, tile_n=32, split_k=splits)
    check(Product(40, 35, 128 * 19 - 16, dtype), config, uses=["PartialSumMainloop"])


@pytest.mark.parametrize("loop", LOOPS)
def test_split_k_applies_the_epilogue_once(loop):
    def epilogue(gate, up, bias, residual):
        z = gate - 2 * up + bias + residual
        return z, z.sum(-1), z.min((0, 1))

    product = Product(40, 56, 328, batch_a=(2,), batch_b=(2,), count=2)
    operands = [integers((56,), "float32"), integers((2, 40, 56), "float32")]
    check(product, GemmConfig(kernel=loop, split_k=3), epilogue, operands, uses=["PartialSum"])


@pytest.mark.parametrize("loop", LOOPS[1:])
def test_split_k_in_float64(loop):
    config = GemmConfig(kernel=loop, split_k=3)
    check(Product(33, 47, 100, "float64"), config, out_layout=ColumnMajor(), uses=["PartialSum"])


def test_split_k_of_a_large_result():
    check(Product(520, 520, 128), GemmConfig(kernel="hopper", split_k=2), uses=["PartialSum"])


@pytest.mark.parametrize("loop", LOOPS)
def test_more_splits_than_steps(loop):
    check(Product(40, 40, 8), GemmConfig(kernel=loop, split_k=64))


def with_operands(z, bias, residual):
    return z + bias + residual


DEFERRED = {
    "plain": ({}, 128, 256),
    "one slice": ({}, 128, 192),
    "two strips": ({}, 256, 128),
    "an odd number of slices": ({}, 128, 160),
    "float32": ({"out_dtype": "float32"}, 128, 128),
    "column-major": ({"out_layout": ColumnMajor()}, 128, 256),
    "two results": ({"epilogue": lambda z: (z, 2 * z)}, 128, 192),
    "operands": (
        {
            "epilogue": with_operands,
            "operands": [integers((520,), "bfloat16"), integers((2, 264, 520), "bfloat16")],
        },
        128,
        256,
    ),
}


@pytest.mark.parametrize("k", [8, 456])
@pytest.mark.parametrize("name", DEFERRED)
def test_stores_that_wait_for_the_next_tile(name, k):
    options, tile_m, tile_n = DEFERRED[name]
    config = GemmConfig(schedule="cooperative", tile_m=tile_m, tile_n=tile_n, split_k=1)
    product = Product(264, 520, k, batch_a=(2,), batch_b=(2,))
    check(product, config, uses=["DeferringEpilogue"], **options)
