"""Compiles one sharded step with and without `fuse`, and compares what one device does."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import jax
from jax.sharding import AxisType

from benchmarks.meshes.compiler import compile_placed, mesh_of_h100s
from benchmarks.meshes.hlo import traffic_of
from benchmarks.meshes.steps import LAYOUTS, Layout, Sizes, argument_types, training_step
from jax_cutlass import explain, fuse


@dataclass(frozen=True)
class Cost:
    """Bytes for one device and one step."""

    temporaries: int
    collectives: int
    passes: int


@dataclass(frozen=True)
class Comparison:
    xla: Cost
    fused: Cost
    # How many of the program's products run on our kernels, and how many it has.
    taken: int
    products: int
    # How many of those taken multiply in float8.
    in_float8: int


def cases() -> Iterator[tuple[Layout, AxisType]]:
    for layout in LAYOUTS:
        yield layout, AxisType.Auto
        if layout.has_constraints:
            yield layout, AxisType.Explicit


def compare(sizes: Sizes, layout: Layout, kind: AxisType, **options: Any) -> Comparison:
    """`options` go to `fuse`."""
    mesh, step = mesh_of_h100s(layout.mesh, kind), training_step(layout)
    arguments, fused = argument_types(sizes, layout, mesh), fuse(step, **options)
    shardings = jax.tree.map(lambda array: array.sharding, arguments[0]), None

    def cost(function: Callable[..., Any]) -> Cost:
        compiled = compile_placed(
            function, arguments, mesh, out_shardings=shardings, donate_argnums=0
        )
        memory: Any = compiled.memory_analysis()
        traffic = traffic_of(compiled.as_text() or "")
        return Cost(memory.temp_size_in_bytes, traffic.collectives, traffic.passes)

    with jax.sharding.use_abstract_mesh(mesh.abstract_mesh):
        report = explain(fused, *arguments)
    taken = sum(gemm.kernel != "xla" for gemm in report)
    in_float8 = sum(gemm.operand_dtypes[0] == "float8_e4m3fn" for gemm in report)
    return Comparison(cost(step), cost(fused), taken, len(report), in_float8)
