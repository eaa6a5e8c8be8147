"""A step of decoding copies neither its weights nor its cache, and pairs its small products."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType

from benchmarks import decoding
from benchmarks.row import key
from jax_cutlass import QuantizedArray, cutlass_gemm, dequantize, dot_general, fuse
from jax_cutlass._base.jaxprs import equations_in
from jax_cutlass._primitive.unfilled_scan import unfilled_scan_p
from tests.compiled import compile_for_h100, needs_slice_fusion, needs_xla_for_gpus
from tests.fusion.checks import check_fused, halves, ours
from tests.kernels.harness import integers

P = jax.P
NIBBLES = ["int4", "uint4", "float4_e2m1fn"]


def stored(shape, dtype, seed=0):
    """Small integers with scales of 1 or 2, so that every sum is exact."""
    random = np.random.default_rng(seed)
    values = random.integers(-2 * (dtype != "uint4"), 3, shape).astype(jnp.dtype(dtype))
    scale = random.integers(1, 3, (*shape[:-2], shape[-2] // 128, shape[-1]))
    return QuantizedArray(jnp.asarray(values), jnp.asarray(scale, jnp.bfloat16), (128, 1))


def stored_shapes(shape, dtype):
    (scale,) = halves((*shape[:-2], shape[-2] // 128, shape[-1]))
    return QuantizedArray(jax.ShapeDtypeStruct(shape, dtype), scale, (128, 1))


def layers(x, w, **options):
    return lax.scan(lambda x, w: (jnp.sign(x @ w), None), x, w, **options)[0]


def unedited(x, w, **options):
    return layers(x, dequantize(w), **options)


def tokens(x, w):
    return lax.fori_loop(0, 3, lambda _, x: layers(x, w), x)


def assert_same(function, reference, *arguments):
    found, expected = (jax.jit(own)(*arguments) for own in (function, reference))
    for actual, wanted in zip(*map(jax.tree.leaves, (found, expected)), strict=True):
        np.testing.assert_array_equal(actual, wanted, strict=True)


def has_our_scan(function, *arguments):
    equations = equations_in(jax.make_jaxpr(function)(*arguments))
    return any(eqn.primitive is unfilled_scan_p for eqn in equations)


@needs_xla_for_gpus
@needs_slice_fusion
@pytest.mark.parametrize(
    ("program", "dtype"), list(zip([layers, unedited, tokens], NIBBLES, strict=True))
)
def test_a_stack_of_4_bits_is_read_in_place(program, dtype):
    arguments = *halves((8, 4096)), stored_shapes((4, 4096, 4096), dtype)
    compiled = compile_for_h100(fuse(program), *arguments)
    assert compiled.calls == 1 and compiled.copies(32 * 4096 + 1) == []
    assert compiled.temporary_bytes < 4096 * 4096 / 4


@needs_xla_for_gpus
@needs_slice_fusion
@pytest.mark.parametrize("how", ["Auto", "Explicit", "shard_map"])
def test_a_sharded_stack_of_4_bits_is_read_in_place(how):
    def program(x, w):
        columns = P(None, "model")
        by_hand = jax.shard_map(cutlass_gemm, in_specs=(P(), columns), out_specs=columns)
        multiply = by_hand if how == "shard_map" else cutlass_gemm
        return lax.scan(lambda _, w: (None, multiply(x, w)), None, w)[1]

    arguments = *halves((8, 4096)), stored_shapes((4, 4096, 8192), "int4")
    kind = AxisType.Auto if how == "Auto" else AxisType.Explicit
    mesh, specs = ({"model": 2}, kind), [P(), P(None, None, "model")]
    compiled = compile_for_h100(fuse(program), *arguments, mesh=mesh, specs=specs)
    assert compiled.calls == 1 and compiled.temporary_bytes < 4096 * 4096 / 4


@needs_slice_fusion
@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(("dtype", "reverse"), [("int4", False), ("float4_e2m1fn", True)])
def test_each_layer_gets_its_own_4_bits(dtype, reverse):
    arguments = integers((8, 256), "bfloat16", largest=1), stored((3, 256, 256), dtype)
    fused = fuse(lambda x, w: layers(x, w, reverse=reverse))
    assert has_our_scan(fused, *arguments)
    assert_same(fused, lambda x, w: unedited(x, w, reverse=reverse), *arguments)


@needs_xla_for_gpus
@needs_slice_fusion
@pytest.mark.parametrize("storage", ["bf16", "fp8 blocks", "int4 groups"])
def test_a_scanned_llama_with_a_donated_cache_copies_nothing(storage):
    (row,) = (row for row in decoding.ROWS if row.name.endswith(f"{storage}, scan"))
    compiled = compile_for_h100(row.ours, *jax.eval_shape(row.arguments, key()), donate_argnums=2)
    # The new keys and values are written into their stacks.
    assert compiled.copies(8 * 4096 + 1) == ["dynamic-update-slice"] * 2
    assert compiled.temporary_bytes < 4 << 20


@needs_xla_for_gpus
def test_a_stack_of_4_bits_that_xla_reads_takes_no_more_memory():
    def program(x, codes, w):
        def layer(x, inputs):
            return cutlass_gemm(x, inputs[1]) + jnp.tanh(inputs[0].astype(x.dtype)).sum(0), None

        return lax.scan(layer, x, (codes, w))[0]

    x, w = halves((8, 4096), (4, 4096, 4096))
    arguments = x, jax.ShapeDtypeStruct(w.shape, "int4"), w
    fused, plain = (compile_for_h100(own, *arguments) for own in (fuse(program), program))
    assert fused.temporary_bytes <= plain.temporary_bytes


def with_cache(multiply, variant):
    def step(x, w, cache, position):
        def layer(x, inputs):
            w, old = inputs
            x = jnp.sign(multiply(x, w))
            new = lax.dynamic_update_slice_in_dim(old, x[:, None], position, 1)
            seen = old if variant == "reads the old slice" else new
            stacked = (new, x, new) if variant == "stacks more" else new
            return jnp.sign(x + seen.astype("float32").sum(1).astype(x.dtype)), stacked

        result = lax.scan(layer, x, (w, cache), reverse=variant == "reversed")
        return (result, cache) if variant == "keeps the old stack" else result

    return step


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize(
    "variant", ["plain", "reversed", "reads the old slice", "stacks more", "keeps the old stack"]
)
def test_a_cache_is_updated_as_scan_would(variant):
    shapes = [(8, 128), (3, 128, 128), (3, 8, 16, 128)]
    arrays = [integers(shape, "bfloat16", largest=1) for shape in shapes]
    fused, plain = fuse(with_cache(cutlass_gemm, variant)), with_cache(jnp.matmul, variant)
    assert has_our_scan(fused, *arrays, 0) == (variant != "reads the old slice")
    # The last position is out of bounds, and so moves back.
    for position in (5, 2000):
        assert_same(fused, plain, *arrays, position)


def test_a_cache_is_updated_in_each_shard():
    def program(step):
        specs = P("rows"), P(), P(None, "rows"), P()
        return jax.shard_map(step, in_specs=specs, out_specs=(specs[0], specs[2]))

    shapes = [(8, 128), (3, 128, 128), (3, 8, 16, 128)]
    arrays = [integers(shape, "bfloat16", largest=1) for shape in shapes]
    fused, plain = (program(with_cache(own, "plain")) for own in (cutlass_gemm, jnp.matmul))
    with jax.set_mesh(jax.make_mesh((2,), ("rows",), (AxisType.Auto,), devices=jax.devices("cpu"))):
        assert has_our_scan(fuse(fused), *arrays, 0)
        assert_same(fuse(fused), plain, *arrays, 5)


def projections(x, q, k, v):
    return x @ q, (x @ k).reshape(len(x), 8, -1), x @ v


@pytest.mark.parametrize(("rows", "products"), [(8, [1, 2]), (4096, [1, 1, 1])])
def test_keys_and_values_of_a_few_rows_are_one_call(rows, products):
    matrices = [stored_shapes((4096, width), "int4") for width in (4096, 1024, 1024)]
    calls = ours(fuse(projections), *halves((rows, 4096)), *matrices)
    assert [len(call.operand_dtypes) - 1 for call in calls] == products


def test_a_constant_input_does_not_keep_other_products_from_pairing():
    def function(x, k, v, row):
        return cutlass_gemm(x, k), cutlass_gemm(x, v), cutlass_gemm(jnp.ones((1, 1), x.dtype), row)

    assert len(ours(fuse(function), *halves((8, 4096), *[(4096, 1024)] * 2, (1, 64)))) == 2


def test_a_product_whose_weights_need_the_other_is_not_paired():
    def function(x, w):
        return cutlass_gemm(x, w * cutlass_gemm(x, w).max())

    assert len(ours(fuse(function), *halves((8, 4096), (4096, 1024)))) == 2


@pytest.mark.usefixtures("kernels")
@pytest.mark.parametrize("dtype", ["uint4", "bfloat16"])
def test_each_half_of_a_pair_has_its_own_weights(dtype):
    def in_heads(x, k, v):
        return x @ k, jnp.einsum("md,dhk->mhk", x, v.reshape(512, 2, -1))

    x, matrices = integers((8, 512), "bfloat16", largest=1), [stored((512, 128), "uint4", 1)]
    matrices.append(stored((512, 128), "uint4", 2))
    function = in_heads if dtype == "bfloat16" else lambda x, k, v: (x @ k, x @ v)
    arguments = dequantize(matrices) if dtype == "bfloat16" else matrices
    fused = fuse(function, take=lambda _: True)
    assert len(ours(fused, x, *arguments)) == 1
    assert_same(fused, lambda x, *own: function(x, *dequantize(own)), x, *arguments)


@pytest.mark.parametrize(
    ("shape", "spec", "calls"),
    [((512, 128), P(None, "model"), 1), ((512, 128), P(), 2), ((512, 2, 64), P(None, "model"), 2)],
)
def test_each_product_keeps_its_sharding_over_one_device(shape, spec, calls):
    def function(x, k, v):
        return cutlass_gemm(x, k), dot_general(x, v, (((1,), (0,)), ((), ())))

    x, k, v = (integers(own, "bfloat16", largest=1) for own in [(8, 512), (512, 128), shape])
    mesh = jax.make_mesh((1,), ("model",), (AxisType.Explicit,), devices=jax.devices("cpu"))
    with jax.set_mesh(mesh):
        k, v = jax.device_put((k, -v), (P(None, "model"), spec))
        check_fused(function, x, k, v, kernels=calls)


def test_a_pair_has_the_gradients_of_its_halves():
    def loss(multiply):
        return lambda x, k, v: (multiply(x, k) * jnp.roll(multiply(x, v), 1, 1)).astype("f").sum()

    x = np.eye(8, 512, dtype=jnp.bfloat16)
    arguments = x, *(integers((512, 128), "bfloat16", seed, largest=1) for seed in (1, 2))
    fused = fuse(loss(cutlass_gemm))
    assert len(ours(fused, *arguments)) == 1
    gradients = (jax.grad(own, (0, 1, 2)) for own in (jax.jit(fused), loss(jnp.matmul)))
    assert_same(*gradients, *arguments)
