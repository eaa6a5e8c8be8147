"""A kernel's one parameter, field by field.

Both the bytes that the host packs and the assertions in the kernel's source come from this
description, so a change to GemmArguments that Python does not follow fails to compile.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jax_cutlass._base.integers import divide_up, round_up
from jax_cutlass._kernels.problem import Factor, Tensor

_WORD_BYTES = 8
# A parameter that holds tensor maps is aligned as they are.
_TENSOR_MAP_ALIGNMENT_WORDS = 8
TENSOR_MAP_WORDS = 16


@dataclass(frozen=True)
class Pointer:
    buffer: int
    offset_bytes: int = 0


@dataclass(frozen=True)
class TensorMap:
    buffer: int
    element_bytes: int
    rounds_to_tf32: bool
    # Both from the contiguous axis outwards.
    sizes: tuple[int, int, int]
    stride_bytes: tuple[int, int]
    box: tuple[int, int]
    offset_bytes: int = 0
    is_swizzled: bool = True


@dataclass(frozen=True)
class Counter:
    """The address of a 32-bit zero that the handler lends, and that the kernel must leave at 0."""


Field = int | Pointer | TensorMap | Counter


@dataclass(frozen=True)
class Member:
    """A member of GemmArguments, by its path in C++. An array has several values."""

    path: str
    values: tuple[Field, ...]

    @property
    def words(self) -> int:
        return sum(TENSOR_MAP_WORDS if isinstance(v, TensorMap) else 1 for v in self.values)


@dataclass(frozen=True)
class Parameter:
    members: tuple[Member, ...]

    @property
    def fields(self) -> tuple[Field, ...]:
        """Every value in order, and then any padding."""
        values = [value for member in self.members for value in member.values]
        padding = self.size_bytes // _WORD_BYTES - sum(member.words for member in self.members)
        return (*values, *[0] * padding)

    @property
    def size_bytes(self) -> int:
        has_maps = isinstance(self.members[0].values[0], TensorMap)
        words = sum(member.words for member in self.members)
        return _WORD_BYTES * round_up(words, _TENSOR_MAP_ALIGNMENT_WORDS if has_maps else 1)

    def assertions(self) -> str:
        """C++ that checks the size of `Arguments`, and where each member starts."""
        lines, words = [f"static_assert(sizeof(Arguments) == {self.size_bytes});\n"], 0
        for member in self.members:
            offset = _WORD_BYTES * words
            lines.append(f"static_assert(JC_OFFSET(Arguments, {member.path}) == {offset});\n")
            words += member.words
        return "".join(lines)


def gemm_parameter(
    sizes: tuple[int, int, int],
    batch: Sequence[int],
    tensors: tuple[Tensor, Sequence[Tensor], Sequence[Tensor]],
    scheduler: Mapping[str, Field | tuple[Field, ...]],
    maps: Sequence[TensorMap] = (),
) -> Parameter:
    """`sizes` is M, N and K. `tensors` is A, the Bs, and the epilogue's operands and results."""
    a, matrices, epilogue = tensors
    members = [Member("maps", tuple(maps))] if maps else []
    members += [Member(f"desc.{name}", (size,)) for name, size in zip("mnk", sizes, strict=True)]
    members += [Member("desc.batch_sizes", tuple(batch)), *tensor_members("desc.a", a)]
    for name, group in [("b", matrices), ("epilogue", epilogue)]:
        for index, tensor in enumerate(group):
            members += tensor_members(f"desc.{name}[{index}]", tensor)
    scaled = [own.scale_tensors if isinstance(own, Factor) else () for own in (a, *matrices)]
    for index, own in enumerate(scaled if any(scaled) else ()):
        absent = Tensor(None, a.dtype, 0, 0, 0, 0, (0,) * len(batch))
        for place, tensor in enumerate((*own, absent, absent)[:2]):
            members += tensor_members(f"desc.scales[{index}][{place}]", tensor)
    if any(tensor.is_gathered for tensor in (a, *matrices, *epilogue)):
        indices = (tensor.indices for tensor in (a, *matrices, *epilogue))
        members.append(
            Member("desc.indices", (*(0 if x is None else Pointer(x) for x in indices),))
        )
    for name, value in scheduler.items():
        members.append(Member(f"scheduler.{name}", value if isinstance(value, tuple) else (value,)))
    return Parameter(tuple(members))


def scheduler_members(
    unit_rows: int, unit_columns: int, matrices: int, band_rows: int, split_length: int = 0
) -> dict[str, Field]:
    """The C++ SchedulerParams, for a batch of this many matrices."""
    return {
        "units": unit_rows * unit_columns * matrices,
        "unit_rows": unit_rows,
        "unit_columns": unit_columns,
        "band_rows": band_rows,
        "split_length": split_length,
    }


def reciprocals(unit_rows: int, unit_columns: int, band_rows: int) -> tuple[Field, ...]:
    """Those of the C++ WithReciprocals."""

    def reciprocal(divisor: int) -> int:
        # Rounding the multiplier up errs by less than 2^-31 / divisor, which no quotient shows.
        shift = 31 + (divisor - 1).bit_length()
        return shift << 32 | divide_up(1 << shift, divisor)

    last_rows = unit_rows % band_rows or band_rows
    divisors = (unit_rows * unit_columns, band_rows * unit_columns, band_rows, last_rows)
    return tuple(map(reciprocal, divisors))


def tensor_members(path: str, tensor: Tensor) -> list[Member]:
    data: Field = 0 if tensor.buffer is None else Pointer(tensor.buffer, tensor.offset_bytes)
    return [
        Member(f"{path}.data", (data,)),
        Member(f"{path}.row_stride", (tensor.row_stride,)),
        Member(f"{path}.column_stride", (tensor.column_stride,)),
        Member(f"{path}.batch_strides", tensor.batch_strides),
    ]
