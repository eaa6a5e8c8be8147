"""Chooses the C++ port for each of the epilogue's tensors, and adds up their shared memory."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jax_cutlass._base.dtypes import CPP_NAMES, computed_as
from jax_cutlass._base.integers import round_up
from jax_cutlass._kernels.problem import BlockScales, BlockValues, Partials, Problem, Tensor
from jax_cutlass._kernels.tiling import Tiling


@dataclass(frozen=True)
class Port:
    """The C++ class that reads one operand or writes one result, for one warp."""

    template: str
    # Under epilogue/.
    header: str
    # The template's arguments after the fragment iterator.
    arguments: tuple[object, ...] = ()
    bytes_per_warp: int = 0
    uses_tma: bool = False

    def __str__(self) -> str:
        return f"{self.template}<{', '.join(map(str, ('Fragments', *self.arguments)))}>"


def layout_name(tensor: Tensor) -> str:
    if tensor.interleave:
        return f"ColumnMajorInterleaved<{tensor.interleave}>"
    if not tensor.is_dense:
        return "Strided"
    return "RowMajor" if tensor.rows_contiguous else "ColumnMajor"


def suits_tma(tensor: Tensor | Partials) -> bool:
    if isinstance(tensor, Partials | BlockValues):
        return False
    return tensor.is_aligned and not (tensor.interleave or tensor.is_gathered)


def _slice_bytes(tensor: Tensor, tiling: Tiling) -> int:
    return tiling.warp_tile.strip_rows * tiling.slice_columns * tensor.dtype.itemsize


def operand_port(tensor: Tensor, tiling: Tiling) -> Port:
    if tensor.buffer is not None and tiling.lookahead and suits_tma(tensor):
        arguments = (CPP_NAMES[tensor.dtype], layout_name(tensor), tiling.lookahead)
        ring = tiling.lookahead * (_slice_bytes(tensor, tiling) + 8)
        return Port("TmaOperand", "tma_ports", arguments, ring, True)
    return port_without_tma(tensor, tiling.warp_tile.columns)


def port_without_tma(operand: Tensor, warp_columns: int) -> Port:
    element = CPP_NAMES[operand.dtype]
    if operand.buffer is None:
        return Port("IndexOperand", "operands")
    if operand.is_gathered:
        return Port("GatheredOperand", "operands", (element, operand.alignment))
    if operand.column_stride == 0:
        template = "PerRowOperand" if operand.row_stride else "ScalarOperand"
        return Port(template, "operands", (element,))
    if operand.row_stride == 0:
        size = round_up(warp_columns, 32) * computed_as(operand.dtype).itemsize
        return Port("PerColumnOperand", "operands", (element,), size)
    return matrix_port(operand)


def matrix_port(operand: Tensor) -> Port:
    """Returns the port that loads an operand of any strides straight from global memory."""
    arguments = (CPP_NAMES[operand.dtype], layout_name(operand), operand.alignment)
    return Port("MatrixOperand", "operands", arguments)


def result_port(result: Tensor | Partials, tiling: Tiling) -> Port:
    element = CPP_NAMES[result.dtype]
    if isinstance(result, Partials):
        template = "PerRowReduction" if result.per_row else "PerColumnReduction"
        return Port(template, "reductions", (f"{result.reducer.cpp_name}<{element}>",))
    if isinstance(result, BlockValues):
        return Port("BlockValuesResult", "block_results")
    if isinstance(result, BlockScales):
        return Port("BlockScalesResult", "block_results")
    layout, size = layout_name(result), _slice_bytes(result, tiling)
    if tiling.warp_tile.has_whole_rows:
        return _whole_rows_port(result, size)
    if tiling.stores_by_tma and suits_tma(result):
        arguments = (element, layout, *["true"] * tiling.results_pass)
        return Port("TmaResult", "tma_ports", arguments, 2 * size, True)
    return Port("MatrixResult", "matrix_result", (element, layout, result.alignment), size)


def _whole_rows_port(result: Tensor, slice_bytes: int) -> Port:
    element = CPP_NAMES[result.dtype]
    is_packed = result.column_stride == 1 and result.row_stride == result.columns
    if not is_packed or result.alignment == result.columns:
        return Port("RowResult", "row_results", (element, layout_name(result), result.alignment))
    vector = math.gcd(result.vector_length, result.rows * result.columns, *result.batch_strides)
    return Port("PackedRowsResult", "row_results", (element, vector), slice_bytes)


def ports_for(problem: Problem, tiling: Tiling) -> list[Port]:
    """The operands' ports, then the results'."""
    operands = [operand_port(tensor, tiling) for tensor in problem.operands]
    return operands + [result_port(result, tiling) for result in problem.results]


def shared_bytes(ports: Sequence[Port], warps: int) -> int:
    return sum(round_up(warps * port.bytes_per_warp, 1024) for port in ports)
