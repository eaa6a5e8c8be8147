"""Finds which slices and concatenations around a kernel need never be copied."""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import accumulate
from typing import Any

from jax.extend.core import JaxprEqn, Var
from jax.sharding import get_abstract_mesh

from jax_cutlass._base.graphs import reach
from jax_cutlass._base.jaxprs import Atom, aval_of, size_in_bytes, variables
from jax_cutlass._base.labels import labels_of
from jax_cutlass._base.placement import divided_axes
from jax_cutlass._fusion.analysis.assemblies import (
    Assembly,
    all_assemblies,
    assembly_of,
    behind_reshapes,
    is_piecewise,
    is_reshape,
    window_of,
)
from jax_cutlass._fusion.analysis.dataflow import Dataflow, Producers
from jax_cutlass._fusion.analysis.dot_sites import DotSite
from jax_cutlass._fusion.analysis.equations import needed_in_memory
from jax_cutlass._fusion.analysis.routes import before_pvary, picks_rows
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._kernels.device import H100
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._kernels.problem import TERM_STEP_BYTES, VECTOR_BITS
from jax_cutlass._kernels.tiling import UnfitError
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import Input, is_product
from jax_cutlass._primitive.lowering.local_problem import problem_in_place
from jax_cutlass._primitive.pieces import Call, MisplacedError, Shape, Window
from jax_cutlass._primitive.sharding.assignment import auto_size

# Each term takes tensor maps among the kernel's parameters, and a branch in its loads.
MOST_TERMS = 4
# Each term but the last is rounded up to whole steps of K. That may add this share to the work.
_MOST_WASTE = 1 / 32
# A slice of one entry from a longer first axis is an index into a stack, which XLA does not copy.
_LONGEST_PACKED_AXIS = 4


def numbered(calls: Sequence[Call[Atom]]) -> tuple[list[Call[int]], list[Atom], list[Atom]]:
    """Returns the calls as the primitive takes them, and the atoms that they read and write."""
    read, written = (
        {id(x): x for call in calls for window in getattr(call, side) for x in window.arrays}
        for side in ("read", "results")
    )
    renamed = [
        call.renamed(lambda atom: list(read).index(id(atom)), lambda x: list(written).index(id(x)))
        for call in calls
    ]
    return renamed, list(read.values()), list(written.values())


def fits(call: Call[Atom]) -> bool:
    (renamed,), read, written = numbered([call])
    plain = replace(renamed, spec=renamed.spec.without_rules())
    avals, types = (tuple(map(aval_of, atoms)) for atoms in (read, written))
    return _fits(plain, avals, types, get_abstract_mesh())


@functools.lru_cache(maxsize=1024)
def _fits(call: Call[int], avals: tuple[Any, ...], types: tuple[Any, ...], _: Any) -> bool:
    """The last argument is the current mesh, which counts if no input has one."""
    try:
        problem = problem_in_place(call, avals, types).folded.problem
        if problem.picks_rows and call.spec.config != GemmConfig():
            # A user's config may be for a kernel that cannot pick them.
            choose(problem, call.spec.config, H100)
    except (MisplacedError, UnfitError):
        return False
    return True


def has_one_device(atoms: Sequence[Atom]) -> bool:
    """Whether each value is known to lie on one device, or is a shard inside `shard_map`."""
    meshes = {aval_of(atom).sharding.mesh for atom in atoms}
    sizes = (mesh.shape[name] for mesh in meshes for name in mesh.explicit_axes)
    return has_known_shards(atoms) and all(size == 1 for size in sizes)


def has_known_shards(atoms: Sequence[Atom]) -> bool:
    """Whether no Auto axis may divide these values, which XLA would decide after tracing."""
    return all(auto_size(aval_of(atom).sharding.mesh) == 1 for atom in atoms)


def reading_in_place(flow: Dataflow, site: DotSite) -> Call[Atom]:
    """Returns the site's own call, with as many of its inputs read in place as a kernel can."""
    call = Call(site.spec, tuple(Window(x.atom, x.shape) for x in site.inputs))
    call = next(filter(fits, _with_terms(flow, site, call)), call)
    call = next(filter(fits, _with_both_halves(flow, call)), call)
    for index, plain in enumerate(call.read):
        if plain.axis is None and (window := _range_of(flow, plain) or _rows_of(flow, site, plain)):
            call = next(filter(fits, [_reading(call, index, window)]), call)
    return call


