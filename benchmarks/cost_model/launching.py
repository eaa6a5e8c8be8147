"""Starts a recipe's kernels through the CUDA driver, so that timing one needs no XLA program."""

import ctypes
import functools
import struct
from collections.abc import Callable, Sequence
from typing import Any

from cuda.bindings import driver

from jax_cutlass._base.integers import round_up
from jax_cutlass._kernels.parameter import TENSOR_MAP_WORDS, Counter, Field, Pointer, TensorMap
from jax_cutlass._kernels.plan import Launch

_MAP_BYTES = 8 * TENSOR_MAP_WORDS


def checked(outcome: Sequence[Any]) -> Any:
    status, *values = outcome
    if status != driver.CUresult.CUDA_SUCCESS:
        raise RuntimeError(f"The NVIDIA driver returned {status.name}.")
    return values[0] if values else None


@functools.cache
def _function(cubin: bytes, name: str, shared_bytes: int) -> Any:
    module = checked(driver.cuModuleLoadData(cubin))
    function = checked(driver.cuModuleGetFunction(module, name.encode()))
    limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
    checked(driver.cuFuncSetAttribute(function, limit, shared_bytes))
    return function


@functools.lru_cache(maxsize=4096)
def _encoded(tensor: TensorMap, address: int) -> bytes:
    """As cuda/ffi/launcher.cc encodes it."""
    element = "TFLOAT32" if tensor.rounds_to_tf32 else f"UINT{8 * tensor.element_bytes}"
    line = tensor.box[0] * tensor.element_bytes
    swizzle = "NONE" if line == 16 else f"{line}B"
    storage = ctypes.create_string_buffer(2 * _MAP_BYTES)
    # The driver needs an aligned map, and the one that cuda.bindings allocates is not.
    place = round_up(ctypes.addressof(storage), _MAP_BYTES)
    status = ctypes.CDLL("libcuda.so.1").cuTensorMapEncodeTiled(
        ctypes.c_void_p(place),
        int(getattr(driver.CUtensorMapDataType, f"CU_TENSOR_MAP_DATA_TYPE_{element}")),
        3,
        ctypes.c_void_p(address),
        (ctypes.c_uint64 * 3)(*tensor.sizes),
        (ctypes.c_uint64 * 2)(*tensor.stride_bytes),
        (ctypes.c_uint32 * 3)(*tensor.box, 1),
        (ctypes.c_uint32 * 3)(1, 1, 1),
        int(driver.CUtensorMapInterleave.CU_TENSOR_MAP_INTERLEAVE_NONE),
        int(getattr(driver.CUtensorMapSwizzle, f"CU_TENSOR_MAP_SWIZZLE_{swizzle}")),
        int(driver.CUtensorMapL2promotion.CU_TENSOR_MAP_L2_PROMOTION_L2_128B),
        int(driver.CUtensorMapFloatOOBfill.CU_TENSOR_MAP_FLOAT_OOB_FILL_NONE),
    )
    checked([driver.CUresult(status)])
    return ctypes.string_at(place, _MAP_BYTES)


@functools.cache
def _counter() -> int:
    """One serves all kernels, as they run on one stream."""
    address = checked(driver.cuMemAlloc(4))
    checked(driver.cuMemsetD32(address, 0, 1))
    return int(address)


def _packed(field: Field, buffers: Sequence[int]) -> bytes:
    if isinstance(field, Counter):
        return struct.pack("<q", _counter())
    if isinstance(field, TensorMap):
        return _encoded(field, buffers[field.buffer])
    return struct.pack("<q", buffers[field.buffer] if isinstance(field, Pointer) else field)


def starter(launch: Launch, cubin: bytes, buffers: Sequence[int]) -> Callable[[], None]:
    """A function that queues the launch on the default stream. `buffers` are device addresses."""
    function = _function(cubin, launch.source.kernel_name, launch.shared_bytes)
    parameter = ctypes.create_string_buffer(b"".join(_packed(f, buffers) for f in launch.fields))
    # The cast keeps the parameter alive for as long as this array is.
    pointers = (ctypes.c_void_p * 1)(ctypes.cast(parameter, ctypes.c_void_p))
    config = driver.CUlaunchConfig()
    config.gridDimX, config.gridDimY, config.gridDimZ = launch.blocks, 1, 1
    config.blockDimX, config.blockDimY, config.blockDimZ = launch.threads, 1, 1
    config.sharedMemBytes = launch.shared_bytes
    if launch.cluster > 1:
        attribute = driver.CUlaunchAttribute()
        attribute.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
        size = attribute.value.clusterDim
        size.x, size.y, size.z = launch.cluster, 1, 1
        config.attrs, config.numAttrs = [attribute], 1

    def start() -> None:
        checked(driver.cuLaunchKernelEx(config, function, ctypes.addressof(pointers), 0))

    return start
