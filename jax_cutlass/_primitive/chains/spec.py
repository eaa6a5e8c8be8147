"""One call of the chain primitive: first products, a program, and sums of its outputs.

With a label for each axis, as in `einsum`, attention is

    products   s[b, m, n] = sum over k of q[b, m, k] * k[b, n, k]
    program    score = s * scale, weight = 1
    sums       out[b, m, d] = sum over n of softmax(score)[b, m, n] * weight * v[b, n, d]

The tangent and the gradients of such a call are calls of the same form.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jax_cutlass._base.dtypes import FLOAT32, DType
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.program import Builder, Node, Program, keep
from jax_cutlass._kernels.config import GemmConfig

# Two inputs, by position: a factor that has the row's label, and one that has the column's.
Pair = tuple[int, int]


@dataclass(frozen=True)
class Term:
    # The position of one of the program's outputs.
    weight: int
    # The input that it is rounded for and multiplied by, if any.
    factor: int | None = None
    # Whether the weight is multiplied in two pieces: as rounded, and the rest. The factor must
    # then be bfloat16.
    is_split: bool = False


@dataclass(frozen=True)
class Sum:
    """A result: its terms, summed over every label of the space that it lacks."""

    labels: Labels
    dtype: DType
    # Either each has a factor, or there is only one.
    terms: tuple[Term, ...]
    # What a softmax gives in a row whose scores are all minus infinity: 0 or NaN.
    empty_is_zero: bool = False
    # Elementwise work on a second product, which is this program's only product. Its operands are
    # numbered as the inputs are. Only the last passes of `fuse` add one, and no rule sees it.
    epilogue: Program | None = None
    # Whether it is the remainder of the sum before it, whose terms it has. See remainders.py.
    is_remainder: bool = False

    @property
    def summed_dtype(self) -> DType:
        """What the sum is rounded to, before any epilogue."""
        nodes = self.epilogue.nodes if self.epilogue else ()
        return next((node.dtype for node in nodes if node.operation == "product"), self.dtype)

    def with_epilogue(self, change: Callable[[Program], Program]) -> "Sum":
        return replace(self, epilogue=self.epilogue and change(self.epilogue))


@dataclass(frozen=True)
class ChainSpec:
    # Each input's labels. A factor has one label that the space lacks, which is its width.
    inputs: tuple[Labels, ...]
    # The labels along which the program's elements lie.
    space: Labels
    row: int
    column: int
    # Each first product is a sum of products of pairs.
    products: tuple[tuple[Pair, ...], ...]
    # Its operands are numbered as the inputs are.
    program: Program
    sums: tuple[Sum, ...]
    # Whether the program's first output is a score, whose softmax along the columns multiplies each
    # term. Two more results then follow the sums: each row's greatest score, which has no
    # derivative, and its sum of exponentials, which are measured from that.
    has_softmax: bool = False
    # Whether float16 cannot hold the cotangents, as some product's result is float32 in the user's
    # program. The gradients of float16 factors are then multiplied in TF32.
    has_wide_cotangents: bool = False
    # Whether the user's program multiplies the gradient of a softmax's scores in TF32, although all
    # factors are bfloat16. See remainders.py.
    has_float32_scores: bool = False
    config: GemmConfig = field(default_factory=GemmConfig)
    # The Explicit mesh axes that shard each label of the space.
    partition: tuple[tuple[int, tuple[str, ...]], ...] = ()

    def __repr__(self) -> str:
        softmax = ", softmax" * self.has_softmax
        return f"ChainSpec({len(self.products)} products{softmax}, {len(self.sums)} sums)"

    @property
    def row_labels(self) -> Labels:
        """The labels of a statistic of rows."""
        return tuple(label for label in self.space if label != self.column)

    @property
    def has_epilogue(self) -> bool:
        return any(own.epilogue for own in self.sums)

    @property
    def divisible(self) -> Labels:
        """The labels that devices may divide among them."""
        return self.row_labels if self.has_softmax else self.space

    @property
    def results(self) -> list[tuple[Labels, DType]]:
        statistics = [(self.row_labels, FLOAT32)] * (2 * self.has_softmax)
        return [*((own.labels, own.dtype) for own in self.sums), *statistics]

    @property
    def unused_label(self) -> int:
        return 1 + max(label for labels in self.inputs for label in labels)

    def sizes(self, arrays: Sequence[Any]) -> dict[int, Any]:
        pairs = zip(self.inputs, arrays, strict=True)
        return {x: size for own, array in pairs for x, size in zip(own, array.shape, strict=True)}

    def width_of(self, factor: int) -> int:
        (label,) = (label for label in self.inputs[factor] if label not in self.space)
        return label

    def first_factors(self) -> Iterator[int]:
        return (factor for pairs in self.products for pair in pairs for factor in pair)

    def second_factors(self) -> Iterator[int]:
        return (term.factor for own in self.sums for term in own.terms if term.factor is not None)

    def is_rounded_softmax(self, own: Sum) -> bool:
        """Whether a sum's only weight is the softmax itself, in one piece."""
        weight = self.program.nodes[self.program.outputs[own.terms[0].weight]]
        is_one = weight.operation == "constant" and weight.value == 1
        return (
            self.has_softmax and len(own.terms) == 1 and not own.terms[0].is_split and bool(is_one)
        )

    def without_rules(self) -> "ChainSpec":
        sums = tuple(own.with_epilogue(Program.without_rules) for own in self.sums)
        return replace(self, program=self.program.without_rules(), sums=sums)

    def transposed(self) -> "ChainSpec":
        """The same products with rows and columns swapped, for sums over the other of the two."""
        products = tuple(tuple((b, a) for a, b in pairs) for pairs in self.products)
        return replace(self, row=self.column, column=self.row, products=products)

    def pruned(self, sums: Sequence[Sum]) -> tuple["ChainSpec", list[int]]:
        """Returns the call that gives just these sums, and the positions of its inputs here."""
        used = [term.weight for own in sums for term in own.terms]
        weights = list(dict.fromkeys([0] * self.has_softmax + used))
        program = self.program.rewritten(keep, weights)
        # A kernel needs a first product, even if the program reads none.
        products = program.inputs("product") or [0]
        lean = replace(self, products=tuple(self.products[i] for i in products), sums=tuple(sums))
        needed = {*lean.first_factors(), *lean.second_factors(), *program.inputs("operand")}
        needed.update(*(own.epilogue.inputs("operand") for own in sums if own.epilogue))
        for label in self.space:
            # Some input must still give the label its size.
            if not any(label in self.inputs[place] for place in needed):
                needed.add(next(i for i, labels in enumerate(self.inputs) if label in labels))
        places = sorted(needed)

        def of_inputs(own: Program, products: Sequence[int] = (0,)) -> Program:
            def renumber(builder: Builder, node: Node) -> int | None:
                if kept := {"product": products, "operand": places}.get(node.operation):
                    return builder.add(node.operation, (), node.dtype, kept.index(node.detail))
                return None

            return own.rewritten(renumber)

        def renumbered(term: Term) -> Term:
            factor = None if term.factor is None else places.index(term.factor)
            return Term(weights.index(term.weight), factor, term.is_split)

        return replace(
            self,
            inputs=tuple(self.inputs[place] for place in places),
            products=tuple(
                tuple((places.index(a), places.index(b)) for a, b in own) for own in lean.products
            ),
            program=of_inputs(program, products),
            sums=tuple(
                replace(own.with_epilogue(of_inputs), terms=tuple(map(renumbered, own.terms)))
                for own in sums
            ),
        ), places
