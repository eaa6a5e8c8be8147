"""The primitive's one parameter: which axes meet, and what follows the product."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, Generic, NamedTuple, TypeVar

from jax_cutlass._base.blocks import CODEBOOK_ENTRIES, WHOLE, Extra, block_counts
from jax_cutlass._base.dtypes import (
    BFLOAT16,
    E4M3,
    FLOAT16,
    FLOAT32,
    HALVES,
    DType,
    accumulator_for,
    product_dtype,
)
from jax_cutlass._base.labels import Axes, Labels
from jax_cutlass._epilogue.program import Program, casts
from jax_cutlass._epilogue.results import Result
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._kernels.problem import BLOCK

T = TypeVar("T")

# The explicit mesh axes that a label is sharded over.
Partition = tuple[tuple[int, tuple[str, ...]], ...]


@dataclass(frozen=True)
class Ragged:
    """Says that groups divide the axis of A that has the label `rows`.

    An int32 input, with the labels `sizes`, holds the groups' sizes along the label `groups`.

    In `ragged_dot` itself, `rows` is an axis of the product, and each row takes its group's part of
    B and of any operand that has the label `groups`. In the gradient of its weights, `rows` is
    summed over, and `groups` is an axis of the product: each group has a sum of its own.
    """

    rows: int
    groups: int
    sizes: Labels


@dataclass(frozen=True)
class Scaling:
    """Says that a factor holds quantised values, which stand for `(values - zero_point) * scale`.

    The scale and the zero point are further inputs, with the factor's labels. Along each label they
    have one element for each block. A codebook or a tensor scale may take the zero point's place.
    """

    # What that is rounded to.
    dtype: DType
    # Each label whose blocks are longer than 1, with their length or WHOLE.
    blocks: tuple[tuple[int, int], ...]
    extra: Extra | None = None
    # The labels along which a codebook or a tensor scale does not vary. A codebook has its entries
    # along the last of them.
    shared: Labels = ()

    @classmethod
    def along(
        cls, axes: Axes, block: Sequence[int], dtype: DType, extra: Extra | None, shared: Labels
    ) -> "Scaling":
        """From a block's length along each of an array's axes."""
        pairs = zip(axes, block, strict=True)
        blocks = tuple((label, n) for label, n in pairs if label is not None and n != 1)
        return cls(dtype, blocks, extra, shared)

    def block(self, labels: Labels) -> tuple[int, ...]:
        return tuple(dict(self.blocks).get(label, 1) for label in labels)


class Inputs(NamedTuple, Generic[T]):
    """A call's inputs, in the order in which the primitive takes them."""

    # A and each B, as they are stored.
    values: Sequence[T]
    # A ragged product has one array of them, and any other has none.
    group_sizes: Sequence[T]
    # The scale and any zero point of each quantised factor.
    scales: Sequence[T]
    # What only the epilogue reads.
    operands: Sequence[T]

    @property
    def of_products(self) -> tuple[T, ...]:
        """The inputs of the same call without its epilogue."""
        return (*self.values, *self.group_sizes, *self.scales)


