"""The `warp` family: cp.async, ldmatrix and mma.sync, on sm_80 and later."""

from collections.abc import Iterable, Iterator

from jax_cutlass._base.dtypes import (
    CPP_NAMES,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    FLOAT64,
    HALVES,
    DType,
    bits,
)
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.families.multistage import Multistage, is_unaligned, template_arguments
from jax_cutlass._kernels.problem import Factor, Problem
from jax_cutlass._kernels.tiling import Request, Tiling, UnfitError


class Warp(Multistage):
    name = "warp"

    def shapes(self, problem: Problem, request: Request, device: Device) -> Iterable[Request]:
        if problem.a.nominal_dtype == FLOAT32 and not problem.allows_tf32:
            raise UnfitError("tensor cores round float32 to TF32; the simt kernel does not")
        return super().shapes(problem, request, device)

    def runs(self, problem: Problem) -> tuple[int, int]:
        # ldmatrix transposes 16 bits at a time, so narrower elements reach a lane several at once.
        a, b = (
            1 if f.rows_contiguous else max(1, 16 // _stored_bits(f)) for f in problem.factors[:2]
        )
        return a, 2 * b

    def pipelines(
        self, problem: Problem, shape: Request, device: Device
    ) -> Iterator[tuple[int, int]]:
        assert shape.tile_m and shape.tile_n
        instruction = 256 // min(32, bits(_instruction_dtypes(problem, device)[0]))
        if problem.has_scales:
            # Its values pass through registers, so further stages would hold nothing.
            if not is_unaligned(problem) and min(shape.tile_m, shape.tile_n) <= 32:
                yield 4 * instruction, shape.stages or 2
            yield 2 * instruction, shape.stages or 2
            return
        if not is_unaligned(problem):
            # A thin tile streams its operand from memory, and needs many bytes in flight.
            if min(shape.tile_m, shape.tile_n) <= 32 and problem.k >= 1024:
                yield 8 * instruction, shape.stages or 4
            if problem.accumulator != FLOAT64:
                yield 4 * instruction, shape.stages or 3
        yield 2 * instruction, shape.stages or 3
        yield 2 * instruction, shape.stages or 2

    def tile_bytes(self, problem: Problem, factor: Factor, rows: int, depth: int) -> int:
        lines, length = (rows, depth) if factor.rows_contiguous else (depth, rows)
        skew = 32 if bits(factor.nominal_dtype) >= (64 if factor.rows_contiguous else 32) else 16
        return lines * (length * _stored_bits(factor) // 8 + skew)

    def needs_spare_registers(self, problem: Problem, device: Device) -> bool:
        if problem.accumulator == FLOAT64:
            return device.capability < 90 and all(f.rows_contiguous for f in problem.factors)
        # Each fp8 instruction has sums of its own, which are then added to the accumulators.
        return _instruction_dtypes(problem, device)[0] in FLOAT8S

    def products_per_cycle(self, problem: Problem, device: Device) -> float:
        width = bits(_instruction_dtypes(problem, device)[0])
        if width == 64:
            return device.float64_products_per_cycle
        return device.profile.portable.mma_rate * 16 / width

    def mainloop_type(self, problem: Problem, tiling: Tiling, device: Device) -> str:
        factors, shape = template_arguments(problem, tiling)
        dtypes = _instruction_dtypes(problem, device)
        names = ", ".join("TFloat32" if dtype == FLOAT32 else CPP_NAMES[dtype] for dtype in dtypes)
        return f"WarpMainloop<{factors}, {names}, {shape}, {tiling.stages}>"


def _instruction_dtypes(problem: Problem, device: Device) -> tuple[DType, DType]:
    """The dtypes that mma.sync is given."""
    a, b = problem.nominal_dtypes
    if problem.widens:
        return (a, a) if a in HALVES else (b, b)
    return (FLOAT16, FLOAT16) if a in FLOAT8S and not device.has_fp8 else (a, b)


def _stored_bits(factor: Factor) -> int:
    """In shared memory, where an unaligned 4-bit element takes a byte."""
    width = bits(factor.nominal_dtype)
    return 8 if width == 4 and factor.alignment == 1 else width
