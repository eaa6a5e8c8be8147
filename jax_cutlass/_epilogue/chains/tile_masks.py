"""Finds the masks of a chain's program, so that its kernel can skip the tiles that they close.

    softmax(where(keep, z, -inf)) @ v    ->    a tile in which `keep` is all false adds nothing

A mask is a boolean that does not depend on the products, and that a `where` reads or that is cast
to a number. As the interface allows, a NaN or an overflow behind a mask does not reach the result.
"""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jax_cutlass._base.dtypes import BOOL, is_float
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.constants import fold
from jax_cutlass._epilogue.masks import Condition, conditions_of
from jax_cutlass._epilogue.program import Builder, Node, Program
from jax_cutlass._epilogue.reducers import LEAST_EXPONENT

# Adding anything under 1e22 to a float32 this low leaves it as it is.
ABSORBING = -1e30 * (1 - 2**-7)
# The exponential of a score this far below its row's maximum is 0 in float32.
_UNDERFLOW = 104.0
# The operations whose first argument may be a mask.
_READS_MASK = ("select_n", "convert_element_type")


@dataclass(frozen=True)
class TileMasks:
    # The whole program, and what is left of it where every mask holds.
    general: Program
    open: Program
    # Whether every mask holds for an element. None if there is no mask.
    holds: Program | None
    # A closed tile may be skipped only if each of these outputs is 0 all over it. None of them
    # varies along both the rows and the columns.
    must_vanish: Program
    # Under a softmax, closed tiles do count in a row whose greatest score is no more than this.
    floor: float


def tile_masks(
    program: Program, has_score: bool, inputs: Sequence[Labels], rows: Labels, column: int
) -> TileMasks:
    """With `has_score`, the first output is the score of a softmax that multiplies the others."""
    search = _Search(program, inputs, rows, column)
    builder, masks = search.builder, []
    assumed: dict[int, bool] = {}
    must_vanish: set[int] = set()
    floor = -math.inf
    for number, value in search.candidates():
        if number in assumed:
            continue
        closed = search.assuming(assumed | {number: not value})
        if has_score:
            score = builder.constant_value(closed[0])
            if score is None or not score <= LEAST_EXPONENT:
                continue
            floor = max(floor, float(np.float32(score) + np.float32(_UNDERFLOW)))
        elif (needed := search.all_zero_if(closed)) is not None:
            must_vanish |= needed
        else:
            continue
        assumed[number] = value
        masks.append(number if value else builder.apply("not", number))
    return TileMasks(
        builder.finish(search.outputs),
        builder.finish(search.assuming(assumed, absorbs=False)),
        builder.finish([functools.reduce(builder.both, masks)]) if masks else None,
        builder.finish(sorted(must_vanish)),
        floor,
    )


class _Search:
    def __init__(
        self, program: Program, inputs: Sequence[Labels], rows: Labels, column: int
    ) -> None:
        self.builder = Builder()
        self.outputs = self.builder.inline(program, fold)
        self._live = sorted(set().union(*map(self.builder.ancestors, self.outputs)))
        self._inputs, self._rows, self._column = inputs, rows, column
        self._zero_if = functools.cache(self._find_zero_if)

    def candidates(self) -> list[Condition]:
        """The conditions that might be masks, the outermost first."""
        nodes = self.builder.nodes
        readers = (nodes[i] for i in reversed(self._live) if nodes[i].operation in _READS_MASK)
        gates = [node.arguments[0] for node in readers if nodes[node.arguments[0]].dtype == BOOL]
        return [
            condition
            for gate in gates
            for value in (True, False)
            for condition in sorted(conditions_of(self.builder, gate, value))
            if self._labels(condition[0]) is not None
        ]

    def assuming(self, values: Mapping[int, bool], *, absorbs: bool = True) -> list[int]:
        """The outputs, where some boolean nodes have these values."""
        builder = self.builder
        copies = {number: builder.constant(value, BOOL) for number, value in values.items()}
        for number in (number for number in self._live if number not in values):
            node = builder.nodes[number].renumbered(copies)
            found = fold(builder, node)
            found = self._simplified(node, absorbs) if found is None else found
            if found is None:
                found = builder.add(node.operation, node.arguments, node.dtype, node.detail)
            copies[number] = found
        return [copies[number] for number in self.outputs]

    def _simplified(self, node: Node, absorbs: bool) -> int | None:
        """Resolves a mask that is added or subtracted, as a bias that is either 0 or huge."""
        values = list(map(self.builder.constant_value, node.arguments))
        if node.operation == "exp_difference" and values[0] == -math.inf:
            return self.builder.constant(0, node.dtype)
        if node.operation == "add" and is_float(node.dtype):
            for value, own, other in zip(values, node.arguments, node.arguments[::-1], strict=True):
                if value == 0:
                    return other
                if absorbs and value is not None and float(value) <= ABSORBING:
                    return own
        if node.operation == "sub" and is_float(node.dtype) and values[1] is not None:
            if values[1] == 0:
                return node.arguments[0]
            if absorbs and -float(values[1]) <= ABSORBING:
                return self.builder.constant(-values[1], node.dtype)
        return None

    def all_zero_if(self, numbers: Sequence[int]) -> frozenset[int] | None:
        """The nodes whose being 0 makes all of these 0, or None if there are no such nodes."""
        found = list(map(self._zero_if, numbers))
        return None if None in found else frozenset().union(*filter(None, found))

    def _find_zero_if(self, number: int) -> frozenset[int] | None:
        node = self.builder.nodes[number]
        match node.operation:
            case "constant" if node.value == 0:
                return frozenset()
            case "mul":
                found = (own for own in map(self._zero_if, node.arguments) if own is not None)
                return min(found, key=len, default=None)
            case "add" | "sub" | "neg" | "convert_element_type":
                return self.all_zero_if(node.arguments)
            case "select_n":
                return self.all_zero_if(node.arguments[1:])
            case "div":
                return self._zero_if(node.arguments[0])
            case "exp" | "exp_difference" if (labels := self._labels(number)) is not None:
                is_matrix = self._column in labels and not labels.isdisjoint(self._rows)
                return None if is_matrix else frozenset([number])
        return None

    def _labels(self, number: int) -> set[int] | None:
        """The labels that a node varies along, or None if it depends on a product."""
        nodes = [self.builder.nodes[i] for i in self.builder.ancestors(number)]
        if any(node.operation == "product" for node in nodes):
            return None
        return labels_read(nodes, self._inputs)


def labels_read(nodes: Sequence[Node], inputs: Sequence[Labels]) -> set[int]:
    """The labels of the operands and indices among these nodes."""
    indices = {node.detail for node in nodes if node.operation == "index"}
    return indices.union(*(inputs[node.detail] for node in nodes if node.operation == "operand"))