def _with_both_halves(flow: Dataflow, call: Call[Atom]) -> Iterator[Call[Atom]]:
    """Yields a pair with both Bs in place at once. If those alternate, neither fits by itself."""
    plain = call.spec.named(call.inputs).values[1:]
    halves = [half for x in plain if x.axis is None and (half := _range_of(flow, x))]
    if len(halves) == 2 and _is_off_any_mesh([half.array for half in halves]):
        yield _reading(_reading(call, 1, halves[0]), 2, halves[1])


def _is_off_any_mesh(atoms: Sequence[Atom]) -> bool:
    """Whether these values are lowered as they are, alone or inside `shard_map`."""
    return has_known_shards(atoms) and not any(
        aval_of(x).sharding.mesh.explicit_axes for x in atoms
    )


def _range_of(flow: Dataflow, plain: Window[Atom]) -> Window[Atom] | None:
    window = window_of(flow, plain.array, plain.shape)
    if window is None or not isinstance(window.array, Var):
        return None
    whole = aval_of(window.array).shape
    if window.axis == 0 and window.range_shape(whole)[0] == 1 and whole[0] > _LONGEST_PACKED_AXIS:
        return None
    return replace(window, is_read_whole=any(map(is_product, flow.users[window.array])))


def _rows_of(flow: Dataflow, site: DotSite, plain: Window[Atom]) -> Window[Atom] | None:
    """Returns a grouped product's input as rows of another array, if that saves their copy."""
    source = before_pvary(flow, behind_reshapes(flow, plain.array))
    gather = site.spec.ragged and flow.producer(source)
    if not gather or not picks_rows(gather) or aval_of(source).shape != plain.shape:
        return None

    def is_copy(eqn: JaxprEqn) -> bool:
        return is_reshape(eqn) or eqn.primitive.name == "pvary"

    copies = reach(gather.outvars, lambda x: [e.outvars[0] for e in flow.users[x] if is_copy(e)])
    readers = (eqn for var in copies for eqn in flow.users[var] if not is_copy(eqn))
    # XLA gathers again inside its own kernels, but a dot or a loop needs the copy anyway.
    if not flow.outputs.isdisjoint(copies) or not all(
        eqn.primitive is gemm_p or not set(needed_in_memory(eqn)).intersection(copies)
        for eqn in readers
    ):
        return None
    window = Window(gather.invars[0], plain.shape, indices=gather.invars[1])
    return window if _is_off_any_mesh(gather.outvars) else None


def _reading(call: Call[Atom], index: int, window: Window[Atom]) -> Call[Atom]:
    windows = iter([*call.read[:index], window, *call.read[index + 1 :]])
    inputs, *later_terms = (
        tuple(next(windows) for _ in term) for term in (call.inputs, *call.later_terms)
    )
    return replace(call, inputs=inputs, later_terms=tuple(later_terms))