@dataclass(frozen=True, repr=False)
class GemmSpec:
    """Describes `gemm(a, *b, *operands)` with labels, so that no rule has to move data.

    For `gelu(x @ w + bias)`, `a` is (0, 2), `b` is (2, 1) and `operands` is ((1,),). `space` holds
    the labels that the epilogue runs over, here (0, 1). Any other label of A is also B's, and is
    summed over. `named` tells the inputs apart.
    """

    a: Labels
    b: Labels
    space: Labels
    program: Program
    results: tuple[Result, ...]
    operands: tuple[Labels, ...] = ()
    products: int = 1
    allows_tf32: bool = True
    config: GemmConfig = GemmConfig()  # noqa: RUF009
    # Fixes how the space is sharded. None lets it follow from the inputs.
    partition: Partition | None = None
    ragged: Ragged | None = None
    # Operands that nothing reads afterwards, so that results may take their memory. If one is read
    # after all, XLA copies it.
    donated: tuple[int, ...] = ()
    # Labels that we have padded, each with the size that the user knows. Only records read this.
    unpadded: tuple[tuple[int, int], ...] = ()
    # Of A, and of each B.
    scalings: tuple[Scaling | None, Scaling | None] = (None, None)
    # Whether the call quantises its factors to float8, and so do those of its derivatives.
    quantizes: bool = False
    # Whether the user asked for the highest precision, even of 16-bit factors.
    is_precise: bool = False
    # The product's dtype in the program that the call stands for. None means the accumulator's.
    nominal_dtype: DType | None = None
    # Whether the first operands, one for each product, are scales that belong to a factor.
    has_factor_scales: bool = False

    @property
    def inputs(self) -> tuple[Labels, ...]:
        sizes = [self.ragged.sizes] if self.ragged else []
        scales = [(self.a, self.b)[factor > 0] for factor in self.scale_owners]
        return (self.a, *[self.b] * self.products, *sizes, *scales, *self.operands)

    @property
    def scale_owners(self) -> tuple[int, ...]:
        """For each input that is a scale or a zero point, the position of its factor."""
        if not any(self.scalings):
            return ()
        counts = [1 + bool(own.extra) if own else 0 for own in self.scalings]
        return tuple(i for i in range(1 + self.products) for _ in range(counts[i > 0]))

    @property
    def places(self) -> Inputs[int]:
        """The position of each input."""
        return self.named(range(len(self.inputs)))

    @property
    def contracted(self) -> Labels:
        return tuple(label for label in self.a if label not in self.space)

    @property
    def sums_groups(self) -> bool:
        """Whether groups divide K, as in the gradient of experts' weights."""
        return self.ragged is not None and self.ragged.rows not in self.space

    @property
    def product_labels(self) -> Labels:
        """The labels of `space` that the products have. `vmap` of an operand alone adds others."""
        own = sum(self.named(self.inputs).of_products, ())
        return tuple(label for label in self.space if label in own)

    @property
    def output_dtypes(self) -> list[DType]:
        """Of the program's outputs, before any reduction."""
        return [self.program.nodes[output].dtype for output in self.program.outputs]

    @property
    def result_dtypes(self) -> list[DType]:
        return list(map(result_dtype, self.results, self.output_dtypes))

    @property
    def is_plain(self) -> bool:
        """Whether this is one product with no epilogue but a cast."""
        if self.products > 1 or self.operands or len(self.results) > 1:
            return False
        (result,) = self.results
        bare = casts(self.program.nodes[0].dtype, self.result_dtypes)
        return self.program == bare and result.reducer is None and not result.interleave

    def named(self, inputs: Sequence[T]) -> Inputs[T]:
        """Gives names to anything that is in the order of the inputs."""
        first_size = 1 + self.products
        first_scale = first_size + (self.ragged is not None)
        first_operand = first_scale + len(self.scale_owners)
        return Inputs(
            inputs[:first_size],
            inputs[first_size:first_scale],
            inputs[first_scale:first_operand],
            inputs[first_operand:],
        )

    def factors(self, inputs: Sequence[T]) -> list[tuple[T, ...]]:
        """Returns A and each B, each followed by any scale and zero point."""
        named = self.named(inputs)
        scales = list(zip(self.scale_owners, named.scales, strict=False))
        return [
            (values, *(scale for owner, scale in scales if owner == place))
            for place, values in enumerate(named.values)
        ]

    def on_factors(
        self, factors: Sequence[Sequence[T]], grouping: Sequence[T], operands: Sequence[T] = ()
    ) -> tuple["GemmSpec", list[T]]:
        """The reverse of `factors`. One that comes without a scale is no longer quantised."""
        a, b = (self.scalings[side] if len(factors[side]) > 1 else None for side in (0, 1))
        scales = [scale for factor in factors for scale in factor[1:]]
        inputs = [*(factor[0] for factor in factors), *grouping, *scales, *operands]
        return replace(self, scalings=(a, b)), inputs

    def factor_dtypes(self, inputs: Sequence[Any]) -> tuple[DType, DType]:
        """Of A and the Bs, once they are dequantised."""
        a, b = ((own or value).dtype for own, value in zip(self.scalings, inputs, strict=False))
        return a, b

    def rounded_dtype(self, factor_dtypes: tuple[DType, DType]) -> DType:
        """The narrowest dtype that the product, its tangent or its cotangent may be rounded to.

        float16 has less range than any other product's dtype, so the program must ask for it.
        """
        usual = product_dtype(*factor_dtypes)
        return FLOAT32 if usual == FLOAT16 != self.nominal_dtype else usual

    def sent_dtype(self, factor_dtypes: tuple[DType, DType]) -> DType:
        """The dtype in which partial products cross between devices, as wide as XLA's would be."""
        accumulator = accumulator_for(*factor_dtypes)
        if self.nominal_dtype not in HALVES or accumulator != FLOAT32:
            return accumulator
        if self.rounded_dtype(factor_dtypes) == FLOAT16:
            return FLOAT16
        # Products of other factors may still wait for their scales, and need bfloat16's range. A
        # float16 result also needs more digits than that has, unless the factors are quantised.
        return FLOAT32 if self.nominal_dtype == FLOAT16 and not any(self.scalings) else BFLOAT16

    def block_of(self, place: int) -> tuple[int, ...]:
        """Along each axis of an input, how many of its label's indices share an element."""
        if place not in (scales := self.places.scales):
            return (1,) * len(self.inputs[place])
        if owner := self.whole_matrix_inputs.get(place):
            return tuple(WHOLE if label in owner.shared else 1 for label in self.inputs[place])
        scaling = self.scalings[self.scale_owners[scales.index(place)] > 0]
        assert scaling
        return scaling.block(self.inputs[place])

    @property
    def whole_matrix_inputs(self) -> dict[int, Scaling]:
        """The position of each codebook and tensor scale, with its factor's scaling."""
        scalings = (*self.scalings, self.scalings[1])
        pairs = zip(self.factors(range(len(self.inputs))), scalings, strict=False)
        return {places[2]: own for places, own in pairs if own and own.shared}

    def sizes(self, shapes: Sequence[Sequence[Any]]) -> dict[int, Any]:
        named = self.named(list(zip(self.inputs, shapes, strict=True)))
        return {
            label: size
            for labels, shape in (*named.values, *named.group_sizes, *named.operands)
            for label, size in zip(labels, shape, strict=True)
        }

    def shapes(self, sizes: Mapping[int, Any]) -> list[tuple[Any, ...]]:
        """The reverse of `sizes`."""
        shapes = [
            list(block_counts([sizes[label] for label in labels], self.block_of(place)))
            for place, labels in enumerate(self.inputs)
        ]
        for place, scaling in self.whole_matrix_inputs.items():
            if scaling.extra == "codebook":
                shapes[place][self.inputs[place].index(scaling.shared[-1])] = CODEBOOK_ENTRIES
        return list(map(tuple, shapes))

    def bare(self, operand_dtypes: tuple[DType, DType], dtypes: Sequence[DType]) -> "GemmSpec":
        """The same products with no epilogue, one for each of `dtypes`."""
        return replace(
            self,
            space=self.product_labels,
            program=casts(accumulator_for(*operand_dtypes), dtypes),
            results=(Result(self.product_labels),) * len(dtypes),
            operands=(),
            donated=(),
            products=len(dtypes),
            has_factor_scales=False,
        )

    @property
    def early_scales(self) -> int:
        """How many of the first operands multiply partial products before they are sent.

        XLA merges the all-reduces of a sum's terms, and turns one into a reduce-scatter, only if no
        arithmetic follows them directly. Its own partial products hold a factor's scale too.
        """
        if not self.has_factor_scales or not self.program.without_scales(self.products):
            return 0
        labels = {label for own in self.operands[: self.products] for label in own}
        return self.products if labels <= set(self.product_labels) else 0

    def partial_sums(self, operand_dtypes: tuple[DType, DType], outer: Labels = ()) -> "GemmSpec":
        """Returns the products that are summed over the labels `outer`, or else over devices.

        Those for devices also read the `early_scales`.
        """
        dtype = accumulator_for(*operand_dtypes) if outer else self.sent_dtype(operand_dtypes)
        dtypes = [dtype] * self.products
        bare = replace(self, space=outer + self.space).bare(operand_dtypes, dtypes)
        if outer or not (count := self.early_scales):
            return bare
        return replace(
            bare, program=bare.program.with_scales(count), operands=self.operands[:count]
        )

    def after_partial_sums(self) -> "GemmSpec":
        """Returns the spec whose program finishes what devices have summed."""
        program = self.program.without_scales(self.products) if self.early_scales else None
        return replace(self, program=program or self.program, has_factor_scales=False)

    def with_companions(self) -> tuple["GemmSpec", list[list[int]]]:
        """Appends the results that its reducers need, to merge their parts, and that it lacks.

        It also gives the positions of each result's companions.
        """
        stores = list(zip(self.program.outputs, self.results, strict=True))
        positions = []
        for number, result in list(stores):
            arguments = self.program.nodes[number].arguments
            companions = [
                (number if place is None else arguments[place], replace(result, reducer=reducer))
                for reducer, place in (result.reducer.companions if result.reducer else ())
            ]
            stores += [store for store in companions if store not in stores]
            positions.append(list(map(stores.index, companions)))
        outputs, results = zip(*stores, strict=True)
        program = replace(self.program, outputs=outputs)
        return replace(self, program=program, results=results), positions

    def in_float32(self) -> "GemmSpec":
        """For float16 factors that are cast to float32. TF32 holds all their bits."""
        return replace(self, allows_tf32=self.allows_tf32 and not self.is_precise)

    def without_buffer_hints(self) -> "GemmSpec":
        """For a call whose operands and results are about to get more readers."""
        results = tuple(replace(result, is_stacked=False) for result in self.results)
        return replace(self, donated=(), results=results)

    def without_rules(self) -> "GemmSpec":
        return replace(self, program=self.program.without_rules())

    def __repr__(self) -> str:
        def spell(labels: Labels) -> str:
            return "".join(chr(ord("a") + label) for label in labels)

        results = (f"{r.reducer or ''}[{spell(r.labels)}]" for r in self.results)
        operations = [node.operation for node in self.program.nodes if node.arguments]
        return f"{','.join(map(spell, self.inputs))}->{','.join(results)} {operations}"


def result_dtype(result: Result, output: DType) -> DType:
    if result.quantized:
        return E4M3 if result.quantized == "values" else FLOAT32
    return result.reducer.result_dtype(output) if result.reducer else output


def result_shape(result: Result, sizes: dict[int, Any]) -> tuple[Any, ...]:
    shape = tuple(sizes[label] for label in result.labels)
    if result.interleave:
        *batch, n, m = shape
        return (*batch, n // result.interleave, m, result.interleave)
    return (*shape[:-1], shape[-1] // BLOCK) if result.quantized == "scales" else shape
