"""Tiles, stages, schedules, clusters and split-K."""

import itertools
from dataclasses import replace

import pytest

from jax_cutlass import ColumnMajor, ColumnMajorInterleaved, GemmConfig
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


@pytest.mark.parametrize("transposes", ["tn", "nt"])
@pytest.mark.parametrize("cluster", [(2, 2), (4, 1), (1, 4), (4, 2), (2, 4)], ids=str)
@pytest.mark.parametrize(("schedule", "tile_m"), [("cooperative", 128), ("pingpong", 64)])
def test_large_clusters(schedule, tile_m, cluster, transposes):
    config = GemmConfig(
        schedule=schedule, cluster=cluster, tile_m=tile_m, tile_n=48, stages=3, split_k=1
    )
    # Several units with peers beyond both edges, and then an M that is less than a tile.
    for sizes in [(tile_m * cluster[0] + 8, 48 * cluster[1] + 8, 264), (24, 200, 72)]:
        check(Product(*sizes, transposes=transposes), config)


@pytest.mark.parametrize(
    ("transposes", "cluster", "tile_n"),
    [("nt", (3, 1), 80), ("tn", (3, 1), 96), ("nt", (1, 3), 48), ("tn", (1, 3), 48)],
    ids=str,
)
def test_clusters_of_three(transposes, cluster, tile_n):
    config = GemmConfig(cluster=cluster, tile_m=192, tile_n=tile_n, stages=3, split_k=1)
    for sizes in [(192 * cluster[0] + 8, tile_n * cluster[1] + 8, 264), (40, 200, 72)]:
        check(Product(*sizes, transposes=transposes), config)


@pytest.mark.parametrize("cluster", [(3, 1), (1, 3)], ids=str)
def test_three_blocks_need_a_tile_that_they_can_share(cluster):
    config = GemmConfig(cluster=cluster, tile_m=128, tile_n=128)
    with pytest.raises(ValueError, match=r"tile_[mn] of 128"):
        check(Product(256, 256, 64), config)


def every_port(z, rows, columns, matrix):
    z = z + rows + columns + matrix
    return z, z.sum(0), z.max(1)


def port_operands(m, n):
    return [integers(shape, "bfloat16") for shape in [(m, 1), (n,), (m, n)]]


@pytest.mark.parametrize(("transposes", "tile_n"), [("nn", 152), ("nt", 88), ("tn", 8)])
@pytest.mark.parametrize("swaps", [False, True])
@pytest.mark.parametrize("odd", [0, 1])
def test_tiles_in_steps_of_eight(transposes, tile_n, swaps, odd):
    config = GemmConfig(tile_m=64, tile_n=tile_n, cluster=(2, 1), swap_operands=swaps, split_k=1)
    product = Product(168 + odd, 184 + odd, 72, transposes=transposes)
    check(product, config, every_port, port_operands(product.m, product.n))


def test_narrow_boxes_where_the_stages_leave_no_room_for_wide_ones():
    config = GemmConfig(schedule="cooperative", tile_m=128, tile_n=208, stages=5, cluster=(2, 1))
    check(Product(136, 216, 72), config, uses=["128, 208>;"])


@pytest.mark.parametrize(
    ("product", "options"),
    [
        (Product(a="int8"), {}),
        (Product(), {"out_dtype": E4M3}),
        (Product(), {"out_layout": ColumnMajorInterleaved(16)}),
    ],
    ids=["int8", "float8 result", "panels"],
)
def test_what_cannot_take_steps_of_eight(product, options):
    with pytest.raises(ValueError, match="tile_n is a multiple of 16"):
        check(product, GemmConfig(kernel="hopper", tile_n=24, split_k=1), **options)


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("splits", [1, 3])
@pytest.mark.parametrize("dtypes", [("bfloat16",), (E4M3, "float8_e5m2")], ids=str)
def test_swapped_operands(loop, splits, dtypes):
    config = GemmConfig(kernel=loop, swap_operands=True, split_k=splits)
    product = Product(40, 144, 400, *dtypes)
    check(product, config, every_port, port_operands(40, 144), uses=["ColumnMajor"])