def _with_terms(flow: Dataflow, site: DotSite, call: Call[Atom]) -> Iterator[Call[Atom]]:
    """Yields the call as a sum, in each way that a concatenation along K divides it."""
    factors = site.spec.named(site.inputs).values
    if any(factor.dtype != aval_of(factor.atom).dtype for factor in factors):
        return
    divisions = [_division(flow, site, factor) for factor in factors]
    k = math.prod(site.sizes[label] for label in site.spec.contracted)
    itemsize = factors[0].dtype.itemsize
    step = TERM_STEP_BYTES // itemsize
    for label, sizes in dict.fromkeys(found[:2] for found in divisions if found):
        lengths = [k * size // sum(sizes) for size in sizes]
        is_dense = sum(-length % step for length in lengths[:-1]) <= _MOST_WASTE * k
        is_aligned = not any(length * itemsize * 8 % VECTOR_BITS for length in lengths)
        if len(sizes) <= MOST_TERMS and is_dense and is_aligned:
            parts = (
                [behind_reshapes(flow, part) for part in found[2]]
                if found and found[:2] == (label, sizes)
                else ()
                for found in divisions
            )
            columns = [_parts(x, label, sizes, y) for x, y in zip(factors, parts, strict=True)]
            first, *later = zip(*columns, strict=True)
            yield replace(call, inputs=first + call.inputs[len(first) :], later_terms=tuple(later))


def _division(flow: Dataflow, site: DotSite, factor: Input) -> tuple[int, Shape, Any] | None:
    """Returns the label, sizes and parts of a concatenation along K that only this site reads."""
    assembly = assembly_of(flow, behind_reshapes(flow, factor.atom))
    if assembly is None or (found := assembly.along(aval_of(factor.atom).shape)) is None:
        return None
    readers = {eqn for var in reshapes_of(flow, assembly.whole) for eqn in flow.users[var]}
    is_private = all(eqn in site.equations or is_reshape(eqn) for eqn in readers)
    label = factor.axes[found.axis]
    if not is_private or found.repeats > 1 or label is None or label not in site.spec.contracted:
        return None
    return label, tuple(found.counts), assembly.parts


def _parts(factor: Input, label: int, sizes: Shape, parts: Sequence[Atom]) -> list[Window[Atom]]:
    """Returns a window on each of the parts, or without any, on each range of the factor."""
    place = labels_of(factor.axes).index(label)
    shapes = [(*factor.shape[:place], size, *factor.shape[place + 1 :]) for size in sizes]
    if parts:
        return list(map(Window, parts, shapes))
    axis, starts = factor.axes.index(label), accumulate(sizes, initial=0)
    pairs = zip(shapes, starts, strict=False)
    return [Window(factor.atom, shape, axis, start, is_read_whole=True) for shape, start in pairs]


def reshapes_of(flow: Dataflow, var: Var) -> list[Var]:
    """Returns the value, and every reshape of it."""
    found = reach([var], lambda x: [e.outvars[0] for e in flow.users.get(x, ()) if is_reshape(e)])
    return list(found)


def copied_factors(flow: Dataflow, site: DotSite, *, works_in_place: bool) -> list[Atom]:
    """Returns the slices and concatenations that a site's kernel cannot read in place."""
    read = reading_in_place(flow, site).read if works_in_place else None
    return [
        atom
        for atom in (factor.atom for factor in site.factors if is_piecewise(flow, factor.atom))
        if read is None or any(window.array is atom and window.axis is None for window in read)
    ]


def meet_pieces(flow: Producers, calls: set[JaxprEqn]) -> bool:
    """Whether any of these calls may read pieces of an array, or writes a part of an assembly."""
    parts = (behind_reshapes(flow, x) for assembly in all_assemblies(flow) for x in assembly.parts)
    reads_one = any(is_piecewise(flow, atom) for eqn in calls for atom in eqn.invars)
    return (
        reads_one
        or any(eqn.params["spec"].ragged for eqn in calls)
        or not calls.isdisjoint(map(flow.producer, parts))
    )


def assemblies_in(flow: Dataflow) -> Iterator[Assembly]:
    """Yields the assemblies that must be in memory, and whose parts lie whole on each device."""
    for assembly in all_assemblies(flow):
        var = assembly.whole
        is_local = has_known_shards([var]) and assembly.axis not in divided_axes(aval_of(var))
        if is_local and not flow.roots.isdisjoint(reshapes_of(flow, var)):
            yield assembly


def written_by_one_kernel(flow: Dataflow, assembly: Assembly) -> bool:
    """Whether one region has all parts of an assembly, and could write them where they belong."""
    whole = aval_of(assembly.whole)
    lines = math.prod(whole.shape[: assembly.axis])
    if any(size_in_bytes(part) // lines * 8 % VECTOR_BITS for part in assembly.parts):
        return False
    parts = variables(behind_reshapes(flow, part) for part in assembly.parts)
    if len(set(parts)) < len(assembly.parts) or len(set(map(flow.stage, parts))) > 1:
        return False
    return all(map(flow.region_with, parts))


def with_parts_as_roots(flow: Dataflow) -> Dataflow:
    """Marks an assembly's parts as stored, where kernels can write them all and spare a copy."""
    transposed = {var for region in flow.regions for var in flow.transposed_products(region)}
    for assembly in list(assemblies_in(flow)):
        parts = [behind_reshapes(flow, part) for part in assembly.parts]
        are_products = all(isinstance(part, Var) and part in transposed for part in parts)
        if written_by_one_kernel(flow, assembly) or (are_products and has_one_device(parts)):
            flow.roots.update(variables(parts))
    return flow
