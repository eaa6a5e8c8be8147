"""FP8, gpt-oss's MXFP4 and ModelOpt's NVFP4, whose values are floats, as `[N, K]`."""

from jax_cutlass._base.dtypes import UINT8
from jax_cutlass._checkpoints.folder import FLOATS, Settings, Tensors
from jax_cutlass._checkpoints.layers import FLOAT8S, SCALES, Layers, as_float4, layer_of
from jax_cutlass._quantized import QuantizedArray

_MODELOPT_ALGORITHMS = ("NVFP4", "W4A16_NVFP4", "FP8", "FP8_PER_CHANNEL_PER_TOKEN")


def read_fp8(settings: Settings, tensors: Tensors) -> Layers:
    block = settings.sizes("weight_block_size", 2)
    # Despite its name, this scale multiplies too. Stacked experts have no ".weight".
    for name in tensors.layers(["_scale_inv"], [""]):
        yield name, _float8(tensors, name, f"{name}_scale_inv", block)
    for layer in tensors.layers([".weight_scale"], [".weight"]):
        yield f"{layer}.weight", _float8(tensors, f"{layer}.weight", f"{layer}.weight_scale", block)


def _float8(
    tensors: Tensors, name: str, scale_name: str, block: tuple[int, ...] | None
) -> QuantizedArray:
    values, scale = tensors.take(name, FLOAT8S), tensors.take(scale_name, SCALES)
    if block is None and values.ndim >= 2:
        *batch, n, k = values.shape
        has_channels = scale.shape in [(*batch, n), (*batch, n, 1)]
        block = 1 if has_channels else n, k
        scale = scale.reshape(*batch, n, 1) if has_channels else scale
    return layer_of(name, values, scale, block)


def read_mxfp4(settings: Settings, tensors: Tensors) -> Layers:
    for name in tensors.layers(["_blocks", "_scales"], ["_blocks", "_scales"]):
        blocks = tensors.take(f"{name}_blocks", ["uint8"], [None, None, None, 16])
        scale = tensors.take(f"{name}_scales", ["uint8", "float8_e8m0fnu"], blocks.shape[:-1])
        values = as_float4(blocks.reshape(*blocks.shape[:2], -1))
        # The unquantised model has its experts as [experts, K, N].
        yield name, layer_of(name, values, scale, (1, 32)).mT


def read_modelopt(settings: Settings, tensors: Tensors) -> Layers:
    if settings.get("quant_algo", str, None) == "MIXED_PRECISION":
        listed = settings.part("quantized_layers")
        for layer in listed.fields:
            listed.part(layer).choice("quant_algo", _MODELOPT_ALGORITHMS)
    else:
        # A model of which only the cache of keys and values is quantised names none.
        settings.choice("quant_algo", _MODELOPT_ALGORITHMS, "FP8")
    for layer in tensors.layers([".weight_scale", ".weight_scale_2"], [".weight", ".weight_scale"]):
        name = f"{layer}.weight"
        if tensors.dtype(name) != UINT8:
            yield name, _float8(tensors, name, f"{name}_scale", None)
            continue
        tensor_scale = tensors.take(f"{name}_scale_2", FLOATS)
        scale = tensors.take(f"{name}_scale", ["float8_e4m3fn"])
        values = as_float4(tensors.take(name, shape=[None, None]))
        block = 1, settings.get("group_size", int, 16)
        yield name, layer_of(name, values, scale, block, tensor_scale=tensor_scale)
