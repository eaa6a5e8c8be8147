"""The `simt` family: ordinary multiply-adds, for any dtype and for true float32."""

from collections.abc import Iterator

from jax_cutlass._base.dtypes import CPP_NAMES, FLOAT64
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.families.multistage import Multistage, template_arguments
from jax_cutlass._kernels.problem import Factor, Problem
from jax_cutlass._kernels.tiling import Request, Tiling, UnfitError

_DEPTH = 8
_STAGES = 2
_VECTOR_BYTES = 16


class Simt(Multistage):
    name = "simt"
    # Tensor cores win wherever they apply.
    is_last_resort = True

    def runs(self, problem: Problem) -> tuple[int, int]:
        run = _VECTOR_BYTES // problem.accumulator.itemsize
        return run, run

    def pipelines(
        self, problem: Problem, shape: Request, device: Device
    ) -> Iterator[tuple[int, int]]:
        if shape.stages not in (None, _STAGES):
            raise UnfitError(f"the simt kernel has {_STAGES} stages")
        yield _DEPTH, _STAGES

    def tile_bytes(self, problem: Problem, factor: Factor, rows: int, depth: int) -> int:
        return depth * (rows * problem.accumulator.itemsize + _VECTOR_BYTES)

    def needs_spare_registers(self, problem: Problem, device: Device) -> bool:
        return device.capability >= 100

    def products_per_cycle(self, problem: Problem, device: Device) -> float:
        return device.profile.rates.simt / (2 if problem.accumulator == FLOAT64 else 1)

    def mainloop_type(self, problem: Problem, tiling: Tiling, device: Device) -> str:
        factors, shape = template_arguments(problem, tiling)
        return f"SimtMainloop<{factors}, {CPP_NAMES[problem.accumulator]}, {shape}>"
