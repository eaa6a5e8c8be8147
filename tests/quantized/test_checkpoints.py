"""`load_checkpoint` on every layout, and on folders that are damaged or of another kind."""

import json
import sys
import tracemalloc

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P

from jax_cutlass import QuantizedArray, cutlass_gemm, dot_general, explain, load_checkpoint
from tests.kernels.harness import E4M3, assert_matches, integers
from tests.primitive.meshes import make_mesh
from tests.quantized import checkpoints as made
from tests.quantized.checkpoints import LAYER, K, N, write_safetensors
from tests.quantized.formats import exact

pytest.importorskip("safetensors")

LAYOUTS = {
    "GPTQ": made.gptq(),
    "GPTQ, one group": made.gptq(size=-1),
    "GPTQ, a partial group": made.gptq(size=48),
    "GPTQ, no g_idx": made.gptq().changed({".g_idx": None}),
    "GPTQ, 8 bits": made.gptq(8),
    "GPTQ, a layer with its own width": made.gptq(8).changed(bits=4, group_size=128),
    "GPTQ, version 2 with act-order": made.gptq(is_scrambled=True, version=2),
    "AWQ": made.awq(),
    "FP8, partial blocks": made.fp8(
        (16, 48), (2, 2), ".weight_scale_inv", weight_block_size=[16, 48]
    ),
    "FP8, channels": made.fp8((1, K), (N,)),
    "FP8, one scale": made.fp8((N, K), ()),
    "ModelOpt's FP8": made.fp8((N, K), (), quant_method="modelopt", quant_algo="FP8"),
    "ModelOpt's NVFP4": made.modelopt_nvfp4(),
    "gpt-oss": made.gpt_oss(),
    "compressed int4": made.compressed_integers(),
    "compressed int4, act-order": made.compressed_integers(is_symmetric=False, is_scrambled=True),
    "compressed int8, packed": made.compressed_integers(8, is_symmetric=False),
    "compressed int8": made.compressed_bytes("int8", (1, K), strategy="channel"),
    "compressed FP8": made.compressed_bytes(
        E4M3, (16, 48), strategy="block", block_structure=[16, 48]
    ),
    "compressed NVFP4": made.compressed_nvfp4(),
    "compressed MXFP4": made.compressed_mxfp4(),
    "NF4": made.nf4(),
    "NF4, nested": made.nf4(is_nested=True),
    "NF4, blocks that cross rows": made.nf4((6, 48)),
    "NF4, an odd size": made.nf4((5, 13)),
}


def loaded(checkpoint, folder):
    weights = load_checkpoint(checkpoint.write(folder))
    assert list(weights) == [LAYER + checkpoint.ending]
    return weights[LAYER + checkpoint.ending]


@pytest.mark.parametrize("name", LAYOUTS)
@pytest.mark.every_jax
def test_layouts(name, tmp_path):
    w, meant = loaded(LAYOUTS[name], tmp_path), LAYOUTS[name].meant
    assert isinstance(w, QuantizedArray) and w.shape == meant.shape
    np.testing.assert_array_equal(w.dequantize("float32"), meant)
    x = integers((3, meant.shape[-1]), "float32")
    np.testing.assert_array_equal(cutlass_gemm(x, w.mT, precision="highest"), x @ meant.mT)


@pytest.mark.parametrize(
    "zeros", [[0, 8, 8, 8, 8, 8, 8, 8], [0] * 8, [3, 0, 1, 1, 0, 15, 8, 0], [15] * 8], ids=str
)
def test_a_zero_point_of_0_borrows_in_version_1(zeros, tmp_path):
    w = loaded(made.gptq(zeros=zeros), tmp_path)
    np.testing.assert_array_equal(exact(w.zero_point.T), np.resize(zeros, (2, N)))


@pytest.mark.parametrize("shape", [(1, 65), (65, 1), (5, 13)])
def test_nf4_of_65_values_in_blocks_of_64(shape, tmp_path):
    w = loaded(made.nf4(shape, codes=15, absmax=0.5), tmp_path)
    np.testing.assert_array_equal(w.dequantize("float32"), np.full(shape, 0.5))


SCRAMBLED = made.gptq(is_scrambled=True)


