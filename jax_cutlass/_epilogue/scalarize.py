"""Reduces equations on arrays to a scalar program, by following each value back along its axes."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal, Var

from jax_cutlass._base.compat.equations import custom_body, is_custom_call
from jax_cutlass._base.dtypes import EPILOGUE_DTYPES, INT32
from jax_cutlass._base.inlining import with_calls_inlined
from jax_cutlass._base.jaxprs import Atom, aval_of
from jax_cutlass._base.labels import Axes, Labels, labels_of, own_axes
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.operations import add_equation, is_elementwise
from jax_cutlass._epilogue.program import Builder, Node, Program
from jax_cutlass._epilogue.reducers import ValueReducer, reducer_for
from jax_cutlass._epilogue.view_labels import ViewLabels


@dataclass(frozen=True, eq=False)
class CustomRule:
    """A custom_jvp or custom_vjp call, kept at its traced shapes for JAX to differentiate."""

    eqn: JaxprEqn
    output: int
    input_axes: tuple[Axes, ...]
    output_axes: Axes
    # What those labels stand for, if it was called on a view of the product.
    views: ViewLabels | None = None

    def product_labels(self, axes: Axes) -> Labels:
        return self.views.product_labels(labels_of(axes)) if self.views else labels_of(axes)


@dataclass(frozen=True)
class ElementMap:
    """Says which element of each input an element of an equation's output is computed from.

    `sources` gives, for each axis of each input, the axis of the output that it runs along. For a
    bias of shape [n] that is broadcast to [m, n], it is ((1,),).
    """

    eqn: JaxprEqn
    sources: tuple[Axes, ...]
    # A custom call's body, with the output's axes as labels.
    body: Program | None = None
    output: int = 0

    @classmethod
    def of_copy(cls, eqn: JaxprEqn) -> "ElementMap":
        """The map of an equation whose one output holds the elements of its one input."""
        return cls(eqn, (own_axes(aval_of(eqn.outvars[0]).shape),))

    def input_axes(self, axes: Axes) -> list[Axes]:
        return [tuple([None if i is None else axes[i] for i in source]) for source in self.sources]


def _element_map(eqn: JaxprEqn, var: Var) -> ElementMap | None:
    """As `element_map_for`, but not for `reshard`."""
    name = eqn.primitive.name
    if aval_of(var).dtype not in EPILOGUE_DTYPES:
        return None
    if is_custom_call(eqn) and all(isinstance(x.aval, ShapedArray) for x in eqn.invars):
        return _custom_map(eqn, eqn.outvars.index(var))
    if is_elementwise(eqn) or (name == "iota" and not eqn.invars):
        return ElementMap(eqn, tuple(own_axes(aval_of(atom).shape) for atom in eqn.invars))
    if len(eqn.invars) != 1:
        return None

    before, after = aval_of(eqn.invars[0]).shape, aval_of(var).shape
    if name == "broadcast_in_dim":
        targets = eqn.params["broadcast_dimensions"]
    elif name == "transpose":
        targets = [eqn.params["permutation"].index(axis) for axis in range(len(before))]
    elif (
        name == "squeeze"
        or isinstance(reducer_for(eqn), ValueReducer)
        or (name == "reshape" and not eqn.params["dimensions"])
    ):
        if [size for size in before if size != 1] != [size for size in after if size != 1]:
            return None
        kept = (axis for axis, size in enumerate(after) if size != 1)
        targets = [None if size == 1 else next(kept) for size in before]
    else:
        return None
    source = tuple(None if size == 1 else axis for size, axis in zip(before, targets, strict=True))
    return ElementMap(eqn, (source,))


def element_map_for(eqn: JaxprEqn, var: Var) -> ElementMap | None:
    """None unless the equation is elementwise, an iota, or only moves or adds axes.

    It also looks through `reshard`, which `where` inserts. The caller shards the results.
    """
    if eqn.primitive.name == "reshard" and aval_of(var).dtype in EPILOGUE_DTYPES:
        return ElementMap.of_copy(eqn)
    return _element_map(eqn, var)


def _custom_map(eqn: JaxprEqn, output: int) -> ElementMap | None:
    """For a function with its own derivative, if its body is elementwise."""
    shape = aval_of(eqn.outvars[output]).shape
    try:
        body, used = scalarize_whole(custom_body(eqn), output, own_axes(shape))
    except UnfusableError:
        return None
    sources = []
    for index, atom in enumerate(eqn.invars):
        # An input that only the derivative uses broadcasts as NumPy's would.
        own = aval_of(atom).shape
        first = len(shape) - len(own)
        aligned = tuple(None if axis is None else first + axis for axis in own_axes(own))
        fits = first >= 0 and all(size in (1, shape[first + i]) for i, size in enumerate(own))
        if aval_of(atom).dtype not in EPILOGUE_DTYPES or not (index in used or fits):
            return None
        sources.append(used.get(index, aligned))
    return ElementMap(eqn, tuple(sources), body, output)


def scalarize_whole(jaxpr: Any, output: int, axes: Axes) -> tuple[Program, dict[int, Axes]]:
    """One output of a wholly elementwise jaxpr, as a program whose operands are the jaxpr's inputs.

    It also gives the labels of each input that the program reads. Raises UnfusableError.
    """
    graph = with_calls_inlined(jaxpr)
    definitions = graph.definitions()
    used: dict[int, Axes] = {}

    def leaf(atom: Atom, wanted: Axes) -> int:
        index = next((i for i, var in enumerate(graph.inputs) if var is atom), None)
        if index is None or used.setdefault(index, wanted) != wanted:
            raise UnfusableError("a function with its own derivative is not elementwise")
        return scalarizer.builder.add("operand", (), aval_of(atom).dtype, index)

    scalarizer = Scalarizer(
        lambda var: element_map_for(definitions[var], var) if var in definitions else None, leaf
    )
    return scalarizer.builder.finish([scalarizer.node(graph.outputs[output], axes)]), used


class Scalarizer:
    """Builds the node for one element of a value.

    It computes a value for which `element_map` gives a map, and calls `leaf` for any other.
    """

    def __init__(
        self, element_map: Callable[[Var], ElementMap | None], leaf: Callable[[Atom, Axes], int]
    ) -> None:
        self.builder = Builder()
        self._map_of = element_map
        self._leaf = leaf
        self._nodes: dict[tuple[int, Axes], int] = {}

    def node(self, root: Atom, root_axes: Axes) -> int:
        # A stack of its own, since an epilogue may be deeper than Python's recursion limit.
        stack: list[tuple[Atom, Axes, ElementMap | None]] = [(root, root_axes, None)]
        while stack:
            atom, axes, element_map = stack.pop()
            if (id(atom), axes) in self._nodes:
                continue
            if element_map is not None:
                self._nodes[id(atom), axes] = self._build(element_map, axes)
            elif isinstance(atom, Literal) and not aval_of(atom).shape:
                self._nodes[id(atom), axes] = self.builder.constant(atom.val, aval_of(atom).dtype)
            elif isinstance(atom, Var) and (element_map := self._map_of(atom)) is not None:
                stack.append((atom, axes, element_map))
                inputs = list(
                    zip(element_map.eqn.invars, element_map.input_axes(axes), strict=True)
                )
                stack.extend((source, wanted, None) for source, wanted in reversed(inputs))
            else:
                self._nodes[id(atom), axes] = self._leaf(atom, axes)
        return self._nodes[id(root), root_axes]

    def node_by(self, element_map: ElementMap, axes: Axes) -> int:
        """For a `leaf` that decides, by the labels, to compute a value after all."""
        for atom, own in zip(element_map.eqn.invars, element_map.input_axes(axes), strict=True):
            self.node(atom, own)
        return self._build(element_map, axes)

    def _build(self, element_map: ElementMap, axes: Axes) -> int:
        eqn, input_axes = element_map.eqn, element_map.input_axes(axes)
        arguments = [
            self._nodes[id(atom), own] for atom, own in zip(eqn.invars, input_axes, strict=True)
        ]
        if element_map.body is not None:

            def substitute(builder: Builder, node: Node) -> int | None:
                if node.operation == "operand":
                    return arguments[node.detail]
                if node.operation == "index":
                    return self._index(axes[node.detail])
                if node.operation == "custom":
                    # The outer rule takes the place of any inside it.
                    return node.arguments[0]
                return None

            (value,) = self.builder.inline(element_map.body, substitute)
            rule = CustomRule(eqn, element_map.output, tuple(input_axes), axes)
            return self.builder.add(
                "custom", (value, *arguments), self.builder.nodes[value].dtype, rule
            )
        if eqn.primitive.name == "iota":
            return self.builder.convert(
                self._index(axes[eqn.params["dimension"]]), aval_of(eqn.outvars[0]).dtype
            )
        if is_elementwise(eqn):
            return add_equation(self.builder, eqn, arguments)
        return arguments[0]

    def _index(self, label: int | None) -> int:
        if label is None:
            return self.builder.constant(0, INT32)
        return self.builder.add("index", (), INT32, label)
