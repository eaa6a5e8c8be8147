"""`load_checkpoint`: a Hugging Face folder as arrays, with its quantised layers as stored."""

import os
from collections.abc import Callable
from pathlib import Path

import jax
import jax.numpy as jnp

from jax_cutlass._base.dtypes import is_float
from jax_cutlass._checkpoints.bitsandbytes import read_bitsandbytes
from jax_cutlass._checkpoints.compressed_tensors import read_compressed_tensors
from jax_cutlass._checkpoints.folder import Settings, Tensors
from jax_cutlass._checkpoints.gptq import read_awq, read_gptq
from jax_cutlass._checkpoints.layers import Layers
from jax_cutlass._checkpoints.narrow_floats import read_fp8, read_modelopt, read_mxfp4
from jax_cutlass._quantized import QuantizedArray

_READERS: dict[str, Callable[[Settings, Tensors], Layers]] = {
    "gptq": read_gptq,
    "awq": read_awq,
    "fp8": read_fp8,
    "fbgemm_fp8": read_fp8,
    "compressed-tensors": read_compressed_tensors,
    "mxfp4": read_mxfp4,
    "modelopt": read_modelopt,
    "bitsandbytes": read_bitsandbytes,
}
# The endings of tensors without which some weight would have a wrong value.
_PARTS_OF_WEIGHTS = (
    *(".qweight", ".qzeros", "_blocks", ".blocks", ".absmax", "_absmax", ".pre_quant_scale"),
    *("weight_packed", "weight_scale", "weight_scale_inv", "weight_scale_2", "weight_g_idx"),
)


def load_checkpoint(folder: str | os.PathLike[str]) -> dict[str, jax.Array | QuantizedArray]:
    """Reads a folder that has `config.json` and one or several safetensors files.

    Each quantised layer comes back as a `QuantizedArray`, with the name and shape that it has in
    the unquantised model. Other tensors come back as they are. Nothing in the folder is run.

        weights = load_checkpoint("Qwen3-8B-AWQ")
        y = x @ weights["model.layers.0.mlp.up_proj.weight"].T

    It reads GPTQ, AWQ, FP8, compressed-tensors, MXFP4, NVFP4 and bitsandbytes' 4-bit formats, and
    needs the safetensors package.

    Raises:
        FileNotFoundError: A file is missing.
        ValueError: The method is another one, a tensor is missing, or a file is damaged.
    """
    path = Path(folder).expanduser()
    if not (path / "config.json").is_file():
        raise FileNotFoundError(
            f"{path} is not a folder with a config.json. Pass the folder of a downloaded model, "
            "such as huggingface_hub.snapshot_download returns."
        )
    settings = _quantization_settings(path)
    method = settings.choice("quant_method", list(_READERS)) if settings.fields else None
    tensors, loaded = Tensors(path), dict[str, jax.Array | QuantizedArray]()
    # Each tensor is waited for, so that its bytes are freed before the next is read.
    for name, layer in _READERS[method](settings, tensors) if method else ():
        loaded[name] = jax.block_until_ready(layer)
    for name in tensors.names:
        _check_is_plain(name, tensors, method, name in loaded)
    for name in tensors.names:
        loaded[name] = jnp.asarray(tensors.take(name)).block_until_ready()
    return dict(sorted(loaded.items()))


def _quantization_settings(folder: Path) -> Settings:
    """They are empty for a model that is not quantised."""
    config = Settings.of_file(folder / "config.json")
    for own in (config, config.part("text_config")):
        for name in ("quantization_config", "compression_config"):
            if (found := own.part(name)).fields:
                return found
    # Earlier versions of AutoGPTQ and ModelOpt write a file of their own.
    if (path := folder / "quantize_config.json").exists():
        found = Settings.of_file(path)
        return Settings({"quant_method": "gptq"} | found.fields, found.source)
    if (path := folder / "hf_quant_config.json").exists():
        found = Settings.of_file(path).part("quantization")
        return Settings({"quant_method": "modelopt"} | found.fields, found.source)
    return found


def _check_is_plain(name: str, tensors: Tensors, method: str | None, is_loaded: bool) -> None:
    """Refuses a tensor that is left over from a quantised layer."""
    if is_loaded:
        raise ValueError(f"{name} is stored both quantised and as a tensor of that name.")
    if name.endswith(_PARTS_OF_WEIGHTS):
        cause = f"the method {method} has no such tensor" if method else "it names no method"
        raise ValueError(
            f"{name} belongs to a quantised layer, but does not fit the quantization_config in "
            f"config.json: {cause}."
        )
    dtype = tensors.dtype(name)
    if method and name.endswith(".weight") and (dtype.itemsize == 1 or not is_float(dtype)):
        scale = name + {"bitsandbytes": ".absmax", "fp8": "_scale_inv"}.get(method, "_scale")
        raise ValueError(f"{name} is {dtype}, but the checkpoint lacks the tensor {scale}.")
