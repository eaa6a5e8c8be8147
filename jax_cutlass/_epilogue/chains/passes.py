"""Puts the sums and statistics of a chained epilogue into passes over the first product.

Each pass is one kernel, which computes the product again. A value that needs a statistic waits for
a later pass, and reads the statistic as an operand. Only a softmax needs no such wait.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
import numpy as np
from jax.extend.core import Var

from jax_cutlass._base.dtypes import FLOAT32, HALVES, DType, computed_as, is_float
from jax_cutlass._base.jaxprs import Atom, aval_of, variables
from jax_cutlass._base.labels import labels_of
from jax_cutlass._epilogue import errors
from jax_cutlass._epilogue.chains.phases import ChainPhases, SecondProduct
from jax_cutlass._epilogue.chains.softmax_forms import Form, SoftmaxForms
from jax_cutlass._epilogue.chains.tile_masks import labels_read
from jax_cutlass._epilogue.constants import fold
from jax_cutlass._epilogue.front_end import Reduction, Translator, Wanted
from jax_cutlass._epilogue.masks import are_equal
from jax_cutlass._epilogue.optimize import is_moderate
from jax_cutlass._epilogue.program import Builder, Node
from jax_cutlass._epilogue.reducers import LEAST_EXPONENT, MAXIMUM, MINIMUM, SUM

# An equation that takes the columns away from one of the region's values.
Item = Reduction | SecondProduct


@dataclass(frozen=True)
class SoftmaxPass:
    # The maxima or minima that it finds, all of one value, and the node whose softmax it takes.
    extremes: Sequence[Reduction]
    score: int
    forms: Sequence[tuple[Item, Form]]


@dataclass(frozen=True)
class PlainPass:
    items: Sequence[Item]


# A lone reduction is one that only the ordinary kernels have, such as `argmax`.
Pass = SoftmaxPass | PlainPass | Reduction


class Passes:
    """The program of a chained epilogue. `stored` are the region's values that it returns."""

    def __init__(
        self,
        phases: ChainPhases,
        products: Sequence[Var],
        stored: Sequence[tuple[Var, DType]],
        constants: Mapping[Var, Any],
        column: int,
    ) -> None:
        self._column, self._constants = column, constants
        by_result: dict[Var, Item] = {
            item.result: item for item in (*phases.region.reductions, *phases.second_products)
        }
        # The items that each value after them needs.
        self._needs: dict[Var, frozenset[Var]] = {}
        for eqn in phases.after:
            needs = self._needed_by(eqn.invars)
            self._needs |= {x: frozenset([x]) if x in by_result else needs for x in eqn.outvars}
        self._items = [by_result[var] for var in self._needs if var in by_result]

        sources = [x.source if isinstance(x, Reduction) else x.weights for x in self._items]
        wanted = [Wanted(var, computed_as(aval_of(var).dtype)) for var in sources]
        wanted += [Wanted(*each) for each in stored]
        translator = Translator(phases.region, products, phases.element_maps.get)
        outputs = [translator.output(each, phases.region.axes[each.var]) for each in wanted]
        program = translator.finish(outputs)
        self.operands = translator.operands
        self._labels = [labels_of(operand.axes) for operand in self.operands]
        errors.check_limits(program, len(self.operands), len(wanted))

        self.builder = Builder()
        nodes = self.builder.inline(program, self._simplify)
        # The node that each item reduces, by the item's result.
        self.nodes = {item.result: node for item, node in zip(self._items, nodes, strict=False)}
        self.stored = nodes[len(self._items) :]

    def _simplify(self, builder: Builder, node: Node) -> int | None:
        """Lets the kernel see the value of a mask, and turns division into multiplication."""
        if node.operation == "operand" and isinstance(atom := self.operands[node.detail].atom, Var):
            value = self._constants.get(atom)
            is_known = value is not None and not isinstance(value, jax.core.Tracer)
            if is_known and is_float(node.dtype) and np.size(value) == 1:
                value = np.asarray(value).reshape(())
                return builder.constant(value, node.dtype) if value <= LEAST_EXPONENT else None
        if (folded := fold(builder, node)) is not None:
            return folded
        if node.operation == "div" and node.dtype == FLOAT32:
            dividend, divisor = node.arguments
            value = builder.constant_value(divisor)
            if value is not None and is_moderate(float(value)):
                return builder.apply("mul", dividend, builder.constant(1 / float(value), FLOAT32))
        return None

    def __iter__(self) -> Iterator[Pass]:
        pending = list(self._items)
        while pending:
            unknown = frozenset(item.result for item in pending)
            ready = [item for item in pending if self._is_ready(item, unknown)]
            reductions = [item for item in ready if isinstance(item, Reduction)]
            taken: Sequence[Item]
            if lone := [item for item in reductions if not self._suits_chain(item)]:
                taken = lone[:1]
                yield lone[0]
            elif extremes := [item for item in reductions if item.reducer is not SUM]:
                found = self._softmax_pass(self._alike(extremes), pending)
                taken = [*found.extremes, *(item for item, _ in found.forms)]
                yield found
            else:
                taken = ready
                yield PlainPass(ready)
            results = {item.result for item in taken}
            pending = [item for item in pending if item.result not in results]

    def _alike(self, extremes: Sequence[Reduction]) -> list[Reduction]:
        """The extremes that equal the first, as those of `softmax` and `logsumexp` do."""
        first, node = extremes[0], self.nodes[extremes[0].result]
        alike = (item for item in extremes if item.reducer is first.reducer)
        return [
            item for item in alike if are_equal(self.builder, self.nodes[item.result], node, None)
        ]

    def _softmax_pass(self, extremes: Sequence[Reduction], pending: Sequence[Item]) -> SoftmaxPass:
        unknown = frozenset(item.result for item in pending)
        later, node = set(unknown) - {x.result for x in extremes}, self.nodes[extremes[0].result]
        if extremes[0].reducer is MINIMUM:
            return SoftmaxPass(extremes, self.builder.apply("neg", node), ())

        def is_scale(number: int) -> bool:
            program = self.builder.finish([number])
            varies = self._column in labels_read(program.nodes, self._labels)
            return not (varies or program.inputs("product")) and self._lacks(later, number)

        search = SoftmaxForms(self.builder, node, functools.partial(self._lacks, unknown), is_scale)
        forms: list[tuple[Item, Form]] = []
        for item in pending:
            if isinstance(item, Reduction):
                is_sum = item.reducer is SUM and self._suits_chain(item)
            else:
                is_sum = unknown.isdisjoint(self._needed_by([item.factor]))
            if is_sum and (form := search.of(self.nodes[item.result])):
                forms.append((item, form))
                later.remove(item.result)
                if isinstance(item, Reduction) and item.reduced_labels == {self._column}:
                    for number in self._operands_for(item):
                        search.note_sum(number, form)
        return SoftmaxPass(extremes, search.score, forms)

    def _operands_for(self, item: Reduction) -> Iterator[int]:
        """The operands that give each row its own value of a reduction, and not another row's."""
        for number, (atom, axes) in enumerate(self.operands):
            if atom is item.result and labels_of(axes) == labels_of(item.result_axes):
                yield number

    def _suits_chain(self, item: Reduction) -> bool:
        is_real = aval_of(item.source).dtype in (FLOAT32, *HALVES)
        is_plain = item.reducer in (SUM, MAXIMUM, MINIMUM)
        return is_real and is_plain and self._column in item.reduced_labels

    def _is_ready(self, item: Item, unknown: frozenset[Var]) -> bool:
        factors = [item.factor] if isinstance(item, SecondProduct) else []
        has_factor = unknown.isdisjoint(self._needed_by(factors))
        return has_factor and self._lacks(unknown, self.nodes[item.result])

    def _lacks(self, results: frozenset[Var] | set[Var], number: int) -> bool:
        """Whether a node needs none of these items' results."""
        atoms = (self.operands[i].atom for i in self.builder.finish([number]).inputs("operand"))
        return results.isdisjoint(self._needed_by([atom for atom in atoms if atom is not None]))

    def _needed_by(self, atoms: Sequence[Atom]) -> frozenset[Var]:
        return frozenset().union(*(self._needs.get(var, ()) for var in variables(atoms)))
