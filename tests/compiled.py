"""Compiles for an H100 with XLA's real GPU pipeline, which needs no GPU, and reads the result."""

import contextlib
import functools
import importlib.util
import math
import re
from dataclasses import dataclass
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pytest
from jax.experimental import topologies

from jax_cutlass._base.compat.lowering import PASSES_SLICES_IN_PLACE
from jax_cutlass._kernels.device import H100
from jax_cutlass._runtime import target
from jax_cutlass._runtime.devices import attached_device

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
_INSTRUCTION = re.compile(
    r"^ +(?:ROOT )?%(\S+) = (\(.*?\)|\S+) ([\w-]+)\((.*?)\)(.*)", re.MULTILINE
)
_VIEWS = ("bitcast", "slice", "dynamic-slice")

needs_xla_for_gpus = pytest.mark.xla_gpu
# Older versions copy every slice for a custom call.
needs_slice_fusion = pytest.mark.skipif(not PASSES_SLICES_IN_PLACE, reason="needs JAX 0.11.1")


@dataclass(frozen=True)
class Instruction:
    type: str
    opcode: str
    operands: list
    attributes: str

    @property
    def is_ours(self):
        return f'custom_call_target="{target.CUDA_CALL_NAME}"' in self.attributes

    @property
    def elements(self):
        shapes = re.findall(r"\[([\d,]*)\]", self.type)
        sizes = (math.prod(map(int, filter(None, shape.split(",")))) for shape in shapes)
        return max(sizes, default=0)


@dataclass(frozen=True)
class Compiled:
    # Each computation's instructions, by name.
    computations: list
    temporary_bytes: int

    @property
    def calls(self):
        return sum(each.is_ours for body in self.computations for each in body.values())

    @property
    def overlaps(self):
        """How many calls are given a result inside an array that they also read."""

        def base(body, name):
            while body[name].opcode in _VIEWS:
                name = body[name].operands[0]
            return name

        count = 0
        for body in self._fused_with_slices():
            updates = [each for each in body.values() if each.opcode == "dynamic-update-slice"]
            written = {base(body, update.operands[0]) for update in updates}
            read = {base(body, x) for each in body.values() if each.is_ours for x in each.operands}
            count += bool(written & read)
        return count

    @property
    def offsets_in_place(self):
        """In bytes, where each slice that our calls get in place starts, and its step in a loop."""
        offsets = []
        for body in self._fused_with_slices():
            for each in body.values():
                offsets += map(
                    int, re.findall(r'"byte_(?:offset|stride)":"(-?\d+)"', each.attributes)
                )
                if each.opcode == "slice":
                    whole = body[each.operands[0]].type
                    bits, shape = re.match(r"[a-z]+(\d+)\w*\[(.*?)\]", whole).groups()
                    starts = map(int, re.findall(r"\[(\d+):\d+\]", each.attributes.split("}")[0]))
                    first = np.ravel_multi_index(list(starts), list(map(int, shape.split(","))))
                    offsets.append(first * int(bits) // 8)
        return offsets

    @property
    def cublas_calls(self):
        return sum("__cublas" in each.attributes for each in self.computations[-1].values())

    def kernels(self, elements):
        """How many fusions and calls at the top level write this many elements or more."""
        return sum(
            each.opcode in ("fusion", "custom-call") and each.elements >= elements
            for each in self.computations[-1].values()
        )

    def copies(self, elements):
        """The opcodes with which XLA itself moves this many elements or more."""
        moves = ("copy", "slice", "dynamic-slice", "dynamic-update-slice", "transpose", "pad")
        free = self._fused_with_slices()
        return [
            each.opcode
            for body in self.computations
            for each in body.values()
            if body not in free and each.opcode in moves and each.elements >= elements
        ]

    def _fused_with_slices(self):
        """The fusions around our calls, whose slices are only offsets into their parameters."""
        return [
            body
            for body in self.computations
            if any(each.is_ours for each in body.values())
            and any(
                each.opcode == "parameter" and name.startswith("p0") for name, each in body.items()
            )
        ]


@functools.cache
def _devices(count):
    jax.devices()
    fields = " ".join(f"{key}: {value}" for key, value in _DESCRIPTION.items())
    config = f'platform_name: "CUDA" gpu_device_info {{ {fields} }}'
    shape = f"1x1x{count}"
    return topologies.get_topology_desc(
        platform="cuda", target_config=config, topology=shape
    ).devices


def _mesh(sizes, kind):
    devices = np.reshape(_devices(math.prod(sizes.values())), list(sizes.values()))
    return jax.sharding.Mesh(devices, tuple(sizes), (kind,) * len(sizes))


def _toolkit():
    """Beside a GPU, JAX has found its assembler. Without one, it is in NVIDIA's wheel."""
    if attached_device():
        return {}
    (folder,) = importlib.util.find_spec("nvidia").submodule_search_locations
    return {"xla_gpu_cuda_data_dir": str(Path(folder, "cu13"))}


def compile_for_h100(function, *arguments, mesh=None, specs=None, **options):
    """Our kernels are not compiled, and the program cannot run.

    For several H100s, `mesh` is a dict of the axes' sizes and then their `AxisType`, and `specs`
    has a PartitionSpec for each argument.
    """
    if mesh is None:
        shardings = [jax.sharding.make_single_device_sharding(_devices(1)[0])] * len(arguments)
    else:
        mesh = _mesh(*mesh)
        shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
    placed = [
        jax.tree.map(lambda x, at=at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at), argument)
        for argument, at in zip(arguments, shardings, strict=True)
    ]
    with (
        contextlib.nullcontext()
        if mesh is None
        else jax.sharding.use_abstract_mesh(mesh.abstract_mesh),
        mock.patch.dict("os.environ", JAX_CUTLASS_ARCH="sm_90"),
        mock.patch.object(target, "cubin_for", lambda source, _: source.kernel_name.encode()),
    ):
        traced = jax.jit(lambda *values: function(*values), **options).trace(*placed)
        lowered = traced.lower(lowering_platforms=("cuda",))
    compiled = lowered.compile(_toolkit())
    computations = [
        {
            name: Instruction(type, opcode, re.findall(r"%([^\s,]+)", operands), attributes)
            for name, type, opcode, operands, attributes in _INSTRUCTION.findall(text)
        }
        for text in compiled.as_text().strip().split("\n}\n")
    ]
    return Compiled(computations, compiled.memory_analysis().temp_size_in_bytes)
