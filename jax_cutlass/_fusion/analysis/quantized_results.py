"""Finds the quantisers whose work the call before them could do in its epilogue.

A warp holds whole blocks along a tile's rows, so it can find their scales. A transposed copy, or
one with a scale for each whole line, takes a quantiser, which may as well write the others too.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, aval_of, variables
from jax_cutlass._base.labels import Labels
from jax_cutlass._base.placement import varying_axes
from jax_cutlass._epilogue.program import Builder, keep, with_operands
from jax_cutlass._epilogue.results import QUANTIZED_PARTS, Result
from jax_cutlass._fusion.analysis.assemblies import behind_reshapes, sole_source
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._kernels.problem import BLOCK
from jax_cutlass._primitive.core import gemm, gemm_p
from jax_cutlass._primitive.float8.quantizer import Quantizer, quantize_p
from jax_cutlass._primitive.gemm_spec import GemmSpec


@dataclass(frozen=True)
class Merger:
    """A call and a quantiser, and the one call that does the work of both."""

    call: JaxprEqn
    quantizer: JaxprEqn
    spec: GemmSpec
    inputs: Sequence[Atom]
    outputs: Sequence[Var]

    @property
    def types(self) -> list[ShapedArray]:
        """The types of the inputs, reshaped as the spec takes them."""
        pairs = zip(self.spec.shapes(_sizes(self.call)), self.inputs, strict=True)
        return [ShapedArray(shape, aval_of(atom).dtype) for shape, atom in pairs]

    def run(self, *arrays: Any) -> list[jax.Array]:
        inputs = (lax.reshape(x, aval.shape) for x, aval in zip(arrays, self.types, strict=True))
        pairs = zip(gemm(self.spec, *inputs), self.outputs, strict=True)
        return [lax.reshape(result, aval_of(var).shape) for result, var in pairs]


def mergers_in(flow: Dataflow, readers: Mapping[Var, int]) -> Iterator[Merger]:
    for eqn in filter(_has_only_blocks_of_rows, flow.equations):
        stage = flow.stage(eqn.outvars[0])
        if stage < 0 or not _runs_beside(call := flow.regions[stage].site.equations[0], eqn):
            continue
        places: dict[Atom, int] = {var: place for place, var in enumerate(call.outvars)}
        late = [var for var in variables(eqn.invars) if flow.stage(var) == stage]
        if all(behind_reshapes(flow, var) in places for var in late):
            results = {var: places[behind_reshapes(flow, var)] for var in late}
            consumed = {results[var] for var in late if sole_source(flow, var, readers)}
            if merger := _merger(call, eqn, results, consumed):
                yield merger


def _has_only_blocks_of_rows(eqn: JaxprEqn) -> bool:
    """Whether an equation is a quantiser whose copies are unpadded, with blocks along rows."""
    if eqn.primitive is not quantize_p:
        return False
    is_padded = aval_of(eqn.outvars[0]).size > max(aval_of(atom).size for atom in eqn.invars)
    copies = eqn.params["quantizer"].copies
    return not is_padded and all(copy.has_blocks and not copy.is_transposed for copy in copies)


def _runs_beside(call: JaxprEqn, quantizer: JaxprEqn) -> bool:
    if call.primitive is not gemm_p or call.params["spec"].quantizes or call.ctx != quantizer.ctx:
        return False
    ours, theirs = (varying_axes(map(aval_of, eqn.outvars)) for eqn in (call, quantizer))
    atoms = [*call.outvars, *quantizer.invars]
    is_explicit = any(aval_of(atom).sharding.mesh.explicit_axes for atom in atoms)
    return ours == theirs and has_one_device(atoms) and not is_explicit


def _sizes(call: JaxprEqn) -> dict[int, int]:
    return dict(call.params["spec"].sizes([aval_of(atom).shape for atom in call.invars]))


def _merger(
    call: JaxprEqn, eqn: JaxprEqn, results: Mapping[Var, int], consumed: set[int]
) -> Merger | None:
    """Returns one call that does the work of a call and of the quantiser `eqn`, if there is one.

    `results` places the quantiser's operands among the call's results. Nothing else reads the
    results in `consumed`, so the merged call does not write them.
    """
    spec: GemmSpec = call.params["spec"]
    quantizer: Quantizer = eqn.params["quantizer"]
    labels, sizes = spec.results[min(results.values())].labels, _sizes(call)
    are_whole = all(
        replace(spec.results[place], is_stacked=False) == Result(labels)
        and aval_of(var).size == aval_of(eqn.outvars[0]).size
        for var, place in results.items()
    )
    if not are_whole or sizes[labels[-1]] % BLOCK:
        return None

    builder, operands, inputs, numbers = Builder(), list(spec.operands), list(call.invars), []
    outputs = builder.inline(spec.program, keep)
    shape = list(quantizer.sizes(list(map(aval_of, eqn.invars))).values())
    for atom, axes in zip(eqn.invars, quantizer.operands, strict=True):
        if isinstance(atom, Var) and atom in results:
            numbers.append(outputs[results[atom]])
        elif (operand := _labels_in_call(axes, shape, labels, sizes)) is not None:
            numbers.append(builder.add("operand", (), aval_of(atom).dtype, len(operands)))
            operands.append(operand)
            inputs.append(atom)
        else:
            return None
    factors = builder.inline(quantizer.program, with_operands(numbers))

    stores = list(zip(call.outvars, outputs, spec.results, strict=True))
    stores = [store for place, store in enumerate(stores) if place not in consumed]
    written = iter(eqn.outvars)
    stores += [
        (next(written), factors[copy.output], Result(labels, ends_narrow=True, quantized=part))
        for copy in quantizer.copies
        for part in QUANTIZED_PARTS
    ]
    names, stored, ways = zip(*stores, strict=True)
    merged = replace(spec, program=builder.finish(stored), operands=tuple(operands), results=ways)
    return Merger(call, eqn, merged, inputs, names)


def _labels_in_call(
    axes: Labels, shape: Sequence[int], labels: Labels, sizes: Mapping[int, int]
) -> Labels | None:
    """Returns the call's labels for these axes of a quantiser, or None if a reshape mixes them."""
    if len(axes) in (0, len(shape)):
        return labels if axes else ()
    real = [label for label in labels if sizes[label] != 1]
    return tuple(real[axis] for axis in axes) if [sizes[x] for x in real] == shape else None