def test_act_order_travels_with_the_array(kernels, tmp_path):
    w, meant = loaded(SCRAMBLED, tmp_path), SCRAMBLED.meant
    x, y = integers((3, K), "float32"), integers((3, N), "float32")

    def products(x, w):
        stack = jax.tree.map(lambda own: jnp.stack([own, own]), w)
        return {
            "right": x @ w.T,
            "left": w @ x.T,
            "along N": y @ w,
            "dot_general": dot_general(x, w, (((1,), (1,)), ((), ()))),
            "as a batch axis": dot_general(x, w, (((), ()), ((1,), (1,)))),
            "a pair": cutlass_gemm(x, (w.T, w.T), epilogue=jnp.add),
            "a stack": x @ stack.mT,
            "scanned": jax.lax.map(lambda own: x @ own.T, stack),
            "gradient": jax.grad(lambda x: (x @ w.T * y).sum())(x),
        }

    z = x @ meant.T
    expected = {"right": z, "left": z.T, "along N": y @ meant, "dot_general": z, "a pair": 2 * z}
    expected |= {"a stack": np.stack([z, z]), "scanned": np.stack([z, z]), "gradient": y @ meant}
    expected["as a batch axis"] = np.einsum("mk,nk->kmn", x, meant)
    assert_matches(jax.device_get(jax.jit(products)(x, w)), expected)
    assert explain(lambda x, w: x @ w.T, x, w)[0].operand_dtypes == ("float32", "uint4")


def test_act_order_on_a_mesh(emulator, tmp_path):
    w, x = loaded(SCRAMBLED, tmp_path).T, integers((4, K), "float32")
    with jax.set_mesh(make_mesh(AxisType.Explicit)):
        found = jax.jit(cutlass_gemm)(jax.device_put(x, P("data", "model")), w)
        assert_matches(jax.device_get(found), x @ SCRAMBLED.meant.T)
        specs = P(None, "data"), P("data")
        divided = jax.shard_map(lambda x, w: x @ w, in_specs=specs, out_specs=P("data"))
        with pytest.raises(ValueError, match="its act-order permutes 64"):
            divided(*jax.device_put((x, w), specs))


OTHERS = {
    "norm.weight": integers((8,), "bfloat16"),
    "rotary": integers((2, 3), E4M3),
    "mask": np.array([True, False]),
    "step": np.array(7, np.int32),
    "nothing": np.zeros((0, 4), np.float16),
    "bias": integers((5,), "float32"),
}


