"""Checks one small kernel of each family, on whichever target the calling test has chosen."""

from jax_cutlass import GemmConfig, fuse
from tests.fusion.checks import error
from tests.kernels.groups import SIZES, check_step, data
from tests.kernels.harness import E4M3, E5M2, Product, check, integers, run
from tests.quantized.formats import Format, check_product


def hopper(schedule, cluster, **fields):
    return GemmConfig(schedule=schedule, cluster=cluster, tile_m=128, tile_n=64, **fields)


MAIN_LOOPS = {
    "cooperative": (Product(264, 200, 136), hopper("cooperative", (2, 1), stages=2)),
    "pingpong": (Product(264, 200, 136, transposes="tt"), hopper("pingpong", (1, 2), stages=3)),
    "deferred": (
        Product(392, 520, 72),
        GemmConfig(schedule="cooperative", tile_m=128, tile_n=256, split_k=1),
    ),
    "hopper-odd": (Product(67, 45, 71, "float16"), "hopper"),
    "hopper-tf32": (Product(72, 40, 52, "float32"), "hopper"),
    "hopper-int8": (Product(70, 48, 144, "int8", transposes="nt"), "hopper"),
    "hopper-fp8": (Product(70, 48, 144, E4M3, E5M2, "nt"), "hopper"),
    "hopper-split": (Product(72, 40, 328), GemmConfig(kernel="hopper", split_k=3)),
    "hopper-cluster-split": (
        Product(72, 40, 328),
        GemmConfig(kernel="hopper", split_k=3, split_in_cluster=True),
    ),
    "warp": (Product(72, 40, 136, batch_a=(2,), batch_b=(2,)), "warp"),
    "warp-odd": (Product(67, 45, 71, "float16", transposes="tt"), "warp"),
    "warp-tf32": (Product(70, 42, 50, "float32"), "warp"),
    "warp-int8": (Product(70, 48, 144, "int8"), "warp"),
    "warp-float64": (Product(35, 42, 50, "float64"), "warp"),
    "warp-int4": (Product(35, 96, 136, "bfloat16", "int4"), "warp"),
    "hopper-cluster": (Product(264, 200, 136, transposes="tn"), hopper("cooperative", (2, 4))),
    "hopper-swapped": (Product(24, 200, 72), GemmConfig(tile_n=24, swap_operands=True)),
    "hopper-last-wave": (
        Product(760, 56, 136),
        hopper("pingpong", (1, 1), split_k=2, split_last_wave=True),
    ),
    "hopper-claims": (Product(264, 328, 136), hopper("cooperative", (1, 1), split_k=1)),
    "hopper-cluster-claims": (Product(520, 264, 72), hopper("pingpong", (2, 1), split_k=1)),
    "thin": (Product(1001, 3, 5), "thin"),
    "simt": (Product(67, 44, 36, "float32"), "simt"),
}


def check_main_loop(name):
    check(*MAIN_LOOPS[name])


def check_weights_in_groups(kernel):
    groups = Format("uint4", (128, 1), "float32", "uint4")
    config = {"kernel": kernel, "stages": 2, "split_k": 1}
    assert kernel in check_product("bfloat16", groups, (20, 288, 672), **config)


def check_float8_in_blocks(k, cluster):
    """Each table of scales is written again while others are read."""
    a, b = Format(E4M3, (1, 128)), Format(E4M3, (128, 128), transposed=True)
    config = {"kernel": "hopper", "cluster": cluster, "stages": 2, "split_k": 1}
    assert check_product(a, b, (70, 200, k), **config) == ["hopper"]


def check_quantizers():
    x, w = integers((70, 131), "bfloat16"), integers((131, 136), "bfloat16")
    result = run(fuse(lambda x, w: (x + 1) @ w, float8=lambda _: True), x, w)
    assert error(result, (x + 1).astype("float32") @ w.astype("float32")) < 0.05


def check_ports(loop):
    def epilogue(z, scale, rows, columns, matrix):
        z = scale * z + rows + columns + matrix
        return z, z.sum(0), z.max(1)

    operands = [integers(shape, "bfloat16") for shape in [(), (70, 1), (40,), (70, 40)]]
    check(Product(70, 40, 48), loop, epilogue, operands)


def check_groups(loop):
    check_step(GemmConfig(kernel=loop), data(150, 40, 72), SIZES[[1, 6]])
