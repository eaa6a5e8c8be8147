"""Sorts the equations of an epilogue that has second products, and labels those products."""

from collections.abc import Sequence
from dataclasses import dataclass

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, aval_of, variables
from jax_cutlass._base.labels import Axes
from jax_cutlass._epilogue import errors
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


@dataclass(frozen=True)
class SecondProduct:
    """A dot of one of the region's values, its `weights`, with a `factor` from outside."""

    eqn: JaxprEqn
    weights: Var
    factor: Atom
    factor_axes: Axes
    # The label of the factor's last free axis. Any other free axis is a batch axis.
    width: int
    result_axes: Axes

    @property
    def result(self) -> Var:
        return self.eqn.outvars[0]


class ChainPhases(Phases):
    """`row` and `column` are the labels of M and N, even if those have the size 1."""

    follows_views = False

    def __init__(
        self, equations: Sequence[JaxprEqn], products: dict[Var, Axes], row: int, column: int
    ) -> None:
        self.second_products: list[SecondProduct] = []
        self._row, self._column = row, column
        # The label after the column's is that of K.
        self._unused_label = max(row, column) + 2
        super().__init__(equations, products)

    def _add_to_kernel(self, eqn: JaxprEqn) -> None:
        if eqn.primitive is lax.dot_general_p:
            self.second_products.append(self._labelled(eqn))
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
        sides = [isinstance(atom, Var) and atom in self.region.axes for atom in eqn.invars]
        if all(sides):
            raise errors.cannot_fuse(eqn, "both of its factors follow from the first product")
        own, other = sides.index(True), sides.index(False)
        (weights,), factor = variables([eqn.invars[own]]), eqn.invars[other]
        summed, batch = eqn.params["dimension_numbers"]
        axes = list(self.region.axes[weights])
        if self._column not in axes:
            # N has the size 1.
            for axis in [axis for axis in summed[own] if axes[axis] is None][:1]:
                axes[axis] = self._column
        if self._column not in [axes[axis] for axis in summed[own]]:
            raise errors.cannot_fuse(eqn, "a second product must sum over the first one's N")
        paired = [*summed[own], *batch[own]]
        if self._row in [axes[axis] for axis in paired]:
            raise errors.cannot_fuse(eqn, "its other factor must not vary along the first one's M")

        labels = dict(zip([*summed[other], *batch[other]], (axes[i] for i in paired), strict=True))
        shape = aval_of(factor).shape
        free = [axis for axis in range(len(shape)) if axis not in labels]
        labels |= {axis: None if shape[axis] == 1 else self._new_label() for axis in free}
        free_axes = [labels[axis] for axis in free]
        width = next((x for x in reversed(free_axes) if x is not None), None)
        frees = [[x for axis, x in enumerate(axes) if axis not in paired], free_axes]
        return SecondProduct(
            eqn,
            weights,
            factor,
            tuple(labels[axis] for axis in range(len(shape))),
            self._new_label() if width is None else width,
            (*(axes[axis] for axis in batch[own]), *frees[own], *frees[other]),
        )

    def _new_label(self) -> int:
        self._unused_label += 1
        return self._unused_label - 1
