"""Lets kernels read and write pieces of arrays where they lie."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import zip_longest
from typing import Any

import jax

from jax_cutlass._base.dtypes import FLOAT32, HALVES, bits
from jax_cutlass._base.labels import is_in_order
from jax_cutlass._epilogue.program import Builder, Node
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._kernels.problem import VECTOR_BITS, AnyTensor, Factor, Partials, Problem, Tensor
from jax_cutlass._primitive.lowering.custom_call import as_buffers, is_final, launch
from jax_cutlass._primitive.lowering.folding import Folded, fold_axes, summed_outside
from jax_cutlass._primitive.pieces import Call, MisplacedError, Window
from jax_cutlass._primitive.ragged import grouped_operands, pooled_labels
from jax_cutlass._runtime.target import Target


def types_of(windows: Sequence[Window[int]], avals: Sequence[Any]) -> list[Any]:
    return [jax.ShapeDtypeStruct(window.shape, avals[window.array].dtype) for window in windows]


def fold_pieces(
    call: Call[int], avals: Sequence[Any], types: Sequence[Any], updated: int = 0
) -> Folded:
    """Returns a call's problem, placed in the arrays that hold its pieces. Raises MisplacedError.

    The problem's buffers are, in order: one for each of `call.read`, one for the indices of each
    gathered window, `updated` more, and one for each distinct result.
    """
    spec, own = call.spec.without_rules().with_companions()[0], types_of(call.inputs, avals)
    of_products = spec.named(call.inputs).of_products
    if any(spec.scalings) and (call.later_terms or not all(x.is_whole for x in of_products)):
        raise MisplacedError
    if pooled_labels(spec) or summed_outside(spec, spec.sizes([aval.shape for aval in own])):
        raise MisplacedError
    # A user's config may be for a main loop that has no sums.
    is_pinned = bool(call.later_terms) and spec.config != GemmConfig()
    if is_pinned or not all(window.is_whole for window in spec.named(call.inputs).group_sizes):
        raise MisplacedError
    folded, count = fold_axes(spec, own), len(spec.places.values)
    alternating, gathered = _alternating(call, folded, avals), _gathered(call)
    problem = alternating or folded.problem

    def as_read(folded: Folded, tensor: AnyTensor, first: int = 0) -> AnyTensor:
        if (index := tensor.buffer) is None:
            return tensor
        window = call.read[first + index]
        is_regrouped = any(spec.places.operands[i] == index for i in grouped_operands(spec))
        is_copied = is_regrouped or not is_in_order(spec.inputs[index], folded.input_orders[index])
        if is_copied and (not window.is_whole or first):
            raise MisplacedError
        if window.indices is not None:
            _check_gather(problem, tensor, window, avals[window.array].size)
            tensor = replace(tensor, indices=len(call.read) + gathered.index(first + index))
        return _placed(tensor, first + index, window, avals[window.array].shape, problem.batch)

    later_terms = []
    for number, term in enumerate(call.later_terms):
        other = fold_axes(spec, [*types_of(term, avals), *own[count:]])
        _check_term(problem, other.problem)
        first = len(call.inputs) + number * count
        later_terms.append([as_read(other, factor, first) for factor in other.problem.factors])

    results = _results(call, folded, types, len(call.read) + len(gathered) + updated)
    placed = replace(
        problem,
        a=as_read(folded, problem.a),
        b=tuple(b if alternating else as_read(folded, b) for b in problem.b),
        operands=tuple(as_read(folded, operand) for operand in problem.operands),
        results=tuple(results),
    )
    # The spare warps gather one factor.
    count = sum(factor.is_gathered for factor in sum(map(tuple, later_terms), placed.factors))
    is_half_of_a_pair = problem.products > 1 and any(b.is_gathered for b in placed.b)
    if count > (0 if later_terms else 1) or is_half_of_a_pair:
        raise MisplacedError
    return replace(folded, problem=placed.with_later_terms(later_terms))


def _alternating(call: Call[int], folded: Folded, avals: Sequence[Any]) -> Problem | None:
    """Returns a pair whose Bs alternate in one array, as in `w[..., ::2], w[..., 1::2]`."""
    windows, problem = call.spec.named(call.inputs).values[1:], folded.problem
    lines = {(x.array, x.axis is not None and x.lines(avals[x.array].shape)) for x in windows}
    if lines != {(windows[0].array, (start, 1, 2)) for start in (0, 1)} or call.later_terms:
        return None
    first = problem.b[0]
    is_plain = first.is_aligned and first.dtype == problem.a.dtype and first.dtype in HALVES
    is_in_place = is_in_order(call.spec.b, folded.input_orders[1]) and not first.rows_contiguous
    if not (is_plain and is_in_place) or problem.grouped_axis == "k":
        raise MisplacedError
    strides = tuple(2 * stride for stride in first.batch_strides)
    wide = replace(first, column_stride=2 * first.column_stride, batch_strides=strides)

    def renumber(builder: Builder, node: Node) -> int | None:
        """The kernel's first product is that of the even columns."""
        is_product = node.operation == "product"
        return builder.add(*node[:3], windows[node.detail].start) if is_product else None

    pair = tuple(replace(wide, buffer=b.buffer, alternates=True) for b in problem.b)
    return replace(problem, b=pair, program=problem.program.rewritten(renumber))


