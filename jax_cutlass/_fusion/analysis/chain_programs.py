"""Writes a chain's kernels as one JAX function of all that they read."""

import functools
from collections.abc import Container, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Var

from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, HALVES, DType
from jax_cutlass._base.jaxprs import read
from jax_cutlass._base.labels import Labels, drop_unit_axes, labels_of, spread
from jax_cutlass._epilogue.chains.graph import ChainGraph, Store
from jax_cutlass._epilogue.chains.passes import Passes
from jax_cutlass._epilogue.chains.sources import SourceTable
from jax_cutlass._epilogue.chains.tile_masks import ABSORBING
from jax_cutlass._epilogue.front_end import Operand, Reduction
from jax_cutlass._epilogue.operations import is_discontinuous
from jax_cutlass._epilogue.program import Builder, Program
from jax_cutlass._fusion.analysis.chain_sites import ChainSite
from jax_cutlass._fusion.analysis.dataflow import Graph
from jax_cutlass._fusion.analysis.replacement import Replacement, Values
from jax_cutlass._fusion.analysis.rounding import add_unrounded, shows_two_numbers
from jax_cutlass._primitive.chains.runner import PassRunner
from jax_cutlass._primitive.chains.spec import ChainSpec


def chain_passes(site: ChainSite, constants: Mapping[Var, Any], flow: Graph) -> Passes:
    # A checkpoint may compute the region's values elsewhere too. So may a program that compares
    # something with their maximum.
    extremes = (x.result for x in site.graph.region.reductions if x.reducer.selects)
    is_repeated = flow.outer.recomputes or not flow.compared.isdisjoint(extremes)
    return Passes(site.graph, constants, (), functools.partial(_rounded, site.graph, is_repeated))


def _rounded(
    graph: ChainGraph, is_repeated: bool, program: Program, operands: Sequence[Operand]
) -> Program:
    """Keeps 16-bit values in float32, but for those that are compared or that others may see.

    Statistics and all that follows from them stay in float32 even through casts. A maximum that is
    rounded down could make `exp` overflow.
    """
    sources, nodes = SourceTable(graph, operands, program.nodes), list(enumerate(program.nodes))
    tests = [number for number, node in nodes if is_discontinuous(node.operation, node.dtype)]
    outputs = zip(graph.items, program.outputs, strict=True)
    stored = (output for item, output in outputs if isinstance(item, Store))
    seen = program.ancestors([*(x for x in tests if sources[x].has_product), *stored])
    results = {id(reduction.result) for reduction in graph.region.reductions}
    extremes = {x.result for x in graph.region.reductions if x.reducer.selects}
    # A maximum that comes back from XLA, as through `pmax`, has been rounded on its way.
    others = (atom for atom, _ in operands if atom is not None and id(atom) not in results)
    is_shared = is_repeated or any(extremes & graph.needs(atom) for atom in others)
    late = set[int]()
    for number, node in nodes:
        is_result = node.operation == "operand" and id(operands[node.detail].atom) in results
        follows = is_result or not late.isdisjoint(node.arguments)
        if follows and node.operation != "bitcast_convert_type":
            late.add(number)
    widened = (node._replace(dtype=FLOAT32) if number in late else node for number, node in nodes)
    if shows_two_numbers(Program(tuple(widened), program.outputs), ()):
        seen = set(range(len(nodes)))
    elif is_shared:
        # Of a softmax, only the scores must match a maximum that was taken elsewhere.
        ends = zip(graph.items, program.outputs, strict=True)
        seen |= program.ancestors(x for item, x in ends if not extremes or item.result in extremes)
    written = {
        number
        for number, node in nodes
        if node.operation == "bitcast_convert_type"
        or (number not in late and (number in seen or not sources[number].has_product))
    }
    builder = Builder()
    products = [builder.add("product", (), FLOAT32, i) for i in range(len(graph.products))]
    masked = set(_biased_scores(program, sources)) - late if extremes else ()
    return builder.finish(add_unrounded(builder, program, products, masked, written, late))


