"""Folds the blocks of a quantised factor or result along with its axes."""

import math
from collections.abc import Mapping, Sequence

from jax_cutlass._base.blocks import WHOLE, block_counts
from jax_cutlass._base.dtypes import E4M3, FLOAT32, DType
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.results import Result
from jax_cutlass._kernels.problem import BLOCK, BlockScales, BlockValues, Scales, Tensor
from jax_cutlass._primitive.gemm_spec import Scaling


def fold_scales(
    scaling: Scaling,
    buffers: Sequence[tuple[int, DType]],
    order: Labels,
    runs: Sequence[Labels],
    sizes: Mapping[int, int],
) -> tuple[Scales, dict[int, int]]:
    """A kernel's view of them, and the blocks that the arrays must be repeated to.

    `order` is that of the factor's labels in memory. `runs` are those that fold into its rows, into
    K, and into each batch axis. `[batch, 200, K]` in blocks of 128 rows, say, has no regular blocks
    once the batch folds into the rows, so it gets blocks of 8.
    """
    blocks = {
        label: WHOLE if length >= sizes[label] else length for label, length in scaling.blocks
    }
    runs = [tuple(label for label in run if label in order) for run in runs]
    lengths = []
    for number, run in enumerate(runs):
        outer, length = list(run), 1
        while outer and blocks.get(outer[-1]) == WHOLE:
            length *= sizes[outer.pop()]
        if not outer:
            length = WHOLE
        elif number > 1:
            blocks |= dict.fromkeys(run, 1)
        else:
            cut = outer.pop()
            blocks[cut] = math.gcd(blocks.get(cut, 1), sizes[cut] if outer else 0)
            blocks |= dict.fromkeys(outer, 1)
            length *= blocks[cut]
        lengths.append(length)

    counts = block_counts([sizes[x] for x in order], [blocks.get(x, 1) for x in order])
    row, column, *batch = (
        0 if length == WHOLE else math.prod(counts[order.index(run[-1]) + 1 :])
        for run, length in zip(runs, lengths, strict=True)
    )
    rows, columns = (math.prod(counts[order.index(label)] for label in run) for run in runs[:2])
    tensors = tuple(
        Tensor(buffer, dtype, rows, columns, row, column, tuple(batch) or (0,))
        for buffer, dtype in buffers
    )
    return Scales(scaling.dtype, (lengths[0], lengths[1]), tensors, scaling.extra), blocks


def fold_whole_matrix_input(
    buffer: int, scaling: Scaling, counts: Mapping[int, int], batch: Sequence[Labels]
) -> Tensor:
    """A codebook or a tensor scale, as one row. `counts` has its labels as they lie in memory."""
    order = list(counts)

    def stride(label: int) -> int:
        return math.prod(counts[inner] for inner in order[order.index(label) + 1 :])

    entries = scaling.shared[-1]
    columns, step = (counts[entries], stride(entries)) if entries in counts else (1, 0)
    varies = (run[-1] in counts and run[-1] not in scaling.shared for run in batch)
    strides = tuple(stride(run[-1]) if own else 0 for run, own in zip(batch, varies, strict=True))
    return Tensor(buffer, FLOAT32, 1, columns, 0, step, strides or (0,))


def fold_quantized_result(tensor: Tensor, result: Result) -> Tensor:
    """One part of a result that would be `tensor`, were it not quantised."""
    is_values = result.quantized == "values"
    kind, dtype, step = (BlockValues, E4M3, 1) if is_values else (BlockScales, FLOAT32, BLOCK)
    columns, row_stride, *batch_strides = (
        count // step for count in (tensor.columns, tensor.row_stride, *tensor.batch_strides)
    )
    strides = row_stride, tensor.column_stride, tuple(batch_strides)
    return kind(tensor.buffer, dtype, tensor.rows, columns, *strides)
