"""Runs each pass of a chain as a call of the primitive, and finishes its results in XLA."""

from collections.abc import Callable, Container, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_cutlass._base.dtypes import FLOAT32, DType, is_float
from jax_cutlass._base.jaxprs import Atom, aval_of
from jax_cutlass._base.labels import Axes, Labels, drop_unit_axes, labels_of, spread, unspread
from jax_cutlass._base.placement import broadcast_alike
from jax_cutlass._epilogue.chains.graph import Item, SecondProduct, Store
from jax_cutlass._epilogue.chains.passes import ImpliedSum, Passes, PlainPass, SoftmaxPass
from jax_cutlass._epilogue.chains.softmax_forms import Form, Total
from jax_cutlass._epilogue.evaluate import evaluate
from jax_cutlass._epilogue.front_end import Reduction
from jax_cutlass._epilogue.program import Builder
from jax_cutlass._epilogue.reducers import MINIMUM, SUM
from jax_cutlass._primitive.chains.checks import ProductDtypes, check_config
from jax_cutlass._primitive.chains.core import Draft, chain
from jax_cutlass._primitive.chains.maximum import with_derivative
from jax_cutlass._primitive.chains.reference import Labelled
from jax_cutlass._primitive.chains.remainders import as_factor, unrounded, with_remainders
from jax_cutlass._primitive.chains.spec import ChainSpec, Sum
from jax_cutlass._primitive.dots import as_value_of


