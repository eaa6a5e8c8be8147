"""A GEMM as a kernel sees it: flat sizes, and strides into numbered buffers."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import accumulate
from typing import Self, TypeVar

from jax_cutlass._base.blocks import Extra
from jax_cutlass._base.dtypes import HALVES, INT32, DType, accumulator_for, bits
from jax_cutlass._base.integers import round_up
from jax_cutlass._epilogue.program import Program
from jax_cutlass._epilogue.reducers import Reducer
from jax_cutlass._epilogue.typical import TypicalCase, typical_case
from jax_cutlass._epilogue.weight import code_size, weight
from jax_cutlass._kernels.tiling import WarpTile

VECTOR_BITS = 128
TERM_STEP_BYTES = 128
# When we quantise to float8, so many neighbours along K share a scale.
BLOCK = 128

# In a narrower product, most slices hold some row's label.
LEAST_COLUMNS_FOR_TYPICAL_CASE = 1024


@dataclass(frozen=True)
class Tensor:
    """A batch of matrices. Strides count elements, and are 0 where the data is shared."""

    # None for an `iota`, which has no memory: an element's offset is its value.
    buffer: int | None
    dtype: DType
    rows: int
    columns: int
    row_stride: int
    column_stride: int
    batch_strides: tuple[int, ...]
    # The width of column-major-interleaved panels, which are `column_stride` apart.
    interleave: int = 0
    # Whether groups divide the contiguous axis, so that a tile may start at any element.
    has_ragged_lines: bool = False
    # Where it starts in its buffer: at a whole vector.
    offset_bytes: int = 0
    # If it is gathered: the buffer that says, in int32, which of its own buffer's lines each is.
    indices: int | None = None

    @property
    def is_gathered(self) -> bool:
        return self.indices is not None

    @functools.cached_property
    def rows_contiguous(self) -> bool:
        return self.column_stride == 1 or self.interleave > 0

    @functools.cached_property
    def is_dense(self) -> bool:
        """Whether it varies along both axes, and is contiguous along one."""
        strides = (self.row_stride, self.column_stride)
        return 0 not in strides and (1 in strides or self.interleave > 0)

    @property
    def line_length(self) -> int:
        """How many elements are contiguous."""
        return self.interleave or (self.columns if self.rows_contiguous else self.rows)

    @functools.cached_property
    def leading_dimension(self) -> int:
        return self.row_stride if self.rows_contiguous else self.column_stride

    @property
    def vector_length(self) -> int:
        return VECTOR_BITS // bits(self.dtype)

    @functools.cached_property
    def alignment(self) -> int:
        """How many neighbouring elements one load or store can move, anywhere in the tensor."""
        if not self.is_dense or self.has_ragged_lines:
            return 1
        return math.gcd(
            self.vector_length, self.line_length, self.leading_dimension, *self.batch_strides
        )

    @functools.cached_property
    def is_aligned(self) -> bool:
        return self.alignment == self.vector_length

    def transposed(self) -> Self:
        return replace(
            self,
            rows=self.columns,
            columns=self.rows,
            row_stride=self.column_stride,
            column_stride=self.row_stride,
        )

    def spread_out(self, batch: tuple[int, ...], line: int, pitch: int) -> Self | None:
        """With each `line` elements of its buffer `pitch` apart. None if an axis crosses lines."""
        sizes = (self.rows, self.columns, *batch)
        strides = (self.row_stride, self.column_stride, *self.batch_strides)
        inside = (
            (size - 1) * step for size, step in zip(sizes, strides, strict=True) if step % line
        )
        if self.interleave or sum(inside) >= line:
            return None
        row, column, *steps = (step if step % line else step // line * pitch for step in strides)
        return replace(self, row_stride=row, column_stride=column, batch_strides=tuple(steps))

    def matrices(self, batch: tuple[int, ...]) -> int:
        """How many distinct matrices a batch of these sizes holds."""
        return math.prod(size for size, step in zip(batch, self.batch_strides, strict=True) if step)

    def bytes(self, batch: tuple[int, ...]) -> float:
        rows = self.rows if self.row_stride else 1
        columns = self.columns if self.column_stride else 1
        stored = self.buffer is not None
        return stored * self.matrices(batch) * rows * columns * bits(self.dtype) / 8


AnyTensor = TypeVar("AnyTensor", bound=Tensor)


@dataclass(frozen=True)
class Scales:
    """A factor's values stand for `(value - zero_point) * scale`, rounded to `dtype`."""

    dtype: DType
    # The rows and columns that share an element of each tensor. 0 spans the whole axis.
    block: tuple[int, int] = (0, 0)
    # The scales and then any zero points. With neither, the values are only widened.
    tensors: tuple[Tensor, ...] = ()
    # What the second tensor is. A codebook or a tensor scale is one row for each matrix.
    extra: Extra | None = None


