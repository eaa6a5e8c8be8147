"""Keeps track of what each node of a chain's program is computed from."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Var

from jax_cutlass._base.labels import labels_of
from jax_cutlass._epilogue.chains.graph import ChainGraph
from jax_cutlass._epilogue.front_end import Operand
from jax_cutlass._epilogue.program import Node


class Sources(NamedTuple):
    # The labels that its operands and indices vary along.
    labels: frozenset[int] = frozenset()
    # The results of the items that it must wait for.
    needs: frozenset[Var] = frozenset()
    has_product: bool = False
    # Whether an operand of it follows from an item.
    is_late: bool = False
    # Whether it goes through a function that has its own derivative.
    has_rule: bool = False

    def __or__(self, other: "Sources") -> "Sources":
        return Sources(*(a | b for a, b in zip(self, other, strict=True)))  # type: ignore[operator]


class SourceTable:
    """Gives the `Sources` of a node by its number. The list of nodes may still grow."""

    def __init__(
        self, graph: ChainGraph, operands: Sequence[Operand], nodes: Sequence[Node]
    ) -> None:
        self._graph, self._operands, self._nodes = graph, operands, nodes
        self._found: list[Sources] = []

    def __getitem__(self, number: int) -> Sources:
        for node in self._nodes[len(self._found) : number + 1]:
            found = self._own(node)
            for argument in node.arguments:
                found |= self._found[argument]
            self._found.append(found)
        return self._found[number]

    def is_statistic(self, number: int) -> bool:
        """Whether a node follows from an item, and is the same all along a row or a column."""
        own, graph = self[number], self._graph
        return own.is_late and not own.has_product and not {graph.row, graph.column} <= own.labels

    def is_row_scale(self, number: int) -> bool:
        """Whether a node is the same all along a row."""
        return not self[number].has_product and self._graph.column not in self[number].labels

    def _own(self, node: Node) -> Sources:
        graph = self._graph
        if node.operation == "product":
            factors = graph.factors.get(graph.products[node.detail], ())
            needs = (graph.needs(atom) for atom, _ in factors if atom is not None)
            return Sources(needs=frozenset().union(*needs), has_product=True)
        if node.operation == "operand":
            atom, axes = self._operands[node.detail]
            own = frozenset() if atom is None else graph.needs(atom)
            return Sources(frozenset(labels_of(axes)), own, is_late=bool(own))
        if node.operation == "index":
            return Sources(frozenset([node.detail]))
        return Sources(has_rule=node.operation == "custom")
