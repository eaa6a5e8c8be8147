"""The transpose of a linear chain is two chains: one sums over its columns, and one over its rows.

A result's cotangent times that result's factor is one more first product, as do @ v.T is. The
program then runs backwards, and gives the weights for each factor's gradient. Both chains compute
the first products, so no two blocks add to one element, and every run gives the same bits.
"""

import functools
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import Any

import jax
from jax.interpreters import ad

from jax_cutlass._base.dtypes import FLOAT32
from jax_cutlass._base.placement import conform
from jax_cutlass._epilogue.program import Builder, Node, keep
from jax_cutlass._primitive.chains.core import Draft, chain
from jax_cutlass._primitive.chains.jvp import of_inputs
from jax_cutlass._primitive.chains.spec import ChainSpec, Sum, Term

_LINEAR = (
    "product",
    "operand",
    "add",
    "sub",
    "neg",
    "mul",
    "div",
    "select_n",
    "convert_element_type",
)


def chain_transpose(cotangents: Sequence[Any], *inputs: Any, spec: ChainSpec) -> list[Any]:
    avals = [own.aval if ad.is_undefined_primal(own) else jax.typeof(own) for own in inputs]
    unknown = [place for place, own in enumerate(inputs) if ad.is_undefined_primal(own)]
    transposer = _Transposer(spec, inputs, avals, unknown)
    if spec.has_softmax or spec.has_epilogue or not transposer.knows_every_operation:
        # Only `linear_transpose` gets here. A linear function has one derivative everywhere.
        linear = of_inputs(functools.partial(chain, spec), inputs, unknown)
        _, pull_back = jax.vjp(linear, *(ad.zeros_like_aval(avals[place]) for place in unknown))
        found = dict(
            zip(unknown, pull_back(list(map(ad.instantiate_zeros, cotangents))), strict=True)
        )
    else:
        found = transposer.gradients(cotangents)
    return [conform(found[i], aval) if i in found else None for i, aval in enumerate(avals)]


class _Transposer:
    def __init__(
        self, spec: ChainSpec, inputs: Sequence[Any], avals: Sequence[Any], unknown: Sequence[int]
    ) -> None:
        self._spec, self._avals, self._unknown = spec, avals, set(unknown)
        self._builder = Builder()
        self._weights = self._builder.inline(spec.program, keep)
        # A call needs a first product and each label's size, which unknown inputs may give.
        arrays = [ad.zeros_like_aval(avals[i]) if i in unknown else x for i, x in enumerate(inputs)]
        if spec.has_wide_cotangents:
            for place in {*spec.first_factors(), *spec.second_factors()}:
                arrays[place] = arrays[place].astype(FLOAT32)
        self._dtypes = [array.dtype for array in arrays]
        self._draft = Draft(spec, arrays, self._builder)
        # The nodes that follow from an unknown input.
        self._linear: dict[int, Node] = {}
        for number, node in enumerate(self._builder.nodes):
            if self._reads_unknown(node) or not self._linear.keys().isdisjoint(node.arguments):
                self._linear[number] = node
        self.knows_every_operation = all(x.operation in _LINEAR for x in self._linear.values())
        self._cotangents: dict[int, int] = {}
        # The terms of each unknown input's gradient.
        self._terms: dict[int, list[Term]] = defaultdict(list)

    def _reads_unknown(self, node: Node) -> bool:
        if node.operation == "product":
            return any(map(self._unknown.intersection, self._spec.products[node.detail]))
        return node.operation == "operand" and node.detail in self._unknown

    def gradients(self, cotangents: Sequence[Any]) -> dict[int, jax.Array]:
        spec = self._spec
        for own, cotangent in zip(spec.sums, cotangents, strict=True):
            if not isinstance(cotangent, ad.Zero):
                self._start_from(own, cotangent)
        for number, node in reversed(self._linear.items()):
            if number in self._cotangents:
                self._pull_back(node, self._cotangents[number])

        found: dict[int, jax.Array] = {}
        for is_transposed in (False, True):
            places = [i for i in sorted(self._terms) if self._sums_over_rows(i) == is_transposed]
            sums = [Sum(spec.inputs[i], self._avals[i].dtype, (*self._terms[i],)) for i in places]
            if sums:
                results = self._draft.bind(sums, is_transposed=is_transposed)
                found |= zip(places, results, strict=True)
        return found

    def _sums_over_rows(self, place: int) -> bool:
        """An operand that has both labels is written with its own last one as the columns."""
        own = [x for x in self._spec.inputs[place] if x in (self._spec.row, self._spec.column)]
        return own[:1] == [self._spec.column]

    def _start_from(self, result: Sum, cotangent: jax.Array) -> None:
        @functools.cache
        def as_factor(dtype: Any) -> int:
            return self._draft.input(cotangent.astype(dtype), result.labels)

        for term in result.terms:
            weight = self._weights[term.weight]
            if term.factor is None:
                if weight in self._linear:
                    self._add(weight, self._draft.operand(cotangent, result.labels))
                continue
            factor = as_factor(self._dtypes[term.factor])
            if term.factor in self._unknown:
                self._terms[term.factor].append(self._draft.term(weight, factor))
            elif weight in self._linear:
                self._add(weight, self._draft.product([(factor, term.factor)]))

    def _add(self, number: int, cotangent: int) -> None:
        cotangent = self._builder.convert(cotangent, FLOAT32)
        if number in self._cotangents:
            cotangent = self._builder.apply("add", self._cotangents[number], cotangent)
        self._cotangents[number] = cotangent

    def _pull_back(self, node: Node, cotangent: int) -> None:
        if node.operation == "operand":
            self._terms[node.detail].append(self._draft.term(cotangent))
        elif node.operation == "product":
            for pair in self._spec.products[node.detail]:
                for own, other in (pair, pair[::-1]):
                    if own in self._unknown:
                        is_split = self._spec.has_float32_scores and not self._sums_over_rows(own)
                        term = self._draft.term(cotangent, other, is_split=is_split)
                        self._terms[own].append(term)
        else:
            for source, passed in self._through(node, cotangent):
                self._add(source, passed)

    def _through(self, node: Node, cotangent: int) -> Iterator[tuple[int, int]]:
        """Yields each linear argument of a node, with its share of the cotangent."""
        builder, operation = self._builder, node.operation
        for place, source in enumerate(node.arguments):
            if source not in self._linear:
                continue
            if operation in ("mul", "div"):
                other = builder.convert(node.arguments[1 - place], FLOAT32)
                yield source, builder.apply(operation, cotangent, other)
            elif operation == "select_n":
                cases = [builder.constant(0, FLOAT32)] * (len(node.arguments) - 1)
                cases[place - 1] = cotangent
                yield source, builder.apply("select_n", node.arguments[0], *cases)
            elif (operation, place) in (("neg", 0), ("sub", 1)):
                yield source, builder.apply("neg", cotangent)
            else:
                yield source, cotangent
