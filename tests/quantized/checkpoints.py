"""Writes checkpoints whose layer `LAYER` is packed an element at a time, and says what it means."""

import json
import struct
from dataclasses import dataclass, replace

import jax.numpy as jnp
import numpy as np

from tests.kernels.harness import E4M3, integers
from tests.quantized.formats import exact

LAYER = "model.layers.0.mlp.up_proj"
K, N = 64, 24
FLOAT4 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
_NAMES = {"bfloat16": "BF16", E4M3: "F8_E4M3", "bool": "BOOL"}


def write_safetensors(path, tensors):
    header, size = {}, 0
    for name, array in tensors.items():
        dtype = _NAMES.get(array.dtype.name) or f"{array.dtype.kind.upper()}{8 * array.itemsize}"
        offsets = [size, size := size + array.nbytes]
        header[name] = {"dtype": dtype, "shape": array.shape, "data_offsets": offsets}
    text = json.dumps(dict(sorted(header.items()))).encode()
    data = b"".join(array.tobytes() for array in tensors.values())
    path.write_bytes(struct.pack("<Q", len(text)) + text + data)


@dataclass(frozen=True)
class Checkpoint:
    settings: dict
    # By what follows `LAYER` in their names.
    parts: dict
    meant: np.ndarray
    ending: str = ".weight"

    def changed(self, parts=(), **settings):
        """A part of None is left out."""
        parts = {name: own for name, own in (self.parts | dict(parts)).items() if own is not None}
        return replace(self, settings=self.settings | settings, parts=parts)

    def write(self, folder):
        (folder / "config.json").write_text(json.dumps({"quantization_config": self.settings}))
        tensors = {LAYER + ending: np.asarray(part) for ending, part in self.parts.items()}
        write_safetensors(folder / "model.safetensors", tensors)
        return folder


