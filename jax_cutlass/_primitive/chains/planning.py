"""Turns a call of the chain primitive into the problems of its kernels, and picks their tilings."""

import functools
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, INT32, DType, is_narrow_float
from jax_cutlass._base.labels import Labels
from jax_cutlass._epilogue.chains.tile_masks import TileMasks, labels_read, tile_masks
from jax_cutlass._epilogue.optimize import optimize
from jax_cutlass._epilogue.program import Builder, Node, Program, keep
from jax_cutlass._kernels.chains.heuristic import choose_tiling
from jax_cutlass._kernels.chains.problem import (
    Axis,
    ChainFactor,
    ChainProblem,
    Epilogue,
    Forms,
    Holder,
    Operand,
    Output,
    Softmax,
)
from jax_cutlass._kernels.chains.tiling import ChainTiling
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.problem import Factor, Tensor
from jax_cutlass._kernels.tiling import UnfitError
from jax_cutlass._primitive.chains.buffers import Arrangement, Buffer
from jax_cutlass._primitive.chains.spec import ChainSpec, Sum, Term
from jax_cutlass._primitive.notes import LeftToXlaError

NEEDS_HOPPER = "the kernel for chained products needs sm_90"


@dataclass(frozen=True)
class Plan:
    """One kernel, which gives some of a call's sums."""

    # The positions, in the call, of its sums and of its inputs.
    sums: Sequence[int]
    places: Sequence[int]
    arrangement: Arrangement
    problem: ChainProblem
    tiling: ChainTiling
    masks: TileMasks
    # The buffers are numbered through `inputs`, any table, and `results`.
    inputs: Sequence[Buffer]
    results: Sequence[Buffer]
    follows_config: bool