class PassRunner:
    """`first` is the call that has only the first products, of the arrays `factors`.

    `dtypes` has those of each second product, and `differentiable` the values that a gradient can
    reach. `read` gives the array of an atom outside the region. `place` may constrain the sharding
    of each input and result of a call.
    """

    def __init__(
        self,
        passes: Passes,
        first: ChainSpec,
        factors: Sequence[jax.Array],
        dtypes: Mapping[Var, ProductDtypes],
        differentiable: Container[Var],
        read: Callable[[Atom], Any],
        place: Callable[[jax.Array, Labels], jax.Array] = lambda array, _: array,
    ) -> None:
        self._passes, self._graph, self._first, self._factors = passes, passes.graph, first, factors
        self._dtypes, self._differentiable = dtypes, differentiable
        self._read, self._place, self._sizes = read, place, first.sizes(factors)
        # The result of each item that has run, which may be wider than the program has it.
        self.found: dict[Var, Labelled] = {}
        # The second products that stand in for a sum along rows.
        implied = (each for each in passes.in_order if isinstance(each, ImpliedSum))
        self._implying = {each.product.result for each in implied}
        # Each of them in float32, with its remainder added.
        self._unrounded: dict[Var, Labelled] = {}
        self._evaluated: dict[int, Labelled] = {}
        # The position of each first factor, so that a second product can share it.
        self._places: dict[tuple[int, Labels, DType], int] = {}
        for var, (pair,) in zip(self._graph.products, first.products, strict=True):
            for (atom, _), i in zip(self._graph.factors.get(var, ()), pair, strict=False):
                self._places[id(atom), first.inputs[i], factors[i].dtype] = i

    def run(self, each: SoftmaxPass | PlainPass | ImpliedSum) -> None:
        if isinstance(each, SoftmaxPass):
            self._run_softmax(each)
        elif isinstance(each, PlainPass):
            self._run_plain(each)
        else:
            self._run_implied(each)

    def value(self, item: Item, var: Var, axes: Axes) -> jax.Array:
        """Returns an item's result with the type of a variable that has these labels."""
        array, labels = self.found[item.result]
        return as_value_of(var, unspread(array, labels, labels_of(axes)), axes)

    def operand(self, number: int, dtype: DType) -> Labelled:
        """Returns one of the program's operands. A statistic does not pass through 16 bits."""
        atom, axes = self._passes.operands[number]
        assert atom is not None
        for item in self._graph.region.reductions:
            if item.result is atom:
                array, labels = self.found[item.result]
                array = unspread(array, labels, labels_of(item.result_axes))
                return array.astype(dtype), labels_of(axes)
        return drop_unit_axes(self._read(atom), axes), labels_of(axes)

    def _evaluate(self, number: int) -> Labelled:
        """Computes a node that reads no product, in XLA."""
        if number not in self._evaluated:
            program, space = self._passes.builder.finish([number]), self._first.space
            operands: list[Any] = [None] * len(self._passes.operands)
            for node in (node for node in program.nodes if node.operation == "operand"):
                operands[node.detail] = spread(*self.operand(node.detail, node.dtype), space)
            (array,) = evaluate(program, {x: self._sizes[x] for x in space}, (), operands)
            labels = tuple(x for x, size in zip(space, array.shape, strict=True) if size != 1)
            self._evaluated[number] = unspread(array, space, labels), labels
        return self._evaluated[number]

    def _draft(self, roots: Sequence[int], space: Labels) -> tuple[Draft, list[int]]:
        """Returns a call that has these nodes and their operands, and the nodes' numbers in it.

        XLA works out what follows from statistics alone, once for each row.
        """
        draft = Draft(replace(self._first, space=space), self._factors, Builder())
        roots = self._passes.lean(roots)
        nodes, sources = self._passes.builder.nodes, self._passes.sources
        live, inputs = set(roots), {}
        for number in reversed(range(max(roots) + 1)):
            node = nodes[number]
            if number not in live:
                continue
            if node.operation == "operand":
                inputs[number] = self.operand(node.detail, node.dtype)
            elif (
                sources.is_statistic(number)
                and is_float(node.dtype)
                and not sources[number].has_rule
            ):
                inputs[number] = self._evaluate(number)
            else:
                live.update(node.arguments)
        copies: dict[int, int] = {}
        for number in sorted(live):
            if number in inputs:
                copies[number] = draft.operand(*inputs[number])
            else:
                copies[number] = draft.add(nodes[number].renumbered(copies))
        return draft, [copies[number] for number in roots]

    def _space(self, items: Sequence[Item]) -> Labels:
        """A factor may have batch axes that the first product lacks."""
        products = [item for item in items if isinstance(item, SecondProduct)]
        labels = (x for own in products for x in labels_of(own.factor_axes) if x != own.width)
        return (
            *(x for x in dict.fromkeys(labels) if x not in self._first.space),
            *self._first.space,
        )

    def _sum(
        self, draft: Draft, rows: Labels, item: Item, node: int, *, is_final: bool = True
    ) -> Sum:
        """It keeps the labels `rows`. Unless it `is_final`, XLA goes on from float32."""
        if not isinstance(item, SecondProduct):
            kept, dtype = labels_of(item.result_axes), aval_of(item.result).dtype
            labels = (*(label for label in rows if label not in kept), *kept)
            return Sum(labels, dtype if isinstance(item, Store) else FLOAT32, (draft.term(node),))
        dtypes, labels = self._dtypes[item.result], labels_of(item.factor_axes)
        if (place := self._places.get((id(item.factor), labels, dtypes.factors))) is None:
            factor = drop_unit_axes(self._read(item.factor), item.factor_axes).astype(
                dtypes.factors
            )
            if item.width not in labels:
                factor, labels = factor[..., None], (*labels, item.width)
            place = draft.input(factor, labels)
        cast = draft.builder.nodes[node]
        while cast.operation == "convert_element_type" and cast.dtype in (FLOAT32, dtypes.factors):
            # The kernel rounds each weight to its factor's dtype anyway.
            if not is_float(draft.builder.nodes[cast.arguments[0]].dtype):
                break
            cast = draft.builder.nodes[node := cast.arguments[0]]
        node = draft.builder.convert(node, FLOAT32)
        # The gradient of scores reads both the scores and `dp`.
        is_split = (
            self._first.has_float32_scores
            and aval_of(item.source).dtype == FLOAT32
            and not self._graph.sums_over_rows(item)
            and len(draft.builder.finish([node]).inputs("product")) > 1
        )
        kept = tuple(label for label in item.layout if label != item.width)
        return Sum(
            (*(label for label in rows if label not in kept), *kept, item.width),
            dtypes.result if is_final and item.reduced_labels.isdisjoint(rows) else FLOAT32,
            (draft.term(node, place, is_split=is_split),),
        )

    def _bind(
        self, draft: Draft, sums: Mapping[Var, Sum], **options: bool
    ) -> tuple[list[jax.Array], dict[Var, jax.Array]]:
        """Returns a call's results, and the unrounded ones that an implied sum will need."""
        spec, inputs = draft.finish(list(sums.values()), **options)
        wanted = {place: var for place, var in enumerate(sums) if var in self._implying}
        spec, places = with_remainders(spec, wanted)
        check_config(spec, inputs)
        results = chain(spec, *map(self._place, inputs, spec.inputs))
        results = [self._place(x, own) for x, (own, _) in zip(results, spec.results, strict=True)]
        wide = {var: unrounded(spec, results, places[place]) for place, var in wanted.items()}
        return [results[place] for place in places], wide

    def _run_plain(self, each: PlainPass) -> None:
        first, space = self._first, self._space(each.items)
        draft, nodes = self._draft([self._passes.nodes[item.result] for item in each.items], space)
        summed, sums = first.row if each.is_transposed else first.column, {}
        for item, node in zip(each.items, nodes, strict=True):
            # A result of one number for each row is small, and keeping every row gives more units.
            is_small = isinstance(item, Reduction) and summed in item.reduced_labels
            rows = tuple(
                x for x in space if x not in ({summed} if is_small else item.reduced_labels)
            )
            sums[item.result] = self._sum(draft, rows, item, node)
        arrays, wide = self._bind(draft, sums, is_transposed=each.is_transposed)
        for item, array in zip(each.items, arrays, strict=True):
            self._finish(item, array, sums[item.result].labels, wide.get(item.result))

    def _run_implied(self, each: ImpliedSum) -> None:
        result, labels = self._unrounded[each.product.result]
        (atom, axes), dtype = self._graph.factors[each.first][0], self._dtypes[each.first].factors
        assert atom is not None
        factor = spread(drop_unit_axes(self._read(atom), axes), labels_of(axes), labels)
        factor = as_factor(factor.astype(FLOAT32), (factor.dtype, dtype))
        terms = lax.mul(*broadcast_alike(result, factor))
        rows = tuple(label for label in labels if label != each.product.width)
        sums = terms.sum(labels.index(each.product.width)) if rows != labels else terms
        sums, scale = broadcast_alike(sums, spread(*self._evaluate(each.scale), rows))
        # The program's `where` may hide the scale of a row that has no key.
        scale = jnp.where((sums == 0) & ~jnp.isfinite(scale), 0, scale)
        self.found[each.item.result] = lax.mul(sums, scale), rows

    def _run_softmax(self, each: SoftmaxPass) -> None:
        space = self._space([item for item, _ in each.forms])
        rows = tuple(label for label in space if label != self._first.column)
        draft, (score, *gains) = self._draft([each.score, *(x.gain for _, x in each.forms)], space)
        draft.term(score)
        one = self._passes.builder.constant(1, FLOAT32)
        # The sum of a softmax itself needs no kernel.
        sums = {
            item.result: replace(
                self._sum(draft, rows, item, gain, is_final=not form.powers),
                empty_is_zero=form.is_gated or bool(form.powers),
            )
            for (item, form), gain in zip(each.forms, gains, strict=True)
            if isinstance(item, SecondProduct) or form.gain != one or not form.powers
        }
        (*arrays, maxima, totals), wide = self._bind(draft, sums, has_softmax=True)
        for extreme in each.extremes:
            self._finish_extreme(extreme, maxima, rows)
        for extreme, shifts in each.shifted:
            # Any derivative comes from the extreme's own node, which has the scales in it.
            self._finish_extreme(extreme, lax.stop_gradient(self._less(maxima, shifts, rows)), rows)
        results = dict(zip(sums, arrays, strict=True))
        for item, form in each.forms:
            labels = sums[item.result].labels if item.result in sums else rows
            array = results.get(item.result)
            if form.powers:
                scale = spread(self._scale(form, maxima, totals, rows), rows, labels)
                array = scale if array is None else array * scale
                if item.result in wide:
                    wide[item.result] *= scale
            self._finish(item, array, labels, wide.get(item.result))

    def _finish_extreme(self, item: Reduction, maxima: jax.Array, rows: Labels) -> None:
        is_negated = item.reducer is MINIMUM
        if item.result in self._differentiable:
            first_rows = self._first.row_labels
            draft, (node,) = self._draft([self._passes.nodes[item.result]], self._first.space)
            score = draft.builder.apply("neg", node) if is_negated else node
            maxima = with_derivative(
                _first_along(maxima, rows, first_rows), first_rows, draft, score
            )
            rows = first_rows
        self._finish(item, -maxima if is_negated else maxima, rows)

    def _less(self, maxima: jax.Array, shifts: Sequence[int], rows: Labels) -> jax.Array:
        for shift in shifts:
            maxima = maxima - spread(*self._evaluate(shift), rows).astype(FLOAT32)
        return maxima

    def _scale(self, form: Form, maxima: jax.Array, totals: jax.Array, rows: Labels) -> jax.Array:
        scale = jnp.ones_like(totals)
        for key, power in form.powers:
            if isinstance(key, Total):
                # Measured from an infinite maximum, the total is NaN where it should be inf.
                own = jnp.where(maxima == jnp.inf, 1, totals)
                own *= jnp.exp(self._less(maxima, key.shifts, rows))
            else:
                own = spread(*self._evaluate(key), rows).astype(FLOAT32)
            own = own ** abs(power)
            scale = scale * own if power > 0 else scale / own
        return jnp.where(totals == 0, 0, scale) if form.is_gated else scale

    def _finish(
        self, item: Item, array: Any, labels: Labels, wide: jax.Array | None = None
    ) -> None:
        """Keeps an item's result, and `wide`, which is the same with its remainder."""
        self.found[item.result] = _reduced(item, array, labels)
        if wide is not None:
            self._unrounded[item.result] = _reduced(item, wide, labels)


def _reduced(item: Item, array: jax.Array, labels: Labels) -> Labelled:
    """Reduces the other axes that an item does."""
    reducer = item.reducer if isinstance(item, Reduction) else SUM
    wanted = labels_of(item.result_axes)
    kept = tuple(label for label in labels if label in wanted or label in item.reduced_labels)
    array = _first_along(array, labels, kept)
    if axes := tuple(axis for axis, label in enumerate(kept) if label not in wanted):
        array = reducer.reduce(array, axes)
    return array, tuple(label for label in kept if label in wanted)


def _first_along(array: jax.Array, labels: Labels, kept: Labels) -> jax.Array:
    """Drops the axes that are not kept, along which the array does not vary."""
    for axis in reversed([axis for axis, label in enumerate(labels) if label not in kept]):
        array = lax.index_in_dim(array, 0, axis, keepdims=False)
    return array