def packed(codes, width=4, order=None, dtype=np.uint32):
    """Along rows. `order` says which of a word's codes comes in each place, from the lowest."""
    order = order or range(8 * np.dtype(dtype).itemsize // width)
    words = np.zeros((len(codes), -(-codes.shape[1] // len(order))), dtype)
    for row, word in np.ndindex(words.shape):
        own = [*codes[row, len(order) * word :], *[0] * len(order)]
        words[row, word] = sum(int(own[at]) << width * place for place, at in enumerate(order))
    return words.view(np.int32) if dtype == np.uint32 else words


def codes_of(shape, width=4, seed=0):
    return np.random.default_rng(seed).integers(0, 2**width, shape)


def scales_of(shape, dtype="float16"):
    return (2.0 ** integers(shape, "int8", 1, 2)).astype(jnp.dtype(dtype))


def spread(scale, *block, shape=(N, K)):
    return np.kron(exact(scale), np.ones(block))[: shape[0], : shape[1]]


def _groups(size, is_scrambled):
    groups = np.arange(K, dtype=np.int32) // (K if size < 0 else size)
    return np.random.default_rng(1).permutation(groups) if is_scrambled else groups


def gptq(bits=4, size=32, *, is_scrambled=False, version=1, zeros=None):
    groups = _groups(size, is_scrambled)
    codes, scale = codes_of((K, N), bits), scales_of((groups.max() + 1, N))
    zeros = codes_of(scale.shape, bits, 1) if zeros is None else np.resize(zeros, scale.shape)
    ones = packed(np.ones((1, 32 // bits)), bits) * (version == 1)
    parts = {".qweight": packed(codes.T, bits).T, ".qzeros": packed(zeros, bits) - ones}
    settings = {"quant_method": "gptq", "bits": bits, "group_size": size, "desc_act": is_scrambled}
    settings |= {"checkpoint_format": "gptq_v2"} if version == 2 else {}
    meant = (codes - zeros[groups]) * exact(scale)[groups]
    return Checkpoint(settings, parts | {".scales": scale, ".g_idx": groups}, meant.T)


def awq():
    codes, zeros, scale = codes_of((K, N)), codes_of((2, N), seed=1), scales_of((2, N))
    words = (packed(own, order=(0, 2, 4, 6, 1, 3, 5, 7)) for own in (codes, zeros))
    parts = dict(zip([".qweight", ".qzeros", ".scales"], [*words, scale], strict=True))
    settings = {"quant_method": "awq", "bits": 4, "group_size": 32, "version": "GEMM"}
    return Checkpoint(settings, parts, (codes - zeros.repeat(32, 0)).T * spread(scale.T, 1, 32))


def fp8(block, shape, ending=".weight_scale", **settings):
    values, scale = integers((N, K), E4M3), scales_of(shape or (1,), "float32").reshape(shape)
    meant = exact(values) * spread(scale.reshape(-(-N // block[0]), -1), *block)
    return Checkpoint({"quant_method": "fp8"} | settings, {".weight": values, ending: scale}, meant)


def gpt_oss():
    codes, exponents = codes_of((2 * N, K)), 125 + codes_of((2, N, 2), 2).astype(np.uint8)
    meant = FLOAT4[codes].reshape(2, N, K) * 2.0 ** (exact(exponents) - 127).repeat(32, -1)
    parts = {"_blocks": packed(codes, dtype=np.uint8).reshape(2, N, 2, 16), "_scales": exponents}
    return Checkpoint({"quant_method": "mxfp4"}, parts, meant.mT, ending="")


def modelopt_nvfp4():
    codes, scale = codes_of((N, K)), scales_of((N, 4), E4M3)
    parts = {".weight": packed(codes, dtype=np.uint8), ".weight_scale": scale}
    settings = {"quant_method": "modelopt", "quant_algo": "NVFP4"}
    meant = FLOAT4[codes] * spread(scale, 1, 16) * 4
    return Checkpoint(settings, parts | {".weight_scale_2": np.float32(4)}, meant)


def _compressed(layout, parts, meant, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    settings = {"quant_method": "compressed-tensors", "format": layout, "config_groups": groups}
    return Checkpoint(settings, parts, meant)


def compressed_integers(bits=4, *, is_symmetric=True, is_scrambled=False):
    groups, half = _groups(32, is_scrambled), 2 ** (bits - 1)
    codes, scale = codes_of((N, K), bits), scales_of((N, 2), "bfloat16")
    zeros = np.full((N, 2), half) if is_symmetric else codes_of((N, 2), bits, 1)
    parts = {".weight_packed": packed(codes, bits), ".weight_scale": scale}
    parts |= {".weight_shape": np.array([N, K])}
    parts |= {} if is_symmetric else {".weight_zero_point": packed(zeros.T, bits).T}
    parts |= {".weight_g_idx": groups} if is_scrambled else {}
    meant = (codes - zeros[:, groups]) * exact(scale)[:, groups]
    weights = {"num_bits": bits, "strategy": "group", "group_size": 32, "symmetric": is_symmetric}
    return _compressed("pack-quantized", parts, meant, **weights)


def compressed_bytes(dtype, block, **weights):
    values, scale = integers((N, K), dtype), scales_of((-(-N // block[0]), -(-K // block[1])))
    parts, meant = (
        {".weight": values, ".weight_scale": scale},
        exact(values) * spread(scale, *block),
    )
    return _compressed("naive-quantized", parts, meant, num_bits=8, **weights)


def compressed_nvfp4():
    like = modelopt_nvfp4()
    parts = {".weight_packed": like.parts[".weight"], ".weight_scale": like.parts[".weight_scale"]}
    parts |= {".weight_global_scale": np.float32([0.25])}
    weights = {"num_bits": 4, "strategy": "tensor_group", "group_size": 16}
    return _compressed("nvfp4-pack-quantized", parts, like.meant, **weights)


def compressed_mxfp4():
    like = gpt_oss()
    parts = {".weight_packed": like.parts["_blocks"][0].reshape(N, -1)}
    parts |= {".weight_scale": like.parts["_scales"][0]}
    weights = {"num_bits": 4, "strategy": "group", "group_size": 32}
    return _compressed("mxfp4-pack-quantized", parts, like.meant[0].T, **weights)


def nf4(shape=(N, K), *, is_nested=False, codes=None, absmax=None):
    size, codebook = shape[0] * shape[1], np.arange(-7, 9, dtype=np.float32) / 8
    codes = codes_of((1, size)) if codes is None else np.full((1, size), codes)
    count = -(-size // 64)
    absmax = scales_of((count,), "float32") if absmax is None else np.full(count, absmax, "float32")
    state, parts = {"blocksize": 64, "shape": shape}, {".weight.absmax": absmax}
    if is_nested:
        small, table = codes_of(count, 3).astype(np.uint8), np.arange(256, dtype=np.float32) / 4
        outer = scales_of((-(-count // 16),), "float32")
        absmax = table[small] * outer.repeat(16)[:count] + 0.5
        state |= {"nested_blocksize": 16, "nested_offset": 0.5}
        parts = {".weight.absmax": small, ".weight.nested_absmax": outer}
        parts |= {".weight.nested_quant_map": table}
    parts |= {
        ".weight": packed(codes, order=(1, 0), dtype=np.uint8).T,
        ".weight.quant_map": codebook,
        ".weight.quant_state.bitsandbytes__nf4": np.frombuffer(
            json.dumps(state).encode(), np.uint8
        ),
    }
    meant = (codebook[codes[0]] * exact(absmax).repeat(64)[:size]).reshape(shape)
    return Checkpoint({"quant_method": "bitsandbytes", "bnb_4bit_quant_type": "nf4"}, parts, meant)