def plans_for(spec: ChainSpec, avals: Sequence[Any], device: Device) -> list[Plan]:
    """Takes a spec without rules. Raises LeftToXlaError if no kernel can run it."""
    if not device.has_wgmma:
        raise LeftToXlaError(NEEDS_HOPPER)

    def plans(sums: Sequence[int]) -> list[Plan]:
        own, places = spec.pruned([spec.sums[index] for index in sums])
        try:
            return [_plan(own, [avals[place] for place in places], device, sums, places)]
        except UnfitError as error:
            # A remainder stays with its sum.
            starts = [place for place, i in enumerate(sums) if not spec.sums[i].is_remainder]
            if len(starts) < 2:
                raise LeftToXlaError(str(error)) from None
            middle = starts[len(starts) // 2]
            return plans(sums[:middle]) + plans(sums[middle:])

    # A sum that keeps the columns holds one tile of them, so it cannot share a kernel's steps.
    apart = [index for index, own in enumerate(spec.sums) if spec.column in own.labels]
    others = [index for index in range(len(spec.sums)) if index not in apart]
    groups = [others] * bool(others or not apart) + [[index] for index in apart]
    return [plan for sums in groups for plan in plans(sums)]


def _plan(
    spec: ChainSpec,
    avals: Sequence[Any],
    device: Device,
    sums: Sequence[int],
    places: Sequence[int],
) -> Plan:
    whole = Arrangement.of(spec, avals)
    masks = tile_masks(spec.program, spec.has_softmax, spec.inputs, whole.rows, spec.column)
    dtypes = [aval.dtype for aval in avals]
    slabs = whole.slabs_for(device.multiprocessors)
    built = _ProblemBuilder(Arrangement.of(spec, avals, 1, slabs), dtypes, masks)
    try:
        tiling, follows = choose_tiling(built.problem, spec.config, device), True
    except UnfitError:
        # A config is written for the forward kernel, and the others may need more room.
        tiling, follows = choose_tiling(built.problem, GemmConfig(), device), False
    if tiling.parts > 1:
        built = _ProblemBuilder(Arrangement.of(spec, avals, tiling.parts, slabs), dtypes, masks)
    return Plan(
        sums,
        places,
        built.arrangement,
        built.problem,
        tiling,
        masks,
        built.inputs,
        built.results,
        follows,
    )


class _Piece(NamedTuple):
    """One of the kernel's weights: an output of the program, or what bfloat16 takes from one."""

    output: int
    is_rest: bool = False


def _pieces(term: Term) -> list[_Piece]:
    return [_Piece(term.weight), *[_Piece(term.weight, is_rest=True)] * term.is_split]


class _ProblemBuilder:
    def __init__(self, arrangement: Arrangement, dtypes: Sequence[DType], masks: TileMasks) -> None:
        self.arrangement, self._spec, self._dtypes = arrangement, arrangement.spec, dtypes
        self.inputs: list[Buffer] = []
        self.results: list[Buffer] = []
        # By the position of an input, and whether it is transposed.
        self._factors: dict[tuple[int, bool], ChainFactor] = {}
        self._operands: dict[Node, Operand] = {}
        self._is_masked = masks.holds is not None
        # A mask that only partial tiles read is not worth a place in the ring.
        self._read_by_open_tiles = masks.open.inputs("operand")
        terms = (term for own in self._spec.sums for term in own.terms)
        self._weights = sorted({piece for term in terms for piece in _pieces(term)})

        spec = self._spec
        for place in spec.second_factors():
            self._second_factor(place)
        products = tuple(
            tuple((self._factor(a, Holder.ROWS), self._factor(b, Holder.EARLY)) for a, b in pairs)
            for pairs in spec.products
        )
        weights = Forms(self._weighing(masks.general), self._weighing(masks.open))
        scoring = self._scoring(masks) if spec.has_softmax else None
        # Inputs are numbered before results.
        epilogues = list(map(self._epilogue, spec.sums))
        outputs = tuple(map(self._output, spec.sums, epilogues))
        self.problem = ChainProblem(
            m=arrangement.size(*arrangement.rows),
            n=arrangement.size(spec.column),
            outer=tuple(map(arrangement.size, arrangement.outer)),
            inner=arrangement.visits,
            # Vectors go last, as a swizzled tile must start on a multiple of 1024 bytes.
            factors=tuple(sorted(self._factors.values(), key=lambda own: own.is_vector)),
            products=products,
            operands=tuple(self._operands.values()),
            weights=weights,
            outputs=outputs,
            softmax=scoring
            and Softmax(*scoring, masks.floor, self._statistic(), self._statistic()),
            is_masked=self._is_masked,
            # Under a causal mask, late queries and early keys have the most to do.
            is_descending=spec.row < spec.column,
        )

    def _read(self, buffer: Buffer, rows: Labels, column: int) -> Tensor:
        self.inputs.append(buffer)
        return self.arrangement.tensor(len(self.inputs) - 1, buffer, rows, column)

    def _write(self, buffer: Buffer, column: int | None) -> Tensor:
        number = len(self.inputs) + self._is_masked + len(self.results)
        self.results.append(buffer)
        return self.arrangement.tensor(number, buffer, self.arrangement.rows, column)

    def _second_factor(self, place: int) -> int:
        return self._factor(place, Holder.LATE, self._dtypes[place] == FLOAT32)

    def _factor(self, place: int, holder: Holder, is_transposed: bool = False) -> int:
        """A factor of both a first and a second product is loaded once."""
        key, spec = (place, is_transposed), self._spec
        if key not in self._factors:
            buffer = self.arrangement.factor(
                place, self._dtypes[place], is_transposed=is_transposed
            )
            rows = self.arrangement.rows if holder is Holder.ROWS else (spec.column,)
            rows = (spec.width_of(place),) if is_transposed else rows
            tensor = self._read(buffer, rows, buffer.labels[-1])
            axes = (Axis.ROW if holder is Holder.ROWS else Axis.COLUMN, Axis.WIDTH)
            axes = axes[::-1] if is_transposed else axes
            self._factors[key] = ChainFactor(Factor.of(tensor), holder, axes)
        return list(self._factors).index(key)

    def _with_ports(self, program: Program) -> Program:
        """Numbers a program's operands and indices as the kernel's ports are."""

        def renumber(builder: Builder, node: Node) -> int | None:
            if node.operation not in ("operand", "index"):
                return None
            if node not in self._operands:
                self._operands[node] = self._operand(node)
            return builder.add("operand", (), node.dtype, list(self._operands).index(node))

        return program.rewritten(renumber)

    def _operand(self, node: Node) -> Operand:
        arrangement, spec, place = self.arrangement, self._spec, node.detail
        if node.operation == "index":
            return self._index(node.detail)
        labels = spec.inputs[place]
        if spec.column in labels and set(labels).isdisjoint(arrangement.rows):
            vector = self._read(
                arrangement.vector(place, node.dtype), arrangement.rows, spec.column
            )
            row = replace(vector, rows=1, row_stride=vector.columns)
            return self._in_ring(place, row, (Axis.WIDTH, Axis.COLUMN))
        buffer = arrangement.operand(labels, node.dtype, place)
        tensor = self._read(buffer, arrangement.rows, spec.column)
        if not (tensor.is_dense and tensor.is_aligned and place in self._read_by_open_tiles):
            return tensor
        if tensor.rows_contiguous:
            return self._in_ring(place, tensor, (Axis.ROW, Axis.COLUMN))
        return self._in_ring(place, tensor.transposed(), (Axis.COLUMN, Axis.ROW))

    def _index(self, label: int) -> Operand:
        arrangement, column = self.arrangement, self._spec.column
        if label == column:
            return Axis.COLUMN
        if (label,) == arrangement.rows:
            return Axis.ROW
        buffer = replace(arrangement.operand((label,), INT32, None), counted=label)
        return self._read(buffer, arrangement.rows, column)

    def _in_ring(self, place: int, tensor: Tensor, axes: tuple[Axis, Axis]) -> ChainFactor:
        self._factors[place, False] = ChainFactor(tensor, Holder.LATE, axes, is_operand=True)
        return self._factors[place, False]

    def _weighing(self, program: Program) -> Program:
        spec, builder = self._spec, Builder()
        outputs = builder.inline(program, keep)
        weights = []
        for output, is_rest in self._weights:
            weight = builder.convert(outputs[output], FLOAT32)
            if spec.has_softmax:
                exponential = builder.add("product", (), FLOAT32, len(spec.products))
                weight = builder.apply("mul", exponential, weight)
            if is_rest:
                rounded = builder.convert(builder.convert(weight, BFLOAT16), FLOAT32)
                weight = builder.apply("sub", weight, rounded)
            weights.append(weight)
        # A weight that a tensor core reads has no more than 11 bits.
        wide = {
            term.weight
            for own in spec.sums
            for term in own.terms
            if term.factor is None and not is_narrow_float(own.dtype)
        }
        narrow = [piece.output not in wide for piece in self._weights]
        return self._with_ports(optimize(builder.finish(weights), narrow))

    def _scoring(self, masks: TileMasks) -> tuple[Forms, Program]:
        """Returns the score's forms, and the scale that the open one leaves out."""
        general, builder = Builder(), Builder()
        whole = general.convert(general.inline(masks.general, keep)[0], FLOAT32)
        score = builder.convert(builder.inline(masks.open, keep)[0], FLOAT32)
        scale, node = builder.constant(1, FLOAT32), builder.nodes[score]
        if node.operation == "mul":
            for one, other in (node.arguments, node.arguments[::-1]):
                if self._is_scalar(builder.finish([other])):
                    score, scale = one, other
        # The backward kernels must get the same bits, to subtract the maxima from.
        exact = functools.partial(optimize, narrow=[False], shifted=[0])
        programs = (general.finish([whole]), builder.finish([score]), builder.finish([scale]))
        *forms, factor = (self._with_ports(exact(program)) for program in programs)
        return Forms(*forms), factor

    def _is_scalar(self, program: Program) -> bool:
        labels = labels_read(program.nodes, self._spec.inputs)
        matrix = (*self.arrangement.rows, self._spec.column)
        return not program.inputs("product") and labels.isdisjoint(matrix)

    def _epilogue(self, own: Sum) -> Epilogue | None:
        """Returns a result's epilogue, unless XLA has to run it."""
        arrangement, factor = self.arrangement, own.terms[0].factor
        if own.epilogue is None or factor is None or not arrangement.completes(own):
            return None
        (program, places), width = own.epilogue.compacted(), self._spec.width_of(factor)

        def operand(place: int) -> Tensor:
            labels = self._spec.inputs[place]
            last = width if width in labels else None
            buffer = arrangement.buffer(labels, last, self._dtypes[place], place)
            return self._read(buffer, arrangement.rows, width)

        def round_sum(builder: Builder, node: Node) -> int | None:
            if node.operation != "product":
                return None
            return builder.convert(builder.add("product", (), FLOAT32, 0), node.dtype)

        lean = optimize(program.rewritten(round_sum), [is_narrow_float(own.dtype)])
        return Epilogue(lean, tuple(map(operand, places)))

    def _output(self, own: Sum, epilogue: Epilogue | None) -> Output:
        buffer, has_columns = self.arrangement.result(own), self._spec.column in own.labels
        if own.is_remainder:
            tensor = self._write(buffer, buffer.labels[-1])
            renormalises = self._spec.is_rounded_softmax(own)
            return Output(tensor, is_remainder=True, renormalises=renormalises)
        terms = tuple(
            (self._weights.index(piece), self._second_factor(term.factor))
            for term in own.terms
            if term.factor is not None
            for piece in _pieces(term)
        )
        return Output(
            self._write(buffer, buffer.labels[-1] if terms or has_columns else None),
            terms,
            self._weights.index(_Piece(own.terms[0].weight)),
            has_columns,
            # One part of a row may be empty while another is not.
            own.empty_is_zero or self.arrangement.size(self.arrangement.part) > 1,
            epilogue,
        )

    def _statistic(self) -> Tensor:
        return self._write(self.arrangement.statistic(), None)
