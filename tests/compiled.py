"""Compiles for an H100 with XLA's real GPU pipeline, which needs no GPU, and reads the result."""

import re
from dataclasses import dataclass

import jax
import numpy as np
import pytest

from benchmarks.meshes.compiler import compile_placed, h100s, mesh_of_h100s
from benchmarks.meshes.hlo import computations_of
from jax_cutlass._base.compat.lowering import PASSES_SLICES_IN_PLACE

_VIEWS = ("bitcast", "slice", "dynamic-slice")

needs_xla_for_gpus = pytest.mark.xla_gpu
# Older versions copy every slice for a custom call.
needs_slice_fusion = pytest.mark.skipif(not PASSES_SLICES_IN_PLACE, reason="needs JAX 0.11.1")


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


def compile_for_h100(function, *arguments, mesh=None, specs=None, **options):
    """Our kernels are not compiled, and the program cannot run.

    For several H100s, `mesh` is a dict of the axes' sizes and then their `AxisType`, and `specs`
    has a PartitionSpec for each argument.
    """
    if mesh is None:
        shardings = [jax.sharding.make_single_device_sharding(h100s(1)[0])] * len(arguments)
    else:
        mesh = mesh_of_h100s(*mesh)
        shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
    placed = [
        jax.tree.map(lambda x, at=at: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=at), argument)
        for argument, at in zip(arguments, shardings, strict=True)
    ]
    compiled = compile_placed(function, placed, mesh, **options)
    computations = list(computations_of(compiled.as_text()).values())
    return Compiled(computations, compiled.memory_analysis().temp_size_in_bytes)
