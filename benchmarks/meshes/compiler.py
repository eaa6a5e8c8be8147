"""Compiles for H100s with XLA's real GPU pipeline, which needs no GPU."""

import contextlib
import functools
import importlib.util
import math
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any
from unittest import mock

import jax
import numpy as np
from jax.experimental import topologies
from jax.sharding import AxisType, Mesh

from jax_cutlass._kernels.device import H100
from jax_cutlass._runtime import target
from jax_cutlass._runtime.devices import ARCH_VARIABLE, attached_device

_DESCRIPTION = {
    "core_count": H100.multiprocessors,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "l2_cache_size": H100.l2_bytes,
    "memory_bandwidth": int(H100.memory_bytes_per_second),
    "device_memory_size": 80 << 30,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": H100.shared_bytes,
    "shared_memory_per_core": H100.shared_bytes + 1024,
    "block_dim_limit_x": 2**31 - 1,
    "block_dim_limit_y": 2**16 - 1,
    "block_dim_limit_z": 2**16 - 1,
    "cuda_compute_capability": "{ major: 9 feature_extension: ACCELERATED_FEATURES }",
}


@functools.cache
def h100s(count: int) -> list[Any]:
    """Returns devices that programs can be compiled for, but cannot run on."""
    jax.devices()
    fields = " ".join(f"{key}: {value}" for key, value in _DESCRIPTION.items())
    config = f'platform_name: "CUDA" gpu_device_info {{ {fields} }}'
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=shape
    ).devices


def mesh_of_h100s(sizes: Mapping[str, int], kind: AxisType) -> Mesh:
    devices = np.reshape(h100s(math.prod(sizes.values())), list(sizes.values()))
    return Mesh(devices, tuple(sizes), (kind,) * len(sizes))


def _toolkit() -> dict[str, Any]:
    """Beside a GPU, JAX has found its assembler. Without one, it is in NVIDIA's wheel."""
    if attached_device():
        return {}
    package: Any = importlib.util.find_spec("nvidia")
    (folder,) = package.submodule_search_locations
    return {"xla_gpu_cuda_data_dir": str(Path(folder, "cu13"))}


def compile_placed(
    function: Callable[..., Any], arguments: Any, mesh: Mesh | None, **options: Any
) -> jax.stages.Compiled:
    """Compiles for arguments that are sharded over `h100s`. Our own kernels are not compiled."""
    with (
        jax.sharding.use_abstract_mesh(mesh.abstract_mesh) if mesh else contextlib.nullcontext(),
        mock.patch.dict("os.environ", {ARCH_VARIABLE: "sm_90"}),
        mock.patch.object(target, "cubin_for", lambda source, _: source.kernel_name.encode()),
    ):
        traced = jax.jit(lambda *values: function(*values), **options).trace(*arguments)
        lowered = traced.lower(lowering_platforms=("cuda",))
        return lowered.compile(_toolkit())
