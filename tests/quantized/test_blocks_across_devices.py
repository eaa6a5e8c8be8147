"""A block that two devices share gives the right values, or an error that names the cause."""

import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import QuantizedArray, cutlass_gemm, quantize, ragged_dot

pytestmark = pytest.mark.every_jax

CUT = "scales were made for 448 in blocks of 128.*shard_map"


def mesh_of(kind=AxisType.Auto):
    return jax.make_mesh((2,), ("x",), (kind,), devices=jax.devices("cpu")[:2])


def ones(shape, *, has_zero_point=False, batch=()):
    """In blocks of 128x128, whose scales count up from 1."""
    counts = (*batch, *(-(-size // 128) for size in shape))
    scale = np.arange(1, 1 + np.prod(counts), dtype=np.float32).reshape(counts)
    values = np.ones((*batch, *shape), np.int8 if has_zero_point else jnp.float8_e4m3fn)
    return QuantizedArray(values, scale, (128, 128), -scale if has_zero_point else None)


def mapped(function, spec, out=None, **options):
    return jax.shard_map(function, mesh=mesh_of(), in_specs=spec, out_specs=out or spec, **options)


USES = {
    "dequantize": lambda w: w.dequantize(),
    "b": lambda w: cutlass_gemm(jnp.ones((8, w.shape[0])), w),
    "a": lambda w: cutlass_gemm(w, jnp.ones((w.shape[1], 8))),
    "transposed": lambda w: cutlass_gemm(jnp.ones((8, w.shape[1])), w.mT),
    "under jit": jax.jit(lambda w: w.dequantize()),
    "ragged": lambda w: ragged_dot(
        jnp.ones((8, w.shape[0])), jax.tree.map(lambda x: x[None], w), jnp.array([8])
    ),
}


@pytest.mark.parametrize("use", USES)
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("has_zero_point", [False, True])
def test_shard_map_refuses_a_part_that_starts_within_a_block(use, axis, has_zero_point):
    w = ones([(448, 128), (128, 448)][axis], has_zero_point=has_zero_point)
    spec = P(*[None] * axis, "x")
    for array in (w, w.mT):
        with pytest.raises(ValueError, match=f"224 {['rows', 'columns'][axis]}.*{CUT}"):
            jax.eval_shape(mapped(USES[use], spec, check_vma=False), array)


def test_a_trace_for_a_valid_part_does_not_serve_a_cut_one():
    function = mapped(USES["under jit"], P(None, "x"), check_vma=False)
    whole = mapped(USES["under jit"], P(), P(None, "x"), check_vma=False)
    assert whole(ones((128, 224))).shape == (128, 448)
    with pytest.raises(ValueError, match=CUT):
        function(ones((128, 448)))


def test_scales_that_are_not_divided_name_shard_map_too():
    w = ones((128, 384))
    specs = (QuantizedArray(P(None, "x"), P(), w.block),)
    with pytest.raises(ValueError, match="Under shard_map, each device must get whole blocks"):
        jax.eval_shape(mapped(USES["dequantize"], specs, P(None, "x")), w)


def test_parts_with_partial_blocks_do_not_make_a_whole():
    quantizing = mapped(lambda x: quantize(x, "int8", (128, 128)), P(None, "x"))
    x = np.repeat(np.float32([127, 254]), 224) * np.ones((128, 1), np.float32)
    w = jax.jit(quantizing)(x)
    with pytest.raises(ValueError, match=r"448 columns.*made for 224"):
        w.dequantize()
    np.testing.assert_array_equal(jax.jit(mapped(USES["dequantize"], P(None, "x")))(w), x)


def test_parts_may_be_gathered_again():
    def gathered(w):
        return jax.tree.map(lambda x: lax.all_gather(x, "x", axis=1, tiled=True), w).dequantize()

    w = ones((128, 448))
    found = jax.jit(mapped(gathered, P(None, "x"), P(None), check_vma=False))(w)
    np.testing.assert_array_equal(found, w.dequantize())


def test_a_partial_block_along_another_axis_is_no_obstacle():
    w = ones((448, 256), has_zero_point=True)
    specs = jax.tree.map(lambda _: P(None, "x"), w)
    found = jax.jit(mapped(USES["dequantize"], (specs,), P(None, "x")))(w)
    np.testing.assert_array_equal(found, w.dequantize())


def test_arrays_of_any_size_have_one_structure():
    first, second = ones((128, 256)), ones((128, 200))
    joined = jax.tree.map(lambda *own: jnp.concatenate(own, 1), first, second)
    expected = jnp.concatenate([first.dequantize(), second.dequantize()], 1)
    np.testing.assert_array_equal(pickle.loads(pickle.dumps(joined)).dequantize(), expected)


@pytest.mark.parametrize("kind", [AxisType.Explicit, AxisType.Auto], ids=["explicit", "auto"])
@pytest.mark.parametrize("axis", [0, 1])
@pytest.mark.parametrize("use", ["dequantize", "b", "transposed", "ragged"])
@pytest.mark.sweep
def test_other_mesh_axes_may_cut_through_blocks(emulator, kind, axis, use):
    w = ones([(448, 128), (128, 448)][axis], has_zero_point=bool(axis))
    expected = USES[use](w)
    with jax.set_mesh(mesh_of(kind)):
        found = jax.jit(USES[use])(jax.device_put(w, P(*[None] * axis, "x")))
    np.testing.assert_array_equal(found, expected)
