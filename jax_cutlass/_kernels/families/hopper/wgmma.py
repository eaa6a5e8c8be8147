"""The wgmma instructions of a kernel: their width, and their wrapper arch/wgmma_instructions.h."""

from dataclasses import astuple, dataclass
from typing import TypeVar

import numpy as np

from jax_cutlass._base.dtypes import (
    BFLOAT16,
    CPP_NAMES,
    E4M3,
    E5M2,
    FLOAT8S,
    FLOAT16,
    FLOAT32,
    INT8,
    DType,
    bits,
)
from jax_cutlass._kernels.problem import Problem, Tensor

HEADER_NAME = "jax_cutlass/arch/wgmma_instructions.h"

_PTX_TYPES = {
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    FLOAT32: "tf32",
    INT8: "s8",
    E4M3: "e4m3",
    E5M2: "e5m2",
}

# A wider pair in fp8 has scratch accumulators for only one of its products.
_WIDEST_JOINT_TILE = 96

Columns = TypeVar("Columns", int, np.ndarray)


def width(problem: Problem, tile_n: Columns) -> Columns:
    """The N of an instruction. It reads both Bs of a pair, unless they must take turns."""
    is_joint = (tile_n <= _WIDEST_JOINT_TILE) | (problem.a.dtype not in FLOAT8S)
    return tile_n + tile_n * (problem.products - 1) * is_joint


@dataclass(frozen=True)
class Instruction:
    a: DType
    b: DType
    n: int
    transposes_a: bool
    transposes_b: bool
    a_in_registers: bool = False

    @property
    def key(self) -> str:
        """The arguments of the C++ Wgmma, which has an overload for each place of A."""
        flags = (str(flag).lower() for flag in (self.transposes_a, self.transposes_b))
        return ", ".join([element_name(self.a), element_name(self.b), str(self.n), *flags])


def instruction_for(a: Tensor, b: Tensor, n: int, *, a_in_registers: bool = False) -> Instruction:
    transposes_a = not (a.rows_contiguous or a_in_registers)
    return Instruction(a.dtype, b.dtype, n, transposes_a, not b.rows_contiguous, a_in_registers)


def print_header(*instructions: Instruction) -> str:
    overloads: dict[str, str] = {}
    for each in dict.fromkeys(instructions):
        overloads[each.key] = overloads.get(each.key, "") + _print_function(each)
    structs = (
        f"template <>\nstruct Wgmma<{key}> {{\n{own}}};\n\n" for key, own in overloads.items()
    )
    return (
        f"#pragma once\n\nnamespace jax_cutlass::arch {{\n\n{''.join(structs)}"
        "}  // namespace jax_cutlass::arch\n"
    )


def _print_function(instruction: Instruction) -> str:
    a, b, n, *transposes, a_in_registers = astuple(instruction)
    integer = a == INT8
    sums, count = "int32" if integer else "float", n // 2
    # Floats take a sign for each operand, and 16-bit ones in shared memory a transpose flag too.
    in_shared = map(int, transposes[a_in_registers:]) if bits(a) == 16 else []
    flags = [] if integer else [1, 1, *in_shared]
    name = (
        f"wgmma.mma_async.sync.aligned.m64n{n}k{256 // bits(a)}"
        f".{'s32' if integer else 'f32'}.{_PTX_TYPES[a]}.{_PTX_TYPES[b]}"
    )
    parameter, inputs, of_a = "uint64 a", '"l"(a)', f"%{count + 2}"
    if a_in_registers:
        parameter, inputs = "const uint32 (&a)[4]", ", ".join(f'"r"(a[{i}])' for i in range(4))
        of_a = _vector(range(count + 2, count + 6))
    operands = ", ".join([_vector(range(count)), of_a, f"%{count}", "p", *map(str, flags)])
    outputs = ", ".join(f'"+{"r" if integer else "f"}"(d[{index}])' for index in range(count))
    return f"""\
  static JC_DEVICE void multiply({sums} (&d)[{count}], {parameter}, uint64 b, bool accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.u32 p, %{count + 1}, 0; {name} {operands}; }}"
                 : {outputs}
                 : "l"(b), "r"(uint32(accumulate)), {inputs});
  }}
"""


def _vector(operands: range) -> str:
    return f"{{{', '.join(f'%{index}' for index in operands)}}}"


def element_name(dtype: DType) -> str:
    return "TFloat32" if dtype == FLOAT32 else CPP_NAMES[dtype]
