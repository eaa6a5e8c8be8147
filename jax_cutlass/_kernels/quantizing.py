"""The launch of the kernel that quantises factors to float8."""

from collections.abc import Sequence
from dataclasses import dataclass

from jax_cutlass._base.dtypes import CPP_NAMES, FLOAT32
from jax_cutlass._base.integers import divide_up
from jax_cutlass._epilogue.optimize import optimize
from jax_cutlass._epilogue.printer import print_functor
from jax_cutlass._epilogue.program import Program
from jax_cutlass._kernels.parameter import gemm_parameter, scheduler_members
from jax_cutlass._kernels.plan import Launch
from jax_cutlass._kernels.problem import BLOCK, Tensor
from jax_cutlass._kernels.source import Source, kernel_text

# Each has a square tile in shared memory, of which every GPU has room for so many.
MOST_OUTPUTS = 3

_THREADS = 256
# A block loads, computes and stores in turn, so it takes several to keep the memory busy.
_RESIDENT_BLOCKS = 3
_BAND_ROWS = 8


@dataclass(frozen=True)
class Copy:
    """One of a program's outputs in float8, with K contiguous and padded to whole blocks."""

    output: int
    # Whether K runs along the output's rows, and not its columns.
    is_transposed: bool
    # Whether it has a scale for each block of K, or is given one for all of K.
    has_blocks: bool
    # If not, only the scales of its blocks are written.
    has_values: bool = True


def quantizing_launch(
    program: Program,
    matrices: int,
    operands: Sequence[Tensor],
    copies: Sequence[tuple[Copy, Tensor, Tensor]],
) -> Launch:
    """The operands are row-major, with strides of 0 where they repeat. Each copy comes with its
    values and its scales.
    """
    rows, columns, outputs = operands[0].rows, operands[0].columns, len(program.outputs)
    units = divide_up(rows, BLOCK), divide_up(columns, BLOCK)
    tensors = [*operands, *(tensor for _, *own in copies for tensor in own)]
    parameter = gemm_parameter(
        (rows, columns, 1),
        (matrices,),
        (operands[0], operands[:1], tensors),
        scheduler_members(*units, matrices, min(_BAND_ROWS, units[0])),
    )
    functor = print_functor(
        optimize(program, [True] * outputs), FLOAT32, 0, [tensor.dtype for tensor in operands]
    )
    body = f"""{functor}
using Operands = List<{", ".join(map(_reader, operands))}>;
using Copies = List<{", ".join(_writer(copy) for copy, *_ in copies)}>;
using Kernel = QuantizeKernel<Generated, {outputs}, Operands, Copies>;
using Arguments = GemmArguments<GemmDesc<1, 1, {len(tensors)}>>;
"""
    headers = ["core/approximate", "core/math", "epilogue/functor", "gemm/quantize_kernel"]
    shared_bytes = outputs * 2 * BLOCK**2
    name = f"jax_cutlass_{'quantize' if any(copy.has_values for copy, *_ in copies) else 'scales'}"
    text = kernel_text(name, headers, body, _THREADS, shared_bytes, parameter, _RESIDENT_BLOCKS)
    blocks = units[0] * units[1] * matrices
    return Launch(Source(name, text), blocks, _THREADS, 1, shared_bytes, parameter.fields)


def _reader(tensor: Tensor) -> str:
    # The rows are packed, so their length decides where they start.
    alignment = min(tensor.vector_length, tensor.columns & -tensor.columns) * tensor.column_stride
    return f"RunIterator<{CPP_NAMES[tensor.dtype]}, {alignment}>"


def _writer(copy: Copy) -> str:
    flags = copy.is_transposed, copy.has_blocks, copy.has_values
    return f"Float8Copy<{copy.output}, {', '.join(str(flag).lower() for flag in flags)}>"
