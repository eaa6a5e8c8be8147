"""DeviceSplit-K as two problems: one that stores partial products, and one that adds them up."""

import math
from dataclasses import replace

from jax_cutlass._base.integers import divide_up, round_up
from jax_cutlass._epilogue.program import casts
from jax_cutlass._kernels.config import Share, Tiling
from jax_cutlass._kernels.problem import Problem, Tensor


def split_length(k: int, tile_k: int, splits: int) -> int:
    return divide_up(divide_up(k, tile_k), splits) * tile_k


def partial_products(problem: Problem, splits: int, first_buffer: int) -> tuple[Tensor, ...]:
    """Each product's workspace, which is [batch..., M, splits, N padded to whole vectors]."""
    pitch = splits * round_up(problem.n, 4)
    batch_strides = tuple(
        math.prod(problem.batch[axis + 1 :]) * problem.m * pitch
        for axis in range(len(problem.batch))
    )
    return tuple(
        Tensor(buffer, problem.accumulator, problem.m, problem.n, pitch, 1, batch_strides)
        for buffer in range(first_buffer, first_buffer + problem.products)
    )


def first_half(problem: Problem, splits: int, first_buffer: int = 0) -> Problem:
    """The splits become the outermost batch axis."""

    def per_split(tensor: Tensor, stride: int) -> Tensor:
        return replace(tensor, batch_strides=(stride, *tensor.batch_strides))

    partials = partial_products(problem, splits, first_buffer)
    return replace(
        problem,
        batch=(splits, *problem.batch),
        a=per_split(problem.a, 0),
        b=tuple(per_split(tensor, 0) for tensor in problem.b),
        operands=(),
        results=tuple(per_split(tensor, tensor.row_stride // splits) for tensor in partials),
        program=casts(problem.accumulator, [problem.accumulator] * problem.products),
    )


def second_half(problem: Problem, splits: int, first_buffer: int) -> tuple[Problem, Tiling]:
    """Small tiles, as there are few results and each has many loads."""
    partials = partial_products(problem, splits, first_buffer)
    in_flight = min(splits, 64 // problem.accumulator.itemsize // problem.products)
    warps = 1 if problem.m * problem.n * math.prod(problem.batch) <= 1 << 18 else 4
    tiling = Tiling("sum", 16, 16 * warps, in_flight, 0, Share(16, 16), 16)
    return replace(problem, k=splits, b=partials), tiling