def write_shards(folder, has_index=True):
    """One layer's parts lie in both files."""
    tensors = OTHERS | {LAYER + ending: part for ending, part in made.awq().parts.items()}
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    places = {name: names[number % 2] for number, name in enumerate(tensors)}
    for file in names:
        write_safetensors(
            folder / file, {x: own for x, own in tensors.items() if places[x] == file}
        )
    (folder / "config.json").write_text(json.dumps({"quantization_config": made.awq().settings}))
    if has_index:
        (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
    return [folder / name for name in names]


@pytest.mark.parametrize("has_index", [True, False])
def test_shards_and_other_tensors(has_index, tmp_path):
    files = write_shards(tmp_path, has_index)
    weights = load_checkpoint(str(tmp_path))
    np.testing.assert_array_equal(exact(weights.pop(f"{LAYER}.weight")), made.awq().meant)
    assert {name: own.dtype for name, own in weights.items()} == jax.tree.map(
        jnp.result_type, OTHERS
    )
    assert_matches(jax.device_get(weights), OTHERS)
    files[1].unlink()
    with pytest.raises(
        FileNotFoundError, match=r"lacks the file model-00002-of-00002\.safetensors"
    ):
        load_checkpoint(tmp_path)


@pytest.mark.parametrize(
    ("checkpoint", "file", "wrap"),
    [
        (made.gptq(), "quantize_config.json", lambda settings: settings),
        (made.modelopt_nvfp4(), "hf_quant_config.json", lambda own: {"quantization": own}),
    ],
)
def test_settings_in_a_file_of_their_own(checkpoint, file, wrap, tmp_path):
    checkpoint.write(tmp_path)
    settings = {name: own for name, own in checkpoint.settings.items() if name != "quant_method"}
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(ValueError, match=r"belongs to a quantised layer.*it names no method"):
        load_checkpoint(tmp_path)
    (tmp_path / file).write_text(json.dumps(wrap(settings)), encoding="utf-8-sig")
    np.testing.assert_array_equal(exact(*load_checkpoint(tmp_path).values()), checkpoint.meant)


# Without these, what remains is a valid checkpoint too.
OPTIONAL = {".g_idx", ".weight_g_idx"}


@pytest.mark.parametrize("name", LAYOUTS)
def test_a_missing_tensor_is_named(name, tmp_path):
    checkpoint = LAYOUTS[name]
    for ending in checkpoint.parts.keys() - OPTIONAL:
        with pytest.raises(ValueError, match=f"lacks the tensor {LAYER}{ending}"):
            load_checkpoint(checkpoint.changed({ending: None}).write(tmp_path))


@pytest.mark.parametrize(
    ("checkpoint", "message"),
    [
        (
            made.gptq().changed(quant_method="hqq"),
            "quant_method is 'hqq'.*reads only 'gptq', 'awq'",
        ),
        (made.gptq().changed(bits=3), "bits is 3"),
        (made.gptq().changed(bits="4"), "bits is '4'.*must be int"),
        (made.gptq().changed(checkpoint_format="marlin"), "checkpoint_format is 'marlin'"),
        (SCRAMBLED.changed({".g_idx": None}), f"lacks the tensor {LAYER}.g_idx"),
        (SCRAMBLED.changed({".g_idx": np.arange(K) % 3}), "does not make groups"),
        (
            made.gptq().changed({".scales": np.ones((2, 8), "f")}),
            r"\[2, 8\], but must have \[any, 24",
        ),
        (made.awq().changed(version="gemv"), "version is 'gemv'"),
        (made.awq().changed(group_size=16), r"scales has shape \[2, 24\], but must have \[4, 24\]"),
        (made.awq().changed({".qweight": np.ones((K, 3), "f")}), "is float32, but must be int32"),
        (made.awq().changed(quant_method="fp8"), "the method fp8 has no such tensor"),
        (made.fp8((16, 48), (2, 2)), f"The tensors of {LAYER}.weight do not fit together"),
        (made.modelopt_nvfp4().changed(quant_algo="W4A8_AWQ"), "quant_algo is 'W4A8_AWQ'"),
        (made.modelopt_nvfp4().changed({".pre_quant_scale": np.ones(K, "f")}), "pre_quant_scale"),
        (made.compressed_integers().changed(format="marlin-24"), "format is 'marlin-24'"),
        (
            made.compressed_integers().changed(sparsity_config={"format": "sparse-bitmask"}),
            "sparse",
        ),
        (made.compressed_integers().changed(transform_config={"config_groups": {}}), "transform"),
        (made.compressed_bytes("int8", (1, 16), strategy="channel"), "fit none of the schemes"),
        (made.nf4().changed(load_in_8bit=True), "load_in_8bit is True"),
        (made.nf4().changed({".weight": np.ones((9, 1), "uint8")}), "must hold 24x64 4-bit codes"),
    ],
    ids=lambda own: own if isinstance(own, str) else "",
)
def test_what_it_cannot_read_is_named(checkpoint, message, tmp_path):
    with pytest.raises(ValueError, match=message):
        load_checkpoint(checkpoint.write(tmp_path))


@pytest.mark.parametrize("size", [0, 20, -1])
def test_a_cut_file_is_named(size, tmp_path):
    _, second = write_shards(tmp_path)
    second.write_bytes(second.read_bytes()[:size])
    with pytest.raises(ValueError, match=f"{second.name} is cut short"):
        load_checkpoint(tmp_path)


def test_a_folder_that_is_no_checkpoint(tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"is not a folder with a config\.json"):
        load_checkpoint(tmp_path / "organisation/model")
    (tmp_path / "config.json").write_text("{")
    with pytest.raises(ValueError, match=r"config\.json is not valid JSON"):
        load_checkpoint(tmp_path)
    (tmp_path / "config.json").write_text("{}")
    with pytest.raises(FileNotFoundError, match="has no safetensors file"):
        load_checkpoint(tmp_path)
    index = {"weight_map": {"bias": "../model.safetensors"}}
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps(index))
    with pytest.raises(ValueError, match="which is not in its folder"):
        load_checkpoint(tmp_path)
    monkeypatch.setitem(sys.modules, "safetensors", None)
    with pytest.raises(ImportError, match="pip install safetensors"):
        load_checkpoint(made.awq().write(tmp_path))


def test_the_host_holds_few_tensors_at_a_time(tmp_path):
    """NumPy reports its memory to tracemalloc, and XLA, which holds the results, does not."""
    blocks, scales = np.ones((2, 512, 32, 16), np.uint8), np.ones((2, 512, 32), np.uint8)
    parts = {f"{i}_blocks": blocks for i in range(16)} | {f"{i}_scales": scales for i in range(16)}
    load_checkpoint(made.Checkpoint({"quant_method": "mxfp4"}, parts, None).write(tmp_path))
    tracemalloc.start()
    try:
        assert len(load_checkpoint(tmp_path)) == 16
        assert tracemalloc.get_traced_memory()[1] < 16 * scales.nbytes + 3 * blocks.nbytes
    finally:
        tracemalloc.stop()