def _biased_scores(program: Program, sources: SourceTable) -> Iterator[int]:
    """Yields the 16-bit sums in which a mask such as -1e4 may absorb the scores.

    They must be rounded, or a row with no key would keep its unmasked softmax. A mask that is low
    enough to absorb float32 too needs no rounding.
    """
    for number, node in enumerate(program.nodes):
        biases = [x for x in node.arguments if not sources[x].has_product]
        if node.operation in ("add", "sub") and node.dtype in HALVES and len(biases) == 1:
            parts = (program.nodes[x] for x in program.ancestors(biases))
            if not any(
                x.operation == "constant" and abs(float(x.value)) >= -ABSORBING for x in parts
            ):
                yield number


def chain_replacement(
    site: ChainSite, passes: Passes, differentiable: Container[Var]
) -> Replacement:
    """Some inputs may follow from outputs, as the cotangent of attention does from its result."""
    graph = site.graph
    reduced = {id(reduction.result) for reduction in graph.region.reductions}
    atoms = [atom for atom, _ in passes.operands if atom is not None and id(atom) not in reduced]
    atoms += [atom for atom, _ in graph.all_factors if atom is not None]
    outputs = {item.result: (item, item.result_axes) for item in graph.items}
    for item in graph.items:
        if item.result in site.written:
            var, axes = site.written[item.result]
            outputs[var] = item, axes

    def function(values: Values) -> list[jax.Array]:
        first, factors = _first_products(site, values)
        runner = PassRunner(
            passes,
            first,
            factors,
            site.dtypes,
            differentiable,
            lambda atom: read(atom, values),
            site.constraints.apply,
        )
        for each in passes.in_order:
            assert not isinstance(each, Reduction)
            runner.run(each)
        return [runner.value(item, var, axes) for var, (item, axes) in outputs.items()]

    signature = _signature(site, passes, differentiable)
    return Replacement.in_steps(site.anchor, function, atoms, list(outputs), signature)


def _signature(site: ChainSite, passes: Passes, differentiable: Container[Var]) -> list[Any]:
    """The program stands for the region's equations, and for the constants that it has folded."""
    graph = site.graph
    read = (atom for atom, _ in (*passes.operands, *graph.all_factors) if atom is not None)
    needs = [[item.result in needed for item in graph.items] for needed in map(graph.needs, read)]
    items = [(type(item), vars(item), item.result in differentiable) for item in graph.items]
    return [
        vars(site) | {"graph": None, "constraints": vars(site.constraints)},
        vars(graph) | {"region": None, "element_maps": None, "items": items, "needs": needs},
        Program(tuple(passes.builder.nodes), ()),
        passes.nodes,
        passes.operands,
    ]


def _first_products(site: ChainSite, values: Values) -> tuple[ChainSpec, list[jax.Array]]:
    """Returns the call that has only the first products, and its inputs."""
    graph, arrays, inputs = site.graph, list[jax.Array](), list[Labels]()
    places: dict[tuple[int, Labels, DType], int] = {}

    def place_of(factor: Operand, side: int, product: Var) -> int:
        (atom, axes), dtype = factor, site.dtypes[product].factors
        assert atom is not None
        own = labels_of(axes)
        # A single row has no axis of its own, and nor has the K of an outer product.
        missing = [label for label in (side, site.widths[product]) if label not in own]
        labels = (*missing[:1], *own, *missing[1:]) if side in missing else (*own, *missing)
        if (key := (id(atom), labels, dtype)) not in places:
            places[key] = len(arrays)
            array = drop_unit_axes(read(atom, values), axes).astype(dtype)
            arrays.append(spread(array, own, labels))
            inputs.append(labels)
        return places[key]

    products = [
        ((place_of(of_rows, graph.row, var), place_of(of_columns, graph.column, var)),)
        for var, (of_rows, of_columns) in graph.factors.items()
    ]
    space, empty = tuple(range(graph.column + 1)), Program((), ())
    spec = ChainSpec(tuple(inputs), space, graph.row, graph.column, (*products,), empty, ())
    # Under a named algorithm, JAX itself rounds a cotangent to the factors' dtype.
    is_named = not isinstance(site.anchor.params["precision"], tuple | None)
    is_wide = not is_named and any(own.has_wide_cotangent for own in site.dtypes.values())
    has_float32_scores = (
        graph.has_softmax
        and not is_named
        and all(own.factors == BFLOAT16 for own in site.dtypes.values())
        and any(site.dtypes[var].result == FLOAT32 for var in graph.factors)
    )
    return replace(spec, has_wide_cotangents=is_wide, has_float32_scores=has_float32_scores), arrays
