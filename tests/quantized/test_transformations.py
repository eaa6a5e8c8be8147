"""A product with a quantised array is the product with its dequantised form, under everything."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import (
    GemmConfig,
    QuantizedArray,
    cutlass_gemm,
    explain,
    fuse,
    quantize,
    ragged_dot,
)
from tests.compiled import compile_for_h100, needs_xla_for_gpus
from tests.exports import UNCHECKED
from tests.kernels.harness import E4M3, assert_matches, integers
from tests.primitive.meshes import make_mesh
from tests.processes import ROOT
from tests.quantized.formats import MXFP4, NF4, NVFP4, Format, exact

GROUPS = Format("uint4", (32, 1), zero_point="float32")
BLOCKS = Format(E4M3, (32, 32), transposed=True)


def is_quantized(value):
    return isinstance(value, QuantizedArray)


def plain(a, b, epilogue=lambda z: z):
    """As `cutlass_gemm`, in float32."""
    a, *matrices = (
        own.dequantize("float32") if is_quantized(own) else own.astype("float32")
        for own in (a, *(b if isinstance(b, tuple) else [b]))
    )
    return epilogue(*(jnp.matmul(a, matrix, precision="highest") for matrix in matrices))


def floats(tree):
    return [leaf for leaf in jax.tree.leaves(tree) if leaf.dtype != jax.dtypes.float0]


def agree(program, *arguments, tolerance=0.0):
    """`program` takes the product to use, and then the arguments."""
    ours, theirs = (
        jax.device_get(floats(jax.jit(functools.partial(program, gemm))(*arguments)))
        for gemm in (cutlass_gemm, plain)
    )
    assert any(np.any(own) for own in theirs)
    for found, wanted in zip(ours, map(exact, theirs), strict=True):
        assert_matches(found, wanted, tolerance * abs(wanted).max())


def gradients(function):
    def total(*arguments):
        result = function(*arguments).astype("float32")
        return (result * integers(result.shape, "float32", 9, 1)).sum()

    return lambda *x: jax.grad(total, range(len(x)), allow_int=True)(*x)


@pytest.mark.parametrize("b", [GROUPS, BLOCKS], ids=str)
@pytest.mark.parametrize("dtype", ["bfloat16", "float32"])
@pytest.mark.every_jax
def test_gradients_of_the_input_the_scale_and_the_zero_point(kernels, dtype, b):
    def layer(gemm, x, w):
        return gradients(lambda x, w: gemm(x, w, epilogue=jax.nn.relu))(x, w)

    agree(layer, integers((8, 96), dtype, largest=1), b.draw((96, 64)))


@pytest.mark.parametrize("b", [MXFP4, NVFP4, NF4], ids=str)
@pytest.mark.parametrize("batch", [(), (3,)], ids=["one matrix", "summed over three"])
def test_the_inputs_gradient_through_published_formats(kernels, b, batch):
    def layer(gemm, x, w):
        return gradients(lambda x: gemm(x, w, epilogue=jax.nn.relu))(x)

    agree(layer, integers((8, 128), "bfloat16", largest=1), b.draw((*batch, 128, 64)))


@pytest.mark.parametrize("b", [NVFP4, NF4], ids=str)
def test_a_codebook_and_a_tensor_scale_get_gradients(kernels, b):
    def layer(gemm, x, w):
        (found,) = gradients(functools.partial(gemm, x))(w)
        return found.codebook, found.tensor_scale

    agree(layer, integers((8, 64), "float32", largest=1), b.draw((2, 64, 32)))


def test_gradients_of_a_pair_and_of_two_quantised_factors(kernels):
    def layer(gemm, *arguments):
        return gradients(lambda a, *b: gemm(a, b, epilogue=lambda g, u: g - 2 * u))(*arguments)

    a = Format(E4M3, (1, 32)).draw((8, 64))
    agree(layer, a, BLOCKS.draw((64, 32), 3), BLOCKS.draw((64, 32), 6), tolerance=2**-7)


@pytest.mark.parametrize("second", [BLOCKS.draw((64, 32)), integers((64, 32), "bfloat16")])
@pytest.mark.sweep
def test_a_pair_whose_halves_differ(kernels, second):
    def layer(gemm, x, *pair):
        return gemm(x, pair, epilogue=lambda g, u: (g - u).astype("float32"))

    agree(layer, integers((8, 64), "bfloat16"), GROUPS.draw((64, 32)), second)


def test_an_unused_half_of_a_pair_is_not_read(kernels):
    def layer(gemm, x, *pair):
        return gemm(x, pair, epilogue=lambda g, u: (g, u))[1]

    arguments = integers((8, 64), "float32"), GROUPS.draw((64, 32)), GROUPS.draw((64, 32), 4)
    agree(layer, *arguments)
    assert len(explain(functools.partial(layer, cutlass_gemm), *arguments)[0].operand_dtypes) == 2


@pytest.mark.parametrize("mapped", ["x", "w", "both", "the scale", "one half"])
@pytest.mark.every_jax
@pytest.mark.parametrize("b", [GROUPS, NVFP4, NF4], ids=str)
@pytest.mark.sweep
def test_vmap(kernels, mapped, b):
    x, w = integers((3, 8, 64), "float32"), b.draw((3, 64, 32))

    def layer(gemm, x, w):
        first = jax.tree.map(lambda own: own[0], w)
        if mapped == "the scale":
            (values, _, *rest), structure = jax.tree.flatten(first)
            mapped_array = jax.vmap(lambda s: gemm(x[0], structure.unflatten([values, s, *rest])))
            return mapped_array(jax.tree.leaves(w)[1])
        if mapped == "one half":
            return jax.vmap(lambda own: gemm(x[0], (first, own), epilogue=jnp.subtract))(w)
        axes = (None if mapped == "w" else 0, None if mapped == "x" else 0)
        return jax.vmap(gemm, axes)(x[0] if mapped == "w" else x, first if mapped == "x" else w)

    agree(layer, x, w)


def lora_step(gemm, adapters, x, frozen):
    @jax.checkpoint
    def layer(x, own):
        w, (a, b) = own
        return gemm(x, w, epilogue=lambda z: jnp.tanh(z / 64 + x @ a @ b)).astype(x.dtype), None

    return jax.grad(lambda own: lax.scan(layer, x, (frozen, own))[0].astype("float32").sum())(
        adapters
    )


@pytest.mark.parametrize("around", [lambda f: f, fuse], ids=["alone", "under fuse"])
def test_lora_over_frozen_weights_under_scan_and_checkpoint(kernels, around):
    adapters = [integers(shape, "float32", 1, 1) / 8 for shape in [(2, 64, 4), (2, 4, 64)]]

    def step(gemm, *arguments):
        return around(functools.partial(lora_step, gemm))(*arguments)

    agree(step, adapters, integers((8, 64), "float32"), GROUPS.draw((2, 64, 64)), tolerance=5e-3)


def test_a_cross_entropy_and_a_second_derivative(kernels):
    def loss(gemm, x, w):
        def entropies(z):
            return optax.softmax_cross_entropy_with_integer_labels(z / 16, jnp.arange(8))

        return gemm(x, w, epilogue=entropies).sum()

    def derivatives(gemm, x, w):
        return jax.jvp(jax.grad(lambda x: loss(gemm, x, w)), [x], [x])

    agree(derivatives, integers((8, 64), "float32"), GROUPS.draw((64, 32)), tolerance=5e-3)


def test_a_linear_transpose_in_the_scale():
    x, w = integers((8, 64), "float32"), GROUPS.draw((64, 32))

    def transposed(gemm, x, w):
        def product(scale):
            return gemm(x, QuantizedArray(w.values, scale, w.block, w.zero_point))

        return jax.linear_transpose(product, w.scale)(jnp.ones((8, 32)))

    agree(transposed, x, w)


@pytest.mark.parametrize(("shape", "k"), [((64,), 64), ((1, 1), 1), ((0, 64), 64), ((4, 0), 0)])
@pytest.mark.parametrize("b", [GROUPS, NF4], ids=str)
def test_vectors_and_empty_arrays(kernels, shape, k, b):
    x, w = integers(shape, "float32"), b.draw((k, 1 if k == 1 else 32))
    assert_matches(jax.device_get(cutlass_gemm(x, w)), exact(x) @ exact(w))


@pytest.mark.every_jax
@pytest.mark.parametrize("b", [BLOCKS, MXFP4, NVFP4, NF4], ids=str)
def test_export(b):
    x, w = integers((8, 64), "float32"), b.draw((64, 32))
    stored = jax.export.export(jax.jit(cutlass_gemm), disabled_checks=UNCHECKED)(x, w).serialize()
    assert_matches(jax.export.deserialize(stored).call(x, w), exact(x) @ exact(w))


@pytest.mark.parametrize(
    ("name", "b"),
    [
        ("quantized", Format("int8", (32, 1), transposed=True)),
        ("quantized_nvfp4", NVFP4),
        ("quantized_nf4", NF4),
    ],
)
def test_a_stored_export_opens_and_runs(name, b):
    """Each file is a CPU export of `jit(cutlass_gemm)` on a transposed array, and never changes."""
    stored = jax.export.deserialize(bytearray((ROOT / f"tests/stored/{name}.bin").read_bytes()))
    (_, w), _ = stored.in_tree.unflatten(stored.in_avals)
    assert (w.shape, w.block) == ((64, 32), b.block)
    with jax.default_device(jax.devices("cpu")[0]):
        x, w = integers((8, 64), "float32"), b.draw((64, 32))
        assert_matches(jax.device_get(stored.call(x, w)), exact(x) @ exact(w))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize(
    ("sharded", "block"),
    [("n", (32, 1)), ("k", (32, 1)), ("k", (96, 24)), ("n", (96, 24)), ("k", (128, 1))],
    ids=str,
)
def test_sharding(emulator, kind, sharded, block):
    """A shard has 32 of K or 16 of N, which can cut through blocks."""
    x, w = integers((8, 128), "float32"), Format("int8", block, zero_point="int8").draw((128, 64))
    step = gradients(cutlass_gemm)
    expected = exact(x) @ exact(w), floats(gradients(plain)(x, w))
    with jax.set_mesh(make_mesh(kind)):
        of_x, of_w = (P(), P(None, "model")) if sharded == "n" else (P(None, "model"), P("model"))
        w = QuantizedArray(jax.device_put(w.values, of_w), w.scale, w.block, w.zero_point)
        found = jax.jit(lambda *own: (cutlass_gemm(*own), step(*own)))(jax.device_put(x, of_x), w)
    assert_matches((found[0], floats(found[1])), jax.tree.map(exact, expected))


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("b", [NVFP4, NF4], ids=str)
@pytest.mark.parametrize(
    ("spec", "k"), [(P("model"), 128), (P(None, "model"), 128), (P(None, "model"), 4)], ids=str
)
@pytest.mark.sweep
def test_sharding_with_a_codebook_or_a_tensor_scale(emulator, kind, b, spec, k):
    x, w = integers((8, k), "float32"), b.draw((k, 64))
    (values, *rest), structure = jax.tree.flatten(w)
    expected = exact(x) @ exact(w), exact(gradients(lambda x: plain(x, w))(x)[0]), exact(w)

    def step(x, w):
        return x @ w, gradients(lambda x: x @ w)(x)[0], w.dequantize()

    with jax.set_mesh(make_mesh(kind)):
        found = jax.jit(step)(x, structure.unflatten([jax.device_put(values, spec), *rest]))
    assert_matches(found, expected)


def test_quantize_and_shard_map(emulator):
    x, weights = integers((8, 128), "float32"), integers((128, 64), "float32", 1)
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        w = quantize(jax.device_put(weights, P("model")), "int8", (32, 1))
        assert w.scale.sharding.spec[0] == w.dequantize().sharding.spec[0] == "model"
        specs = P(None, "model"), QuantizedArray(P("model"), P("model"), w.block)
        summed = jax.shard_map(
            lambda *own: lax.psum(cutlass_gemm(*own), "model"), in_specs=specs, out_specs=P()
        )
        found = jax.jit(summed)(jax.device_put(x, specs[0]), w)
    np.testing.assert_allclose(found, x @ weights, atol=0.5)


SIZES = np.array([5, 0, 20, 9])
OWNERS = np.repeat(np.arange(5), [*SIZES, 6])


def by_rows(a, b, sizes, epilogue=lambda z, *_: z, per_group=None):
    """As `ragged_dot`, for SIZES and 40 rows."""
    products = plain(a, b, lambda *own: own)
    picked = [jnp.pad(z, [(0, 1), (0, 0), (0, 0)])[OWNERS, np.arange(40)] for z in products]
    rows = jax.tree.map(
        lambda own: jnp.pad(own.reshape(4, -1), [(0, 1), (0, 0)])[OWNERS], per_group
    )
    return epilogue(*picked, *[rows] * (per_group is not None))


@pytest.mark.parametrize(
    ("a", "b"),
    [
        ("bfloat16", GROUPS),
        ("float32", BLOCKS),
        (Format(E4M3, (1, 32)), BLOCKS),
        (Format("int8", (16, 32)), "bfloat16"),
    ],
    ids=str,
)
def test_ragged_dot(kernels, a, b):
    def layer(gemm, a, b):
        def product(a, b):
            return (ragged_dot if gemm is cutlass_gemm else by_rows)(a, b, SIZES)

        return product(a, b), gradients(product)(a, b)

    a = a.draw((40, 64)) if isinstance(a, Format) else integers((40, 64), a, largest=1)
    b = b.draw((4, 64, 32), 3) if isinstance(b, Format) else integers((4, 64, 32), b, 3, 1)
    agree(layer, a, b, tolerance=2**-7)


@pytest.mark.parametrize("b", [MXFP4, NVFP4, NF4], ids=str)
def test_experts_in_published_formats(kernels, b):
    def layer(gemm, x, w):
        def product(x):
            return (ragged_dot if gemm is cutlass_gemm else by_rows)(x, w, SIZES)

        return product(x), gradients(product)(x)

    agree(layer, integers((40, 64), "bfloat16", largest=1), b.draw((4, 64, 32)))


def test_experts_that_vmap_maps_beside_one_input(kernels):
    def layer(gemm, x, w):
        product = ragged_dot if gemm is cutlass_gemm else by_rows
        return gradients(lambda x: jax.vmap(lambda own: product(x, own, SIZES))(w))(x)

    agree(layer, integers((40, 64), "float32", largest=1), NF4.draw((2, 4, 64, 32)))


def test_an_epilogue_reads_a_row_for_each_group(kernels):
    def layer(gemm, *arguments):
        def product(x, gate, up, rows):
            return (ragged_dot if gemm is cutlass_gemm else by_rows)(
                x,
                (gate, up),
                SIZES,
                epilogue=lambda g, u, rows: g * rows["scale"] + u + rows["shift"],
                per_group=rows,
            )

        return product(*arguments), gradients(product)(*arguments)

    rows = {"scale": integers((4, 32), "float32", 1), "shift": integers((4,), "bfloat16", 2)}
    matrices = [integers((4, 64, 32), "float32", seed, 1) for seed in (3, 4)]
    agree(layer, integers((40, 64), "float32", largest=1), *matrices, rows)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"per_group": np.ones((4, 32))}, "without an epilogue"),
        ({"per_group": [np.ones((32, 4))], "epilogue": max}, r"per_group\[0\] has shape"),
    ],
)
def test_rows_that_do_not_fit(options, message):
    with pytest.raises(ValueError, match=message):
        ragged_dot(np.ones((40, 64)), np.ones((4, 64, 32)), SIZES, **options)


def shaped(*shape, dtype="bfloat16"):
    return jax.ShapeDtypeStruct(shape, jnp.dtype(dtype))


@needs_xla_for_gpus
@pytest.mark.parametrize("transposed", [False, True])
def test_neither_pass_of_a_few_rows_copies_the_weights(transposed):
    def step(x, w):
        return jax.value_and_grad(
            lambda x: (cutlass_gemm(x, w.mT if transposed else w) ** 2).sum()
        )(x)

    small = shaped(32, 4096, dtype="float32"), shaped(32, 4096, dtype="uint4")
    w = QuantizedArray(shaped(4096, 4096, dtype="uint4"), small[0], (128, 1), small[1])
    assert compile_for_h100(step, shaped(16, 4096), w).temporary_bytes < 4096 * 4096 // 2


@needs_xla_for_gpus
@pytest.mark.parametrize("b", [MXFP4, NVFP4, NF4], ids=str)
def test_xla_copies_neither_the_values_nor_the_scales_of_a_published_format(b):
    w = jax.tree.map(lambda own: shaped(*own.shape, dtype=own.dtype), b.draw((2048, 2048)))
    config = GemmConfig(split_k=1)
    compiled = compile_for_h100(functools.partial(cutlass_gemm, config=config), shaped(8, 2048), w)
    assert compiled.temporary_bytes < 2048 * 2048 // 64


@needs_xla_for_gpus
def test_no_row_is_gathered():
    def layer(x, w, sizes, scale):
        return ragged_dot(x, w, sizes, per_group=scale, epilogue=lambda z, scale: z * scale)

    arguments = shaped(512, 1024), shaped(8, 1024, 4096), shaped(8, dtype="int32"), shaped(8, 4096)
    assert compile_for_h100(layer, *arguments).temporary_bytes < 512 * 4096 // 8
