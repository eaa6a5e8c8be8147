"""Sorts an epilogue's equations into those before, in and after the kernel."""

import contextlib
from collections.abc import Container, Iterator, Sequence

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, aval_of, variables
from jax_cutlass._base.labels import Axes
from jax_cutlass._epilogue import errors
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.front_end import Region
from jax_cutlass._epilogue.scalarize import ElementMap, element_map_for
from jax_cutlass._epilogue.view_labels import ViewLabels


def follows_xla(eqn: JaxprEqn, var: Var, left_to_xla: Container[Var]) -> bool:
    """Whether an elementwise result is better read than computed by a kernel.

    XLA adds elementwise work to a producer's kernel for free, and may narrow its result.
    """
    sources = (source for source in variables(eqn.invars) if source in left_to_xla)
    return any(aval_of(source).size == aval_of(var).size for source in sources)


class Phases:
    """Raises EpilogueError for an equation that fits no phase."""

    # Whether the region goes on through reshapes, slices and pads.
    follows_views = True

    def __init__(self, equations: Sequence[JaxprEqn], products: dict[Var, Axes]) -> None:
        self.before: list[JaxprEqn] = []
        product, axes = next(iter(products.items()))
        self.views, self._matrix_axes = ViewLabels(aval_of(product), axes), axes[-2:]
        views = self.views if self.follows_views else None
        self.region = Region(products, views=views, finds_positions=True, may_reshard=True)
        # The region's reductions are among these, as XLA finishes them.
        self.after: list[JaxprEqn] = []
        # How the kernel computes a value. Besides the region's, it may compute masks and the like.
        self.element_maps: dict[Var, ElementMap] = {}
        # The values that follow from a reduction, and the name of its primitive.
        self.reduced: dict[Var, str] = {}
        # For a value of the region that needs a reduction: where they first meet, and its name.
        self._late: dict[Var, tuple[JaxprEqn, str]] = {}
        self._left_to_xla: set[Var] = set()

        for eqn in equations:
            inputs = variables(eqn.invars)
            reduction = next((self.reduced[var] for var in inputs if var in self.reduced), None)
            if any(var in self.region.axes for var in inputs):
                meetings = [self._late[var] for var in inputs if var in self._late]
                meetings += [(eqn, reduction)] if reduction else []
                self._late.update(dict.fromkeys(eqn.outvars, meetings[0]) if meetings else {})
                self._add_to_kernel(eqn)
            elif reduction is not None:
                self._add_after(eqn, reduction)
            else:
                self._add_before(eqn)

    @property
    def has_late_values(self) -> bool:
        return bool(self._late)

    def is_reduced(self, atom: Atom) -> bool:
        return isinstance(atom, Var) and atom in self.reduced

    @contextlib.contextmanager
    def refusing_late(self, var: Var) -> Iterator[None]:
        """Explains a failure to take apart one of the region's values that needs a reduction."""
        try:
            yield
        except UnfusableError as error:
            eqn, reduction = self._late[var]
            raise errors.cannot_fuse(
                eqn,
                f"it combines the product with its own `{reduction}`, as softmax or "
                f"z - z.mean() does, and a tile cannot wait for the others ({error})",
            ) from None

    def _add_after(self, eqn: JaxprEqn, reduction: str) -> None:
        self.after.append(eqn)
        for var in eqn.outvars:
            self.reduced[var] = reduction
            if not eqn.effects and (element_map := element_map_for(eqn, var)):
                self.element_maps[var] = element_map

    def _add_before(self, eqn: JaxprEqn) -> None:
        self.before.append(eqn)
        for var in eqn.outvars:
            element_map = element_map_for(eqn, var)
            if element_map is None or eqn.effects or follows_xla(eqn, var, self._left_to_xla):
                self._left_to_xla.add(var)
            else:
                self.element_maps[var] = element_map

    def _add_to_kernel(self, eqn: JaxprEqn) -> None:
        maps = {var: own for var in eqn.outvars if (own := element_map_for(eqn, var))}
        if refusal := self.region.add(eqn, maps.get):
            raise errors.cannot_fuse(eqn, f"it {refusal.reason}")
        self.element_maps |= maps
        if eqn.outvars[0] in self.region.axes:
            return
        reduction = self.region.reductions[-1]
        # The last two axes are M and N, in the product or in a transposed view of it.
        reduced = self.views.product_labels(reduction.reduced_labels)
        is_early = max(reduction.positions) < len(reduction.source_axes) - 2
        if is_early and set(reduced).isdisjoint(self._matrix_axes):
            raise errors.cannot_fuse(eqn, "a reduction must include M or N, not only batch axes")
        self.reduced[reduction.result] = eqn.primitive.name
        self.after.append(eqn)
