"""Seeded random products: sizes, layouts, dtypes, batches, configs and epilogues."""

import pytest
from hypothesis import Phase, given, reject, seed, settings
from hypothesis import strategies as st

from jax_cutlass import ColumnMajor, ColumnMajorInterleaved, GemmConfig
from jax_cutlass._runtime.devices import attached_device
from tests.kernels.dtypes import PAIRS
from tests.kernels.harness import LOOPS, TRANSPOSES, Product, check, integers


@st.composite
def configs(draw, loop):
    def maybe(*choices):
        return draw(st.sampled_from([*choices, None]))

    fields = {"kernel": loop, "split_k": maybe(1, 1, 2, 3)}
    if loop != "hopper":
        stages = maybe(2, 3, 4) if loop == "warp" else None
        return GemmConfig(
            tile_m=maybe(32, 64, 128), tile_n=maybe(64, 32, 128), stages=stages, **fields
        )
    return GemmConfig(
        schedule=maybe("pingpong", "cooperative"),
        cluster=maybe((2, 1), (1, 2), (1, 1)),
        tile_m=maybe(128, 64, 256),
        tile_n=maybe(*range(16, 144, 16)),
        stages=maybe(2, 3, 5),
        **fields,
    )


@st.composite
def products(draw, loop):
    def size(largest):
        unit = draw(st.sampled_from([16, 1, 2, 4, 8, 32]))
        return unit * draw(st.integers(1, largest // unit))

    batch = draw(st.lists(st.integers(1, 3), max_size=3))
    largest = 100 if batch or loop == "simt" else 300
    return Product(
        size(largest),
        size(largest),
        size(3 * largest // 2),
        *draw(st.sampled_from(PAIRS[loop])),
        transposes=draw(st.sampled_from(TRANSPOSES)),
        batch_a=draw(broadcasting_to(batch)),
        batch_b=draw(broadcasting_to(batch)),
        count=draw(st.sampled_from([1, 1, 2])),
    )


def broadcasting_to(shape):
    return st.tuples(*(st.sampled_from([size, 1]) for size in shape))


@pytest.mark.parametrize("loop", LOOPS)
@pytest.mark.parametrize("shard", range(4))
@pytest.mark.sweep
def test_random_products(loop, shard):
    # Each step of shrinking would compile a kernel, and a failure describes itself anyway.
    @seed(f"{loop} {shard}")
    @settings(max_examples=14 if attached_device() else 9, phases=[Phase.generate], database=None)
    @given(products(loop), configs(loop), st.data())
    def random_product(product, config, data):
        shape = product.exact()[0].shape
        described = st.tuples(
            broadcasting_to(shape), st.sampled_from(["bfloat16", "float32", "int8"])
        )
        operands = [integers(*pair) for pair in data.draw(st.lists(described, max_size=3))]
        axis = data.draw(st.sampled_from([(), (), -1, -2]))
        widths = [width for width in (2, 5, 8, 16, 64) if product.n % width == 0]
        layouts = [None, ColumnMajor(), *map(ColumnMajorInterleaved, widths)]
        layout = data.draw(st.sampled_from(layouts)) if axis == () else None

        def epilogue(z, *others):
            z = z - sum(2**index * other.astype(z.dtype) for index, other in enumerate(others))
            return z if axis == () else (z, z.sum(axis), z.max(axis))

        try:
            check(product, config, epilogue, operands, out_layout=layout, whole_gpu=shard % 2 == 1)
        except ValueError as error:
            if "cannot run this" not in str(error):
                raise
            reject()

    random_product()
