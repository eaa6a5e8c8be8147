"""Prints arch/wgmma_instructions.h, the wrapper of the one wgmma that a kernel uses."""

from jax_cutlass._base.dtypes import BFLOAT16, CPP_NAMES, E4M3, E5M2, FLOAT16, FLOAT32, INT8, bits
from jax_cutlass._kernels.problem import Tensor

HEADER_NAME = "jax_cutlass/arch/wgmma_instructions.h"

_PTX_TYPES = {
    FLOAT16: "f16",
    BFLOAT16: "bf16",
    FLOAT32: "tf32",
    INT8: "s8",
    E4M3: "e4m3",
    E5M2: "e5m2",
}


def print_header(a: Tensor, b: Tensor, n: int) -> str:
    transposes = [not tensor.rows_contiguous for tensor in (a, b)]
    integer = a.dtype == INT8
    sums, count = "int32" if integer else "float", n // 2
    # Floats take a sign for each operand, and 16-bit ones a transpose flag as well.
    flags = [] if integer else [1, 1, *(map(int, transposes) if bits(a.dtype) == 16 else [])]
    instruction = (
        f"wgmma.mma_async.sync.aligned.m64n{n}k{256 // bits(a.dtype)}"
        f".{'s32' if integer else 'f32'}.{_PTX_TYPES[a.dtype]}.{_PTX_TYPES[b.dtype]}"
    )
    registers = ", ".join(f"%{index}" for index in range(count))
    operands = ", ".join([f"{{{registers}}}", f"%{count}", f"%{count + 1}", "p", *map(str, flags)])
    outputs = ", ".join(f'"+{"r" if integer else "f"}"(d[{index}])' for index in range(count))
    key = ", ".join(
        [element_name(a), element_name(b), str(n), *(str(t).lower() for t in transposes)]
    )
    return f"""\
#pragma once

namespace jax_cutlass::arch {{

template <>
struct Wgmma<{key}> {{
  static JC_DEVICE void multiply({sums} (&d)[{count}], uint64 a, uint64 b, bool accumulate) {{
    asm volatile("{{ .reg .pred p; setp.ne.u32 p, %{count + 2}, 0; {instruction} {operands}; }}"
                 : {outputs}
                 : "l"(a), "l"(b), "r"(uint32(accumulate)));
  }}
}};

}}  // namespace jax_cutlass::arch
"""


def element_name(tensor: Tensor) -> str:
    return "TFloat32" if tensor.dtype == FLOAT32 else CPP_NAMES[tensor.dtype]