@dataclass(frozen=True)
class Factor(Tensor):
    """A or one of the Bs: a tensor that has K along its columns, and that a main loop reads."""

    scales: Scales | None = None
    # For the Bs of a pair: whether they are the even and the odd rows of one matrix. Each then has
    # that matrix's strides, and half of its rows.
    alternates: bool = False

    @classmethod
    def of(cls, values: Tensor, scales: Scales | None = None) -> "Factor":
        own = {field.name: getattr(values, field.name) for field in dataclasses.fields(Tensor)}
        return cls(**own, scales=scales)

    @property
    def nominal_dtype(self) -> DType:
        return self.scales.dtype if self.scales else self.dtype

    @property
    def scale_tensors(self) -> tuple[Tensor, ...]:
        return self.scales.tensors if self.scales else ()

    @property
    def tensors(self) -> tuple[Tensor, ...]:
        """All that the main loop reads for it."""
        return (self, *self.scale_tensors)

    def shared_by_outer_batch(self) -> "Factor":
        """With one more batch axis in front, along which nothing varies."""

        def shared(tensor: AnyTensor) -> AnyTensor:
            return replace(tensor, batch_strides=(0, *tensor.batch_strides))

        tensors = tuple(map(shared, self.scale_tensors))
        return replace(shared(self), scales=self.scales and replace(self.scales, tensors=tensors))


@dataclass(frozen=True)
class BlockValues(Tensor):
    """A result in float8, with rows contiguous. Each block of a row is divided by its scale."""


@dataclass(frozen=True)
class BlockScales(Tensor):
    """The scales of such a result, with a column for each block."""

    @property
    def is_dense(self) -> bool:
        return False


@dataclass(frozen=True)
class Partials:
    """A reduced result. A kernel writes a part for each warp: [batch..., parts, M or N]."""

    buffer: int
    # Of the elements that it reduces.
    dtype: DType
    reducer: Reducer
    per_row: bool

    @property
    def stored_dtype(self) -> DType:
        return self.reducer.result_dtype(self.dtype)

    def transposed(self) -> "Partials":
        return replace(self, per_row=not self.per_row)


@dataclass(frozen=True)
class Groups:
    """Sizes on the device that divide M or K. `schedules.groups.with_groups` has the rules."""

    # "m" or "k".
    axis: str
    sizes: Tensor


