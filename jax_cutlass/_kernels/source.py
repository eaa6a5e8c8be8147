"""Prints the few lines of CUDA C++ that turn the templates into a kernel."""

from dataclasses import dataclass

from jax_cutlass._base.dtypes import CPP_NAMES, bits
from jax_cutlass._epilogue.printer import print_functor
from jax_cutlass._epilogue.scaling import as_linear_scaling
from jax_cutlass._kernels import hopper, portable, ports, wgmma
from jax_cutlass._kernels.config import Tiling
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.problem import Problem, Tensor

_PORT_HEADERS = {
    "TmaOperand": "tma_ports",
    "TmaResult": "tma_ports",
    "MatrixResult": "matrix_result",
    "PerRowReduction": "reductions",
    "PerColumnReduction": "reductions",
}


@dataclass(frozen=True)
class Source:
    kernel_name: str
    text: str
    # Printed headers, as (name, text).
    headers: tuple[tuple[str, str], ...] = ()


@dataclass(frozen=True)
class Footprint:
    """What the host assumes of a kernel. The source asserts that the templates agree."""

    threads: int
    shared_bytes: int
    parameter_bytes: int


def _functor(problem: Problem) -> str:
    form = as_linear_scaling(problem.program)
    if form is not None and len(problem.operands) == form.operands and problem.products == 1:
        scalars = problem.operands[: form.scalars]
        if not any(tensor.row_stride or tensor.column_stride for tensor in scalars):
            flags = ", ".join(str(flag).lower() for flag in (form.has_alpha, form.has_source))
            return f"using Generated = LinearScaling<{CPP_NAMES[problem.accumulator]}, {flags}>;\n"
    dtypes = [tensor.dtype for tensor in problem.operands]
    return print_functor(problem.program, problem.accumulator, problem.products, dtypes)


def _kernel(name: str, headers: list[str], body: str, footprint: Footprint) -> str:
    includes = "".join(f"#include <jax_cutlass/{header}.h>\n" for header in sorted(set(headers)))
    return f"""{includes}
using namespace jax_cutlass;

{body}
static_assert(Kernel::kThreads == {footprint.threads});
static_assert(Kernel::kSharedBytes == {footprint.shared_bytes});
static_assert(sizeof(Arguments) == {footprint.parameter_bytes});

JC_KERNEL({name}, Arguments, Kernel::kThreads, 1) {{ Kernel::run(arguments); }}
"""


def gemm_source(problem: Problem, tiling: Tiling, device: Device, footprint: Footprint) -> Source:
    all_ports = ports.ports_for(problem, tiling)
    headers = ["core/approximate", "core/math", "epilogue/epilogue"]
    headers += [f"epilogue/{_PORT_HEADERS.get(port.template, 'operands')}" for port in all_ports]
    printed: tuple[tuple[str, str], ...] = ()
    maps = 0
    if tiling.kernel == "hopper":
        headers.append("gemm/hopper_kernel")
        mainloop = hopper.mainloop_type(problem, tiling)
        width = problem.products * tiling.tile_n
        printed = ((wgmma.HEADER_NAME, wgmma.print_header(problem.a, problem.b[0], width)),)
        maps = 1 + problem.products + sum(port.uses_tma for port in all_ports)
    elif tiling.kernel == "sum":
        headers += ["gemm/portable_kernel", "gemm/partial_sum_mainloop"]
        mainloop = (
            f"PartialSumMainloop<{CPP_NAMES[problem.b[0].dtype]}, {problem.products}, "
            f"GemmShape<16, {tiling.tile_n}, {tiling.tile_k}>, {tiling.warps[1]}>"
        )
    else:
        headers += ["gemm/portable_kernel", f"gemm/{tiling.kernel}_mainloop"]
        mainloop = portable.mainloop_type(problem, tiling, device)

    operands = ", ".join(map(str, all_ports[: len(problem.operands)]))
    results = ", ".join(map(str, all_ports[len(problem.operands) :]))
    kernel = "HopperKernel" if tiling.kernel == "hopper" else "PortableKernel"
    desc = f"GemmDesc<{len(problem.batch)}, {problem.products}, {len(all_ports)}>"
    schedule = ""
    if problem.groups:
        headers.append("gemm/groups")
        schedule = f", GroupsAlong{problem.groups.axis.upper()}"
    epilogue = "Epilogue<Fragments, Generated, Operands, Results>"
    if deferred := hopper.deferred_slices(problem, tiling):
        headers.append("epilogue/deferring_epilogue")
        epilogue = f"DeferringEpilogue<{epilogue}, {deferred}, {len(problem.batch)}>"
    body = f"""{_functor(problem)}
using Mainloop = {mainloop};
using Fragments = FragmentIterator<Mainloop::Accumulators, {tiling.slice_columns}>;
using Operands = List<{operands}>;
using Results = List<{results}>;
using Kernel = {kernel}<Mainloop, {epilogue}>;
using Arguments = GemmArguments<{desc}, {maps}{schedule}>;
"""
    name = f"jax_cutlass_{tiling.kernel}_{tiling.tile_m}x{tiling.tile_n}"
    return Source(name, _kernel(name, headers, body, footprint), printed)


def transpose_source(tensor: Tensor, footprint: Footprint) -> Source:
    factor = f"Factor<uint{bits(tensor.dtype)}, ColumnMajor, {tensor.alignment}>"
    body = f"""using Kernel = TransposeKernel<{factor}>;
using Arguments = GemmArguments<GemmDesc<{len(tensor.batch_strides)}, 1, 1>>;
"""
    name = "jax_cutlass_transpose"
    return Source(name, _kernel(name, ["gemm/transpose_kernel"], body, footprint))


def group_table_source(batch_rank: int, footprint: Footprint) -> Source:
    body = f"""using Kernel = GroupTableKernel;
using Arguments = GemmArguments<GemmDesc<{batch_rank}, 1, 1>>;
"""
    name = "jax_cutlass_group_table"
    return Source(name, _kernel(name, ["gemm/group_table_kernel"], body, footprint))