def test_a_pair_cannot_be_swapped():
    with pytest.raises(ValueError, match="cannot have swapped operands"):
        check(Product(count=2), GemmConfig(swap_operands=True), lambda g, u: g * u)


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


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize(
    ("m", "dtype", "splits"),
    [(3, "bfloat16", 8), (130, "int8", 2), (40, "float32", 5), (40, E4M3, 3)],
)
def test_split_k_in_a_cluster(schedule, m, dtype, splits):
    config = GemmConfig(schedule=schedule, tile_n=32, split_k=splits, split_in_cluster=True)
    check(Product(m, 35, 128 * 15 - 16, dtype), config, uses=[f"SplitInCluster<{splits}>"])


@pytest.mark.parametrize("schedule", SCHEDULES)
def test_a_cluster_that_splits_k_applies_the_epilogue_once(schedule):
    def epilogue(gate, up, bias, residual):
        z = gate - 2 * up + bias + residual
        return z, z.sum(-1), z.min((0, 1))

    product = Product(40, 56, 328, batch_a=(2,), batch_b=(2,), count=2)
    operands = [integers((56,), "float32"), integers((2, 40, 56), "float32")]
    config = GemmConfig(schedule=schedule, split_k=3, split_in_cluster=True)
    check(product, config, epilogue, operands, uses=["SummingEpilogue"])


@pytest.mark.parametrize("k", [8, 136])
def test_a_cluster_with_more_blocks_than_steps(k):
    check(Product(40, 40, k), GemmConfig(split_k=8, split_in_cluster=True))


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"split_k": 9}, "at most 8 ranges"),
        ({"kernel": "warp"}, "needs the hopper or the mixed kernel"),
        ({"cluster": (2, 1)}, "a cluster of"),
        ({"split_last_wave": True}, "only one of"),
    ],
)
def test_what_a_cluster_cannot_split(fields, message):
    with pytest.raises(ValueError, match=message):
        check(Product(40, 40, 2048), GemmConfig(split_in_cluster=True, **fields))


@pytest.mark.parametrize("loop", LOOPS[1:])
def test_split_k_in_float64(loop):
    config = GemmConfig(kernel=loop, split_k=3)
    check(Product(33, 47, 100, "float64"), config, out_layout=ColumnMajor(), uses=["PartialSum"])


def test_split_k_of_a_large_result():
    check(Product(520, 520, 128), GemmConfig(kernel="hopper", split_k=2), uses=["PartialSum"])


@pytest.mark.parametrize("loop", LOOPS)
def test_more_splits_than_steps(loop):
    check(Product(40, 40, 8), GemmConfig(kernel=loop, split_k=64))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("sizes", [(64 * 6 - 8, 24), (56, 32 * 6 - 3)], ids=["rows", "columns"])
@pytest.mark.parametrize("count", [1, 2])
def test_a_split_last_wave(loop, sizes, count):
    def epilogue(*values):
        *products, rows, columns, matrix = values
        return products[0] - 2 * products[-1] + rows + columns + matrix

    config = GemmConfig(kernel=loop, tile_m=64, tile_n=32, split_k=3, split_last_wave=True)
    config = replace(config, cluster=(1, 1))
    product = Product(*sizes, 200, count=count)
    check(product, config, epilogue, port_operands(*sizes), uses=["OffsetTiles", "PartialSum"])


@pytest.mark.parametrize(
    ("product", "cluster"),
    [(Product(72, 104, 136), (2, 1)), (Product(40, 56, 136, batch_a=(2,), batch_b=(2,)), (1, 1))],
    ids=["clusters", "batch"],
)
def test_a_split_last_wave_with_swapped_operands(product, cluster):
    config = GemmConfig(kernel="hopper", tile_m=64, tile_n=16, cluster=cluster, swap_operands=True)
    check(product, replace(config, split_k=2, split_last_wave=True), uses=["OffsetTiles"])


def test_no_last_wave_to_split():
    check(Product(40, 40, 520), GemmConfig(tile_m=64, tile_n=64, split_last_wave=True))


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
@pytest.mark.sweep
def test_stores_that_wait_for_the_next_tile(name, k):
    options, tile_m, tile_n = DEFERRED[name]
    config = GemmConfig(schedule="cooperative", tile_m=tile_m, tile_n=tile_n, split_k=1)
    product = Product(264, 520, k, batch_a=(2,), batch_b=(2,))
    check(product, config, uses=["DeferringEpilogue"], **options)
