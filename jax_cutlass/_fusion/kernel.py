"""Turns a choice of values to store into one call of the primitive."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax
from jax.extend.core import JaxprEqn, Var, primitives

from jax_cutlass._epilogue.capture import Result, add_unit_axes, drop_unit_axes
from jax_cutlass._epilogue.dtypes import FLOAT32, HALVES, computed_as, is_narrow_float
from jax_cutlass._epilogue.graph import Atom, variables
from jax_cutlass._epilogue.operations import aval_of
from jax_cutlass._epilogue.placement import conform
from jax_cutlass._epilogue.program import Axes, Builder, Program, keep, labels_of
from jax_cutlass._epilogue.scalarize import REDUCTIONS, Scalarizer, Step
from jax_cutlass._fusion.dataflow import Dataflow, Region
from jax_cutlass._fusion.memory import Memory
from jax_cutlass._fusion.rounding import add_unrounded
from jax_cutlass._fusion.sites import Input, Site
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.spec import Spec, product_dtype


@dataclass(frozen=True)
class Output:
    var: Var
    # The result that holds it, and its axes there. An interleaved result has no such axes.
    result: int
    axes: Axes = ()


@dataclass(frozen=True)
class Kernel:
    site: Site
    spec: Spec
    inputs: tuple[Input, ...]
    outputs: tuple[Output, ...]

    def call(self, *arrays: Any) -> list[jax.Array]:
        """From the values of `inputs` to those of `outputs`."""
        results = gemm(
            self.spec,
            *(
                drop_unit_axes(jax.lax.convert_element_type(array, source.dtype), source.axes)
                for array, source in zip(arrays, self.inputs, strict=True)
            ),
        )
        return [
            _typed_as(add_unit_axes(results[output.result], output.axes), aval_of(output.var))
            for output in self.outputs
        ]


def _typed_as(array: jax.Array, aval: Any) -> jax.Array:
    array = conform(array, aval)
    if array.dtype == aval.dtype and not aval.weak_type:
        return array
    return primitives.convert_element_type_p.bind(
        array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None
    )


def bare_kernel(site: Site) -> Kernel:
    """What the site's own equations compute."""
    outputs = [Output(var, i, site.seeds.get(var, ())) for i, var in enumerate(site.outputs)]
    return Kernel(site, site.spec, site.inputs, tuple(outputs))


@dataclass(frozen=True)
class Epilogue:
    """Some of a region's values, as a program in the dtypes that they were traced with.

    Its products are the site's outputs. Its outputs are `stored`, then what `reductions` reduce.
    """

    region: Region
    stored: tuple[Var, ...]
    reductions: tuple[JaxprEqn, ...]
    program: Program
    operands: tuple[Input, ...]


def epilogue_of(
    flow: Dataflow,
    memory: Memory,
    region: Region,
    stored: Sequence[Var],
    reductions: Sequence[JaxprEqn],
) -> Epilogue:
    site, elements = region.site, region.site.elements
    operands: dict[tuple[int, Axes], Input] = {}

    def step(var: Var) -> Step | None:
        return flow.steps.get(var) if var in region.axes else memory.step(var, elements)

    def leaf(atom: Atom, axes: Axes) -> int:
        dtype = aval_of(atom).dtype
        if isinstance(atom, Var) and atom in site.seeds:
            return builder.add("product", (), dtype, site.outputs.index(atom))
        operands.setdefault((id(atom), axes), Input(atom, axes, dtype))
        number = len(site.spec.operands) + list(operands).index((id(atom), axes))
        return builder.add("operand", (), dtype, number)

    scalarizer = Scalarizer(step, leaf)
    builder = scalarizer.builder
    nodes = [scalarizer.node(var, region.axes[var]) for var in stored]
    for eqn in reductions:
        (source,) = variables(eqn.invars)
        node = scalarizer.node(source, region.axes[source])
        # A maximum with any tangent makes the primitive's JVP save the product in float32.
        is_constant = eqn.outvars[0] not in flow.differentiable
        nodes.append(builder.apply("stop_gradient", node) if is_constant else node)
    program = builder.finish(nodes)
    return Epilogue(region, tuple(stored), tuple(reductions), program, tuple(operands.values()))


def kernel_of(epilogue: Epilogue) -> Kernel:
    region, site = epilogue.region, epilogue.region.site
    builder = Builder()
    own = builder.inline(site.spec.program, keep)
    count = len(epilogue.stored)
    nodes = add_unrounded(
        builder,
        epilogue.program,
        [_before_rounding(builder, node, site) for node in own],
        epilogue.program.outputs[:count],
    )

    results: dict[tuple[int, Result], int] = {}
    outputs = []

    def store(var: Var, node: int, result: Result, axes: Axes) -> None:
        outputs.append(Output(var, results.setdefault((node, result), len(results)), axes))

    for var, node, result in zip(site.outputs, own, site.spec.results, strict=True):
        if var not in site.seeds:
            store(var, node, result, ())
    for var, node in zip(epilogue.stored, nodes, strict=False):
        store(var, node, Result(labels_of(region.axes[var])), region.axes[var])
    reduced = zip(epilogue.reductions, nodes[count:], epilogue.program.outputs[count:], strict=True)
    for eqn, node, traced in reduced:
        (source,), (var,) = variables(eqn.invars), eqn.outvars
        kept = tuple(
            axis for i, axis in enumerate(region.axes[source]) if i not in eqn.params["axes"]
        )
        dtype = aval_of(var).dtype
        result = Result(labels_of(kept), REDUCTIONS[eqn.primitive.name], is_narrow_float(dtype))
        is_arithmetic = epilogue.program.nodes[traced].operation in ("add", "mul")
        if result.reduction == "sum" and result.ends_narrow and is_arithmetic:
            # A bias gradient is about to be rounded itself, so its stored terms need not be.
            node = _before_cast(builder, node)
        store(var, builder.convert(node, computed_as(dtype)), result, kept)

    spec = replace(
        site.spec,
        program=builder.finish([node for node, _ in results]),
        results=tuple(result for _, result in results),
        operands=(*site.spec.operands, *(labels_of(source.axes) for source in epilogue.operands)),
    )
    return Kernel(site, spec, site.inputs + epilogue.operands, tuple(outputs))


def _before_cast(builder: Builder, number: int) -> int:
    """The float32 node that this one rounds to 16 bits, or else the node itself."""
    node = builder.nodes[number]
    rounds = node.operation == "convert_element_type" and node.dtype in HALVES
    return (
        node.arguments[0]
        if rounds and builder.nodes[node.arguments[0]].dtype == FLOAT32
        else number
    )


def _before_rounding(builder: Builder, number: int, site: Site) -> int:
    """The accumulator, if the node only rounds it to the 16 bits that a product has in JAX."""
    source = _before_cast(builder, number)
    nominal = product_dtype(site.inputs[0].dtype, site.inputs[1].dtype)
    is_implicit = (
        builder.nodes[source].operation == "product" and builder.nodes[number].dtype == nominal
    )
    return source if is_implicit else number
