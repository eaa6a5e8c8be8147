"""The chain primitive, its abstract evaluation and its eager call."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jax_cutlass._base.compat.interpreters import DefinedPrimitive, are_staged
from jax_cutlass._base.compat.rules import apply_eagerly
from jax_cutlass._base.dtypes import FLOAT32
from jax_cutlass._base.labels import Labels
from jax_cutlass._base.placement import fully_summed, varying_axes, varying_over
from jax_cutlass._epilogue.program import Builder, Node
from jax_cutlass._primitive.chains.epilogues import with_epilogues_apart
from jax_cutlass._primitive.chains.spec import ChainSpec, Pair, Sum, Term
from jax_cutlass._primitive.core import in_own_dtypes
from jax_cutlass._primitive.sharding.assignment import assign, axes_by_label, mesh_of, spec_for


class _ChainPrimitive(DefinedPrimitive):
    def bind(self, *inputs: Any, **params: Any) -> Any:
        """A transformation gets the call without its epilogues, and then those as plain JAX."""
        if params["spec"].has_epilogue and not are_staged(inputs):
            return with_epilogues_apart(chain, *inputs, **params)
        return super().bind(*inputs, **params)


chain_p = _ChainPrimitive("cutlass_chain")


def chain(spec: ChainSpec, *inputs: Any) -> Sequence[jax.Array]:
    """Binds the primitive. In `shard_map`, everything varies over the axes that any input does."""
    varying = varying_axes(map(jax.typeof, inputs))
    return chain_p.bind(*(varying_over(fully_summed(x), varying) for x in inputs), spec=spec)


@chain_p.def_abstract_eval
@in_own_dtypes
def abstract_results(*avals: ShapedArray, spec: ChainSpec) -> list[ShapedArray]:
    sizes, mesh = spec.sizes(avals), mesh_of(avals)
    return [
        ShapedArray(
            tuple(sizes[label] for label in labels),
            dtype,
            sharding=NamedSharding(mesh, spec_for(labels, dict(spec.partition))),
            manual_axis_type=avals[0].manual_axis_type,
        )
        for labels, dtype in spec.results
    ]


@chain_p.def_impl
@in_own_dtypes
def _run_eagerly(*inputs: Any, spec: ChainSpec) -> Sequence[jax.Array]:
    return apply_eagerly(chain_p, *inputs, spec=spec.without_rules())


def with_partition(
    spec: ChainSpec, inputs: Sequence[Any], mesh: Any, wanted: Sequence[PartitionSpec]
) -> ChainSpec:
    """Shards each label as the first of `wanted` does: the inputs' shardings, then the results'."""
    wishes = map(axes_by_label, [*spec.inputs, *(labels for labels, _ in spec.results)], wanted)
    sizes = spec.sizes(inputs)
    found = assign(wishes, {label: sizes[label] for label in spec.divisible}, mesh)
    return replace(spec, partition=tuple(found.items()))


class Draft:
    """Derives a call from another, by adding inputs, first products and outputs of its program."""

    def __init__(self, spec: ChainSpec, arrays: Sequence[Any], builder: Builder) -> None:
        self.builder = builder
        self._spec, self._arrays = spec, list(arrays)
        self._outputs: list[int] = []

    def input(self, array: Any, labels: Labels) -> int:
        self._arrays.append(array)
        self._spec = replace(self._spec, inputs=(*self._spec.inputs, labels))
        return len(self._arrays) - 1

    def operand(self, array: Any, labels: Labels) -> int:
        """Returns the node that reads a new input."""
        return self.builder.add("operand", (), array.dtype, self.input(array, labels))

    def product(self, pairs: Sequence[Pair]) -> int:
        """Returns the node of a first product."""
        products = tuple(dict.fromkeys([*self._spec.products, tuple(pairs)]))
        self._spec = replace(self._spec, products=products)
        return self.builder.add("product", (), FLOAT32, products.index(tuple(pairs)))

    def add(self, node: Node) -> int:
        """Adds a node. A sum of two first products becomes one, which saves registers."""
        arguments = [self.builder.nodes[number] for number in node.arguments]
        if node.operation == "add" and all(own.operation == "product" for own in arguments):
            pairs = [pair for own in arguments for pair in self._spec.products[own.detail]]
            if node.dtype == FLOAT32 and len({self._arrays[a].dtype for a, _ in pairs}) == 1:
                return self.product(pairs)
        return self.builder.add(*node)

    def term(self, node: int, factor: int | None = None, *, is_split: bool = False) -> Term:
        if node not in self._outputs:
            self._outputs.append(node)
        return Term(self._outputs.index(node), factor, is_split)

    def finish(
        self, sums: Sequence[Sum], *, has_softmax: bool = False, is_transposed: bool = False
    ) -> tuple[ChainSpec, list[Any]]:
        """Returns the call for these sums. A softmax's score is the first node given to `term`."""
        program = self.builder.finish(self._outputs)
        spec = replace(self._spec, program=program, has_softmax=has_softmax)
        spec, places = (spec.transposed() if is_transposed else spec).pruned(sums)
        arrays = [self._arrays[place] for place in places]
        if not spec.partition:
            avals = list(map(jax.typeof, arrays))
            spec = with_partition(spec, avals, mesh_of(avals), [x.sharding.spec for x in avals])
        return spec, arrays

    def bind(self, sums: Sequence[Sum], *, is_transposed: bool = False) -> Sequence[jax.Array]:
        spec, arrays = self.finish(sums, is_transposed=is_transposed)
        return chain(spec, *arrays)
