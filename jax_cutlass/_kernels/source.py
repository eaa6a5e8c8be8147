"""Prints the few lines of CUDA C++ that turn the templates into a kernel."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from jax_cutlass._base.dtypes import CPP_NAMES
from jax_cutlass._epilogue.printer import print_functor
from jax_cutlass._epilogue.scaling import as_linear_scaling
from jax_cutlass._kernels import ports
from jax_cutlass._kernels.parameter import Parameter
from jax_cutlass._kernels.problem import Factor, Problem
from jax_cutlass._kernels.work import Work


@dataclass(frozen=True)
class Source:
    kernel_name: str
    text: str
    # Printed headers, as (name, text).
    headers: tuple[tuple[str, str], ...] = ()


def _functor(problem: Problem) -> str:
    form = as_linear_scaling(problem.program)
    if form is not None and len(problem.operands) == form.operands and problem.products == 1:
        scalars = problem.operands[: form.scalars]
        if not any(tensor.row_stride or tensor.column_stride for tensor in scalars):
            flags = ", ".join(str(flag).lower() for flag in (form.has_alpha, form.has_source))
            return f"using Generated = LinearScaling<{CPP_NAMES[problem.accumulator]}, {flags}>;\n"
    dtypes = [tensor.dtype for tensor in problem.operands]
    return print_functor(
        problem.program, problem.accumulator, problem.products, dtypes, problem.typical
    )


@dataclass(frozen=True)
class Outline:
    """What a family says of a GEMM kernel: its C++ types, and how it is launched."""

    # Under jax_cutlass/, without the extension.
    headers: tuple[str, ...]
    mainloop: str
    # The template that takes the main loop and the epilogue.
    kernel: str
    blocks: int
    threads: int
    shared_bytes: int
    # The (rows, columns) in which TMA loads A and each B. Empty if it does not.
    boxes: tuple[tuple[int, int], ...] = ()
    # A C++ type, in which {} stands for the usual epilogue.
    epilogue: str = "{}"
    printed_headers: tuple[tuple[str, str], ...] = ()
    # The template that knows which accumulators a lane holds.
    fragments: str = "FragmentIterator"
    # Whether clusters claim their units from a counter, and not in a fixed turn.
    claims_units: bool = False


def desc_type(factors: Sequence[Factor], epilogue_tensors: int) -> str:
    desc = f"GemmDesc<{len(factors[0].batch_strides)}, {len(factors) - 1}, {epilogue_tensors}>"
    return f"WithScales<{desc}>" if any(factor.scale_tensors for factor in factors) else desc


def kernel_text(
    name: str,
    headers: Iterable[str],
    body: str,
    threads: int,
    shared_bytes: int,
    parameter: Parameter,
    resident_blocks: int = 1,
) -> str:
    """`body` defines Kernel and Arguments. The text asserts what the host assumes of them."""
    includes = "".join(f"#include <jax_cutlass/{header}.h>\n" for header in sorted(set(headers)))
    return f"""{includes}
using namespace jax_cutlass;

{body}
static_assert(Kernel::kThreads == {threads});
static_assert(Kernel::kSharedBytes == {shared_bytes});
{parameter.assertions()}
JC_KERNEL({name}, Arguments, Kernel::kThreads, {resident_blocks}) {{ Kernel::run(arguments); }}
"""


def gemm_source(work: Work, outline: Outline, parameter: Parameter) -> Source:
    problem, tiling = work.problem, work.tiling
    all_ports = ports.ports_for(problem, tiling)
    headers = ["core/approximate", "core/math", "epilogue/epilogue", *outline.headers]
    headers += [f"epilogue/{port.header}" for port in all_ports]
    maps = (1 + len(problem.later_terms)) * len(outline.boxes) + sum(
        port.uses_tma for port in all_ports
    )
    desc = desc_type(problem.factors, len(all_ports))
    if any(tensor.is_gathered for tensor in (*problem.factors, *problem.operands)):
        desc = f"WithIndices<{desc}, {len(problem.factors) + len(all_ports)}>"
    arguments = [desc, str(maps)]
    header, scheduler, _ = work.scheduler or ("gemm/tile_scheduler", "SchedulerParams", None)
    headers.append(header)
    scheduler = f"WithReciprocals<{scheduler}>"
    if problem.later_terms:
        scheduler = f"WithFurtherTerms<{scheduler}, {len(problem.later_terms)}>"
    if outline.claims_units:
        scheduler = f"WithCounter<{scheduler}>"
    arguments.append(scheduler)

    operands = ", ".join(map(str, all_ports[: len(problem.operands)]))
    results = ", ".join(map(str, all_ports[len(problem.operands) :]))
    epilogue = outline.epilogue.format("Epilogue<Traits>")
    body = f"""{_functor(problem)}
using Mainloop = {outline.mainloop};
using Fragments = {outline.fragments}<Mainloop::Accumulators, {tiling.slice_columns}>;
using Operands = List<{operands}>;
using Results = List<{results}>;
using Traits = EpilogueTraits<Fragments, Generated, Operands, Results>;
using Kernel = {outline.kernel}<Mainloop, {epilogue}>;
using Arguments = GemmArguments<{", ".join(arguments)}>;
"""
    name = f"jax_cutlass_{tiling.kernel}_{tiling.tile_m}x{tiling.tile_n}"
    text = kernel_text(name, headers, body, outline.threads, outline.shared_bytes, parameter)
    return Source(name, text, outline.printed_headers)