def _gathered(call: Call[int]) -> list[int]:
    """Returns the positions in `call.read` of the windows that have indices."""
    return [place for place, window in enumerate(call.read) if window.indices is not None]


def _check_gather(problem: Problem, tensor: Tensor, window: Window[int], size: int) -> None:
    """The picked rows must be the tensor's lines, and the axis that groups divide."""
    is_along_m = problem.grouped_axis == "m"
    lines = tensor.rows if is_along_m else tensor.columns
    is_matrix = tensor.is_dense and tensor.rows_contiguous == is_along_m
    if not (problem.groups and is_matrix and lines == window.shape[0]) or any(tensor.batch_strides):
        raise MisplacedError
    # An epilogue picks only rows.
    if not (is_along_m or isinstance(tensor, Factor)):
        raise MisplacedError
    # cp.async cannot round to TF32, and the kernel counts the array's vectors in 32 bits.
    dtypes = {factor.dtype for factor in problem.factors}
    is_copyable = tensor.is_aligned and dtypes == {tensor.dtype} and tensor.dtype in HALVES
    # Nor can TMA load a group of the other factor, if that is contiguous along K.
    is_copyable &= is_along_m or not any(factor.rows_contiguous for factor in problem.factors)
    if isinstance(tensor, Factor) and not (is_copyable and size < 2**32 * tensor.vector_length):
        raise MisplacedError


def _results(
    call: Call[int], folded: Folded, types: Sequence[Any], first: int
) -> Iterator[Tensor | Partials]:
    """Companions come last, and have no windows."""
    problem, orders, buffers = folded.problem, folded.result_orders, dict[int, int]()
    for index, (output, window) in enumerate(zip_longest(problem.results, call.results)):
        buffer = buffers.setdefault(window.array if window else -index, first + len(buffers))
        if window is None or window.axis is None:
            yield replace(output, buffer=buffer)
        elif isinstance(output, Tensor) and is_final(call.spec.results[index], orders[index]):
            yield _placed(output, buffer, window, types[window.array].shape, problem.batch)
        else:
            raise MisplacedError


def _placed(
    tensor: AnyTensor, buffer: int, window: Window[int], whole: Sequence[int], batch: Sequence[int]
) -> AnyTensor:
    if window.axis is None:
        return replace(tensor, buffer=buffer)
    start, line, pitch = window.lines(tuple(whole))
    is_aligned = all(size * bits(tensor.dtype) % VECTOR_BITS == 0 for size in (start, line, pitch))
    # A factor that is not aligned would be padded, and all its buffer with it.
    spread = is_aligned and tensor.is_aligned and tensor.spread_out(tuple(batch), line, pitch)
    if not spread:
        raise MisplacedError
    return replace(spread, buffer=buffer, offset_bytes=start * bits(tensor.dtype) // 8)


def _check_term(first: Problem, other: Problem) -> None:
    def form(problem: Problem) -> list[Any]:
        return [(t.buffer, t.dtype, t.rows, t.rows_contiguous) for t in problem.factors]

    dtypes = {factor.dtype for factor in first.factors}
    has_wgmma = len(dtypes) == 1 and dtypes <= {*HALVES, *[FLOAT32] * first.allows_tf32}
    is_single = first.batch == other.batch and len(first.batch) == 1
    is_single = is_single and (first.grouped_axis == "m" if first.groups else first.batch == (1,))
    is_alike = form(first) == form(other) and first.results == other.results
    if not (has_wgmma and is_single and is_alike and first.operands == other.operands):
        raise MisplacedError


def run_in_place(
    target: Target, *arrays: jax.Array, calls: Sequence[Call[int]], types: Sequence[Any]
) -> list[jax.Array]:
    """Calls that write pieces of one result hand its buffer on from each to the next."""
    results: dict[int, jax.Array] = {}
    for call in calls:
        begun = list(dict.fromkeys(w.array for w in call.results if w.array in results))
        folded = fold_pieces(call, arrays, types, len(begun))
        read = [w.of(arrays) if w.is_whole else arrays[w.array] for w in call.read]
        read += [call.read[place].indices_in_bounds(arrays) for place in _gathered(call)]
        count = len(call.inputs)
        buffers = [*as_buffers(call.spec, folded, read[:count]), *read[count:]]
        places = {
            window.array: output.buffer or 0
            for window, output in zip(call.results, folded.problem.results, strict=False)
            if window.axis is not None
        }
        wholes = {
            buffer: jax.ShapeDtypeStruct(types[array].shape, types[array].dtype)
            for array, buffer in places.items()
        }
        updates = {len(read) + index: places[array] for index, array in enumerate(begun)}
        buffers += [results[array] for array in begun]
        suspects = (place for place, own in enumerate(call.read) if own.array in target.suspects)
        own_target = replace(target, suspects=frozenset(suspects))
        written = launch(own_target, call.spec, folded, buffers, wholes, updates)
        results |= {
            window.array: array for window, array in zip(call.results, written, strict=True)
        }
    return [results[index] for index in range(len(types))]
