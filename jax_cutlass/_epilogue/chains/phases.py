"""Sorts the equations of an epilogue that has second products, and labels those products."""

import functools
import itertools
from collections.abc import Sequence
from dataclasses import replace

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import aval_of, variables
from jax_cutlass._base.labels import Axes, labels_of
from jax_cutlass._base.refusal import Refusal
from jax_cutlass._epilogue import errors
from jax_cutlass._epilogue.chains.graph import (
    ChainGraph,
    Dependencies,
    SecondProduct,
    is_chained,
    second_product,
)
from jax_cutlass._epilogue.front_end import Reduction
from jax_cutlass._epilogue.phases import Phases
from jax_cutlass._epilogue.view_labels import is_view


def second_products_in(equations: Sequence[JaxprEqn], products: Sequence[Var]) -> list[JaxprEqn]:
    """The dots that read a value which follows from the products and is as large as they are."""
    whole, found = set(products), []
    for eqn in equations:
        if whole.isdisjoint(variables(eqn.invars)):
            continue
        if eqn.primitive is lax.dot_general_p:
            found.append(eqn)
        else:
            size = aval_of(products[0]).size
            whole.update(var for var in eqn.outvars if getattr(var.aval, "size", 0) == size)
    return found


class ChainPhases(Phases):
    """`row` and `column` are the labels of M and N, even if those have the size 1."""

    follows_views = False

    def __init__(
        self, equations: Sequence[JaxprEqn], products: dict[Var, Axes], row: int, column: int
    ) -> None:
        self._second_products: list[SecondProduct] = []
        self._row, self._column = row, column
        # The label after the column's is that of K.
        self._unused_labels = itertools.count(max(row, column) + 2)
        first_products = list(products)
        super().__init__(equations, products)

        reductions = self.region.reductions
        self.second_products = list(map(self._with_layout, self._second_products))
        ends: list[Reduction | SecondProduct] = [*reductions, *self.second_products]
        by_equation = {item.eqn: item for item in ends}
        items = [by_equation[eqn] for eqn in self.after if eqn in by_equation]
        self.graph = ChainGraph(
            self.region,
            row,
            column,
            first_products,
            {},
            items,
            self.element_maps,
            functools.partial(Dependencies(self.after, [items]).needs, 0),
            [x for x in reductions if not is_chained(x, column) or column not in x.reduced_labels],
        )

    def _add_to_kernel(self, eqn: JaxprEqn) -> None:
        if eqn.primitive is lax.dot_general_p:
            self._second_products.append(self._labelled(eqn))
            self.reduced[eqn.outvars[0]] = eqn.primitive.name
            self.after.append(eqn)
            return
        try:
            super()._add_to_kernel(eqn)
        except errors.EpilogueError:
            if not is_view(eqn):
                raise
            reason = "it rearranges the product, which a chain of two products must keep as it is"
            raise errors.cannot_fuse(eqn, reason) from None

    def _labelled(self, eqn: JaxprEqn) -> SecondProduct:
        row, column = self._row, self._column
        found = second_product(eqn, self.region, row, column, lambda _: next(self._unused_labels))
        if isinstance(found, Refusal):
            raise errors.cannot_fuse(eqn, f"it {found.reason}")
        if column not in found.reduced_labels:
            raise errors.cannot_fuse(eqn, "a second product must sum over the first one's N")
        return found

    def _with_layout(self, product: SecondProduct) -> SecondProduct:
        """If a transpose follows, as in `einsum`, the kernel writes that, which saves a copy."""
        for eqn in self.after:
            if eqn.primitive is lax.transpose_p and eqn.invars[0] is product.result:
                axes = tuple(product.result_axes[axis] for axis in eqn.params["permutation"])
                return replace(product, layout=labels_of(axes))
        return product
