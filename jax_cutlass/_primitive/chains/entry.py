"""Runs an epilogue that has second products: each of its passes as a call, and the rest in XLA."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Var

from jax_cutlass._base.dtypes import FLOAT32, DType
from jax_cutlass._base.inlining import FlatJaxpr
from jax_cutlass._base.jaxprs import Atom, aval_of, differentiable, needed_for, read, run, variables
from jax_cutlass._base.labels import (
    Axes,
    Labels,
    add_unit_axes,
    drop_unit_axes,
    labels_of,
    spread,
    unspread,
)
from jax_cutlass._base.placement import conform
from jax_cutlass._epilogue.capture import CapturedEpilogue
from jax_cutlass._epilogue.chains.passes import Item, Passes, PlainPass, SoftmaxPass
from jax_cutlass._epilogue.chains.phases import ChainPhases, SecondProduct
from jax_cutlass._epilogue.chains.softmax_forms import Form, Total
from jax_cutlass._epilogue.evaluate import evaluate
from jax_cutlass._epilogue.front_end import Reduction
from jax_cutlass._epilogue.program import Builder, Node
from jax_cutlass._epilogue.reducers import MINIMUM, SUM
from jax_cutlass._epilogue.results import Result
from jax_cutlass._primitive.chains.checks import ProductDtypes, check_config, dtypes_of
from jax_cutlass._primitive.chains.core import Draft, chain
from jax_cutlass._primitive.chains.maximum import with_derivative
from jax_cutlass._primitive.chains.spec import ChainSpec, Sum

# Runs an epilogue without second products on the same first ones.
OrdinaryKernel = Callable[[CapturedEpilogue], Sequence[Any]]


class ChainedEpilogue:
    """`first` is the call that has only the first products, of the arrays `factors`.

    `plain` is the epilogue as plain JAX would trace it, with rounded products. The second products
    take their dtypes from that.
    """

    def __init__(
        self,
        first: ChainSpec,
        factors: Sequence[jax.Array],
        flat: FlatJaxpr,
        products: Mapping[Var, Axes],
        plain: Any,
        ordinary: OrdinaryKernel,
    ) -> None:
        self._first, self._factors, self._flat, self._ordinary = first, factors, flat, ordinary
        self._products = list(products)
        self._phases = ChainPhases(flat.equations, dict(products), first.row, first.column)
        self._dtypes: Mapping[Var, ProductDtypes] = dtypes_of(
            self._phases.second_products, plain, len(products)
        )
        self._values: dict[Var, Any] = dict(flat.constants)

    def run(self, arguments: Mapping[Var, Any], dtypes: Sequence[DType]) -> list[Any]:
        phases, values, axes = self._phases, self._values, self._phases.region.axes
        outputs = list(zip(self._flat.outputs, dtypes, strict=True))
        stored = [(x, dtype) for x, dtype in outputs if isinstance(x, Var) and x in axes]
        self._passes = Passes(
            phases, self._products, stored, self._flat.constants, self._first.column
        )
        items = {x.result for x in (*phases.region.reductions, *phases.second_products)}
        self._after = [eqn for eqn in phases.after if items.isdisjoint(eqn.outvars)]
        needed = [atom for atom, _ in self._passes.operands if atom is not None]
        needed += [product.factor for product in phases.second_products]
        needed += [*self._flat.outputs, *(atom for eqn in self._after for atom in eqn.invars)]
        values |= arguments
        run(needed_for(needed, phases.before), values)

        for each in self._passes:
            if isinstance(each, SoftmaxPass):
                self._run_softmax(each)
            elif isinstance(each, PlainPass):
                self._run_plain(each)
            else:
                self._run_lone(each)
        whole = dict(zip(stored, self._store(stored), strict=True))
        run(needed_for(self._flat.outputs, self._after), values)
        return [
            whole[x, dtype]
            if isinstance(x, Var) and x in axes
            else jnp.asarray(read(x, values)).astype(dtype)
            for x, dtype in outputs
        ]

    def _read(self, atom: Atom) -> Any:
        """Returns an atom's value. It first runs the equations between the passes and that atom."""
        live, needed = set(variables([atom])), []
        for eqn in reversed(self._after):
            if not live.isdisjoint(eqn.outvars):
                needed.append(eqn)
                live.update(variables(eqn.invars))
        self._after = [eqn for eqn in self._after if eqn not in needed]
        run(reversed(needed), self._values)
        return read(atom, self._values)

    def _operand(self, number: int) -> tuple[jax.Array, Labels]:
        atom, axes = self._passes.operands[number]
        assert atom is not None
        return drop_unit_axes(self._read(atom), axes), labels_of(axes)

    def _draft(self, nodes: Sequence[int], space: Labels) -> tuple[Draft, list[int]]:
        """Returns a call that has these nodes and their operands, and the nodes' numbers in it."""
        draft = Draft(replace(self._first, space=space), self._factors, Builder())

        def bind_operand(builder: Builder, node: Node) -> int | None:
            return (
                draft.operand(*self._operand(node.detail)) if node.operation == "operand" else None
            )

        return draft, draft.builder.inline(self._passes.builder.finish(nodes), bind_operand)

    def _space(self, items: Sequence[Item]) -> Labels:
        """A factor may have batch axes that the first product lacks."""
        products = [item for item in items if isinstance(item, SecondProduct)]
        labels = (x for own in products for x in labels_of(own.factor_axes) if x != own.width)
        return (
            *(x for x in dict.fromkeys(labels) if x not in self._first.space),
            *self._first.space,
        )

    def _sum(self, draft: Draft, space: Labels, item: Item, node: int, is_final: bool) -> Sum:
        """It keeps every row. Unless it `is_final`, XLA goes on from float32."""
        rows = tuple(label for label in space if label != self._first.column)
        if isinstance(item, Reduction):
            return Sum(rows, FLOAT32, (draft.term(node),))
        dtypes, labels = self._dtypes[item.result], labels_of(item.factor_axes)
        factor = drop_unit_axes(self._read(item.factor), item.factor_axes).astype(dtypes.factors)
        if item.width not in labels:
            factor, labels = factor[..., None], (*labels, item.width)
        kept = [label for label in self._preferred_order(item) if label != item.width]
        is_final &= all(x in kept for x in labels_of(item.factor_axes) if x in rows)
        return Sum(
            (*(label for label in rows if label not in kept), *kept, item.width),
            dtypes.result if is_final else FLOAT32,
            (draft.term(node, draft.input(factor, labels)),),
        )

    def _preferred_order(self, product: SecondProduct) -> Labels:
        """If a transpose follows, as in `einsum`, the kernel writes that, which saves a copy."""
        for eqn in self._after:
            if eqn.primitive is lax.transpose_p and eqn.invars[0] is product.result:
                return labels_of(tuple(product.result_axes[i] for i in eqn.params["permutation"]))
        return labels_of(product.result_axes)

    def _bind(self, draft: Draft, sums: Sequence[Sum], has_softmax: bool) -> Sequence[jax.Array]:
        spec, inputs = draft.finish(sums, has_softmax=has_softmax)
        check_config(spec, inputs)
        return chain(spec, *inputs)

    def _run_plain(self, each: PlainPass) -> None:
        space = self._space(each.items)
        draft, nodes = self._draft([self._passes.nodes[item.result] for item in each.items], space)
        sums = [
            self._sum(draft, space, *pair, True) for pair in zip(each.items, nodes, strict=True)
        ]
        for item, own, array in zip(each.items, sums, self._bind(draft, sums, False), strict=True):
            self._finish(item, array, own.labels)

    def _run_softmax(self, each: SoftmaxPass) -> None:
        space = self._space([item for item, _ in each.forms])
        rows = tuple(label for label in space if label != self._first.column)
        draft, (score, *gains) = self._draft([each.score, *(x.gain for _, x in each.forms)], space)
        draft.term(score)
        one = self._passes.builder.constant(1, FLOAT32)
        # The sum of a softmax itself needs no kernel.
        sums = {
            item.result: replace(
                self._sum(draft, space, item, gain, not form.powers),
                empty_is_zero=form.is_gated or bool(form.powers),
            )
            for (item, form), gain in zip(each.forms, gains, strict=True)
            if isinstance(item, SecondProduct) or form.gain != one or not form.powers
        }
        *arrays, maxima, totals = self._bind(draft, list(sums.values()), True)
        for extreme in each.extremes:
            self._finish_extreme(extreme, maxima, rows)
        results = dict(zip(sums, arrays, strict=True))
        for item, form in each.forms:
            labels = sums[item.result].labels if item.result in sums else rows
            array = results.get(item.result)
            if form.powers:
                scale = spread(self._scale(form, maxima, totals, rows), rows, labels)
                array = scale if array is None else array * scale
            self._finish(item, array, labels)

    def _finish_extreme(self, item: Reduction, maxima: jax.Array, rows: Labels) -> None:
        is_negated = item.reducer is MINIMUM
        if item.result in differentiable(self._flat.equations, self._flat.outputs):
            first_rows = self._first.row_labels
            draft, (node,) = self._draft([self._passes.nodes[item.result]], self._first.space)
            score = draft.builder.apply("neg", node) if is_negated else node
            maxima = with_derivative(
                _first_along(maxima, rows, first_rows), first_rows, draft, score
            )
            rows = first_rows
        self._finish(item, -maxima if is_negated else maxima, rows)

    def _scale(self, form: Form, maxima: jax.Array, totals: jax.Array, rows: Labels) -> jax.Array:
        def value(node: int) -> jax.Array:
            program = self._passes.builder.finish([node])
            operands = {i: spread(*self._operand(i), rows) for i in program.inputs("operand")}
            listed = list(map(operands.get, range(len(self._passes.operands))))
            sizes = dict(zip(rows, maxima.shape, strict=True))
            return evaluate(program, sizes, (), listed)[0].astype(FLOAT32)

        scale = jnp.ones_like(totals)
        for key, power in form.powers:
            own = (
                totals * jnp.exp(maxima - value(key.shift))
                if isinstance(key, Total)
                else value(key)
            )
            own = own ** abs(power)
            scale = scale * own if power > 0 else scale / own
        return jnp.where(totals == 0, 0, scale) if form.is_gated else scale

    def _finish(self, item: Item, array: Any, labels: Labels) -> None:
        """Reduces the other axes that an item does, and gives its result the traced type."""
        if isinstance(item, Reduction):
            reducer, own = item.reducer, labels_of(item.source_axes)
        else:
            reducer, own = SUM, (*labels_of(item.factor_axes), *labels_of(item.result_axes))
        wanted, kept = labels_of(item.result_axes), tuple(x for x in labels if x in own)
        array = _first_along(array, labels, kept)
        if axes := tuple(axis for axis, label in enumerate(kept) if label not in wanted):
            array = lax.expand_dims(reducer.reduce(array, axes), axes)
        self._define(item.result, unspread(array, kept, wanted), item.result_axes)

    def _define(self, var: Var, array: jax.Array, axes: Axes) -> None:
        aval = aval_of(var)
        self._values[var] = conform(add_unit_axes(array.astype(aval.dtype), axes), aval)

    def _run_lone(self, item: Reduction) -> None:
        result = Result(labels_of(item.result_axes), item.reducer)
        (array,) = self._run_ordinary([self._passes.nodes[item.result]], [result], ())
        self._define(item.result, array, item.result_axes)

    def _store(self, stored: Sequence[tuple[Var, DType]]) -> list[jax.Array]:
        """Computes the values of the first product's size that the epilogue returns."""
        types = tuple((self._phases.region.axes[var], aval_of(var)) for var, _ in stored)
        results = [Result(labels_of(axes)) for axes, _ in types]
        arrays = self._run_ordinary(self._passes.stored, results, types) if stored else ()
        return [add_unit_axes(array, axes) for array, (axes, _) in zip(arrays, types, strict=True)]

    def _run_ordinary(
        self, nodes: Sequence[int], results: Sequence[Result], types: Sequence[tuple[Axes, Any]]
    ) -> Sequence[Any]:
        program, reads = self._passes.builder.finish(nodes).compacted()
        operands = list(map(self._operand, reads))
        arrays, labels = tuple(x for x, _ in operands), tuple(x for _, x in operands)
        return self._ordinary(CapturedEpilogue(program, arrays, labels, (*results,), (*types,)))


def _first_along(array: jax.Array, labels: Labels, kept: Labels) -> jax.Array:
    """Drops the axes that are not kept, along which the array does not vary."""
    for axis in reversed([axis for axis, label in enumerate(labels) if label not in kept]):
        array = lax.index_in_dim(array, 0, axis, keepdims=False)
    return array