@dataclass(frozen=True)
class Problem:
    m: int
    n: int
    k: int
    # Never empty: a single product has the batch (1,).
    batch: tuple[int, ...]
    # A is M x K and each B is N x K.
    a: Factor
    b: tuple[Factor, ...]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor | Partials, ...]
    # Optimized, and with operands in place of index nodes.
    program: Program
    # Whether float32 operands may be rounded to TF32.
    allows_tf32: bool
    groups: Groups | None = None
    # In a sum of products, which has no batch but groups along M: A and the Bs of each later term.
    # They lie as the first do. Each term but the last counts in K as whole TERM_STEP_BYTES.
    later_terms: tuple[tuple[Factor, ...], ...] = ()

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        """The search for a tiling looks a problem up in caches thousands of times."""
        return hash(tuple(getattr(self, field.name) for field in dataclasses.fields(self)))

    @functools.cached_property
    def grouped_axis(self) -> str | None:
        return self.groups.axis if self.groups else None

    @property
    def trims_groups(self) -> bool:
        """Whether groups divide a contiguous K, which the kernel still loads in whole steps."""
        return self.grouped_axis == "k" and self.a.rows_contiguous and not self.a.has_ragged_lines

    @property
    def factors(self) -> tuple[Factor, ...]:
        return (self.a, *self.b)

    @functools.cached_property
    def factor_bytes(self) -> float:
        """What a kernel reads. It skips the B of each group that few rows are likely to miss."""
        sizes = [
            sum(each.bytes(self.batch) for each in factor.tensors)
            for factor in sum(self.later_terms, self.factors)
        ]
        missed = (1 - 1 / self.batch[-1]) ** self.m if self.grouped_axis == "m" else 0
        return sum(sizes) - missed * sum(sizes[1 : len(self.factors)])

    @functools.cached_property
    def epilogue_bytes(self) -> float:
        """Of the operands and the results, less the partial results of reductions."""
        tensors = [each for each in (*self.operands, *self.results) if isinstance(each, Tensor)]
        return sum(tensor.bytes(self.batch) for tensor in tensors)

    @functools.cached_property
    def products(self) -> int:
        return len(self.b)

    @functools.cached_property
    def accumulator(self) -> DType:
        # In the second half of split-K, each B holds partial sums.
        if self.b[0].dtype == INT32:
            return INT32
        return accumulator_for(*self.nominal_dtypes)

    @property
    def nominal_dtypes(self) -> tuple[DType, DType]:
        return self.a.nominal_dtype, self.b[0].nominal_dtype

    @functools.cached_property
    def has_scales(self) -> bool:
        return bool(self.a.scales or self.b[0].scales)

    @functools.cached_property
    def picks_rows(self) -> bool:
        """Whether a factor is gathered, or has every other row of its matrix."""
        return any(factor.is_gathered or factor.alternates for factor in self.factors)

    @functools.cached_property
    def quantizes_results(self) -> bool:
        return any(isinstance(result, BlockValues | BlockScales) for result in self.results)

    @property
    def may_split_k(self) -> bool:
        """The kernel that adds the parts knows no groups, and its warps hold no whole blocks."""
        return not (self.groups or self.quantizes_results)

    def accumulator_registers(self, warp_tile: WarpTile) -> int:
        """How many registers each thread needs for its part of a warp's tile."""
        return warp_tile.rows * warp_tile.columns * self.products * self.accumulator.itemsize // 128

    @functools.cached_property
    def widens(self) -> bool:
        """Whether a 16-bit float meets a narrower factor that has no scales."""
        dtypes = self.nominal_dtypes
        return dtypes[0] != dtypes[1] and any(dtype in HALVES for dtype in dtypes)

    @functools.cached_property
    def typical(self) -> TypicalCase | None:
        """For the slices that hold no edge and no label, if those are worth code of their own."""
        if self.n < LEAST_COLUMNS_FOR_TYPICAL_CASE:
            return None
        numbered = list(enumerate(self.operands))
        case = typical_case(
            self.program,
            len(self.operands),
            [i for i, own in numbered if own.buffer is None and own.column_stride == 1],
            [i for i, own in numbered if own.column_stride == 0],
            self.n,
        )
        # A sum along M has few masks: one for each row that a lane holds.
        reducers = [result for result in self.results if isinstance(result, Partials)]
        has_masks = any(each.per_row or each.reducer.companions for each in reducers)
        return case if has_masks or case.program != self.program else None

    @functools.cached_property
    def epilogue_weight(self) -> float:
        return weight(self.typical.program if self.typical else self.program)

    @functools.cached_property
    def epilogue_size(self) -> float:
        return code_size(self.program)

    @property
    def term_starts(self) -> tuple[int, ...]:
        """Where along K each later term starts."""
        step = TERM_STEP_BYTES // self.a.dtype.itemsize
        earlier = (self.factors, *self.later_terms)[:-1]
        return tuple(accumulate(round_up(term[0].columns, step) for term in earlier))

    def with_later_terms(self, terms: Sequence[Sequence[Factor]]) -> "Problem":
        summed = replace(self, later_terms=tuple(map(tuple, terms)))
        return replace(summed, k=summed.term_starts[-1] + terms[-1][0].columns) if terms else self

    @functools.cached_property
    def swapped(self) -> "Problem | None":
        """The transposed product, on the same buffers. None if it is no problem for a kernel."""
        is_interleaved = any(isinstance(r, Tensor) and r.interleave for r in self.results)
        if self.products > 1 or self.groups or is_interleaved or self.quantizes_results:
            return None
        return replace(
            self,
            m=self.n,
            n=self.m,
            a=self.b[0],
            b=(self.a,),
            later_terms=tuple(term[::-1] for term in self.later_terms),
            operands=tuple(operand.transposed() for operand in self.operands),
            results=tuple(result.transposed() for result in self.results),
        )
