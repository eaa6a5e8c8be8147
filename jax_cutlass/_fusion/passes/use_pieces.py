"""Lets kernels read slices and write the parts of a concatenation where they lie.

a, b = gemm(dy, w[:, :n], g, u); concatenate([a, b])    ->    one call, which reads `w` itself
gemm(concatenate([x, thin]), concatenate([w, b]))       ->    one call, whose K has two terms
"""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, aval_of, variables
from jax_cutlass._fusion.analysis.assemblies import Assembly, behind_reshapes, sole_source
from jax_cutlass._fusion.analysis.dataflow import Dataflow, Producers
from jax_cutlass._fusion.analysis.placements import (
    assemblies_in,
    fits,
    has_one_device,
    meet_pieces,
    numbered,
    reading_in_place,
)
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.pieces import Call, Window, pieces_p


def use_pieces(body: Body) -> Body:
    ours = {eqn for eqn in body.equations if eqn.primitive is gemm_p}
    if not (body.policy.works_in_place and ours and meet_pieces(Producers(body.equations), ours)):
        return body
    flow = body.flow
    calls = {
        eqn: replace(
            reading_in_place(flow, site),
            results=tuple(Window(var, aval_of(var).shape) for var in eqn.outvars),
        )
        for eqn in flow.equations
        if eqn.primitive is gemm_p and (site := flow.site_of(eqn))
        if not site.spec.quantizes
    }
    groups = {eqn: [eqn] for eqn in calls}
    readers = body.count_readers()
    # A kernel that takes the parts as terms of its K needs each as an array of its own.
    terms = (window.array for call in calls.values() if call.later_terms for window in call.read)
    readers.update(variables(behind_reshapes(flow, atom) for atom in terms))
    for assembly in assemblies_in(flow):
        if writers := _writing(flow, assembly, calls, readers):
            calls |= writers
            first, *others = writers
            groups[first] += [groups.pop(other)[0] for other in others]
    replacements = [
        _replacement(first, joined)
        for first, group in groups.items()
        if any(map(_has_pieces, joined := [calls[eqn] for eqn in group]))
    ]
    return splice(body, replacements)


def _has_pieces(call: Call[Atom]) -> bool:
    return bool(call.later_terms) or not all(w.is_whole for w in (*call.read, *call.results))


def _writing(
    flow: Dataflow,
    assembly: Assembly,
    calls: Mapping[JaxprEqn, Call[Atom]],
    readers: Mapping[Var, int],
) -> dict[JaxprEqn, Call[Atom]]:
    """Returns the calls that would write an assembly's parts in place, if all of them can."""
    writers: dict[JaxprEqn, Call[Atom]] = {}
    for part, window in zip(assembly.parts, assembly.windows, strict=True):
        source = sole_source(flow, part, readers)
        if source is None or (eqn := flow.producer(source)) is None or eqn not in calls:
            return {}
        call, placed = writers.get(eqn, calls[eqn]), replace(window, shape=aval_of(source).shape)
        results = tuple(placed if old.array is source else old for old in call.results)
        if all(result is not placed for result in results):
            return {}
        writers[eqn] = replace(call, results=results)
    # Kernels become one equation, so no other result of theirs may be waited for.
    are_apart = all(len(eqn.outvars) == 1 and has_one_device(eqn.outvars) for eqn in writers)
    return writers if (len(writers) == 1 or are_apart) and all(map(fits, writers.values())) else {}


def _replacement(anchor: JaxprEqn, calls: Sequence[Call[Atom]]) -> Replacement:
    renamed, read, written = numbered(calls)
    types = tuple(map(aval_of, written))
    function = functools.partial(pieces_p.bind, calls=tuple(renamed), types=types)
    return Replacement(anchor, function, read, variables(written), signature=renamed)
