"""Decides which kernel gives each of a head's reductions, for each way to get its gradients."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from jax_cutlass._base.dtypes import FLOAT16, is_float, product_dtype
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import Labels, labels_of
from jax_cutlass._epilogue import errors
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.front_end import Reduction
from jax_cutlass._epilogue.operations import is_discontinuous
from jax_cutlass._epilogue.reducers import SUM_EXP
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.statistics import Finish, Statistics
from jax_cutlass._fusion.analysis.head_programs import HeadProgram
from jax_cutlass._primitive.softmax.exponentials import StoredExponentials
from jax_cutlass._primitive.softmax.stored_product import StoredProduct
from jax_cutlass._primitive.softmax.visits import Visits


@dataclass(frozen=True)
class HeadPlan:
    source: HeadProgram
    visits: Visits
    # The reductions that follow from the first kernel's results, and those of the backward pass.
    finishes: Mapping[Reduction, Finish]
    sums: Sequence[Reduction]
    # The reductions that only pick an element, which costs XLA no pass.
    picks: Sequence[Reduction]
    # Whether it compares an index with each row's label.
    has_labels: bool
    # The operand that holds the product itself, if anything else reads it.
    product: int | None


def head_plans(source: HeadProgram) -> Iterator[HeadPlan]:
    for kind in [Visits, StoredExponentials, StoredProduct][: None if source.head.gradients else 1]:
        with contextlib.suppress(UnfusableError, errors.EpilogueError):
            yield _plan(source, kind)


def _plan(source: HeadProgram, kind: type[Visits]) -> HeadPlan:
    head, statistics = source.head, source.statistics()
    product, *nodes = statistics.outputs
    dtypes = head.site.spec.factor_dtypes(head.site.inputs)

    def kept(reduction: Reduction) -> Labels:
        return head.frames.own_labels(labels_of(reduction.result_axes))

    finishes, pending, picks = {}, {}, []
    for reduction, node in zip(source.reductions, nodes, strict=False):
        is_sum = reduction.reducer.is_linear
        if reduction not in head.reductions:
            # XLA keeps one that a kernel would have to help with, and needs no memory for it.
            before = dict(statistics.requests)
            with contextlib.suppress(UnfusableError):
                finish = statistics.picked(node, kept(reduction))
                if finish and max(statistics.reads([finish.node]), default=-1) < len(
                    source.operands
                ):
                    finishes[reduction] = finish
            statistics.requests = before
            continue
        picks += [reduction] * (is_sum and any(statistics.only_columns(node)))
        try:
            finishes[reduction] = statistics.reduction(
                node,
                reduction.reducer,
                kept(reduction),
                has_tangent=reduction.result in source.differentiable,
            )
        except UnfusableError:
            pending[reduction] = node
    has_softmax = any(result.reducer is SUM_EXP for _, result in statistics.requests)
    if not (has_softmax or picks or head.has_positions) or (pending and not head.gradients):
        raise UnfusableError

    cotangent, *others = set(nodes[len(source.reductions) :]) or [None]
    if cotangent is not None:
        given = aval_of(head.gradients[0].cotangent).dtype
        # float16 would lose the small probabilities that a float32 cotangent has.
        if others or not has_softmax or (FLOAT16 in dtypes and given != FLOAT16):
            raise UnfusableError
        if not is_float(product_dtype(*dtypes)) or dtypes[0] != dtypes[1]:
            raise UnfusableError
        _check_no_equality(statistics)
    stored = None
    if head.escaping:
        stored = statistics.number_of(statistics.request(product, Result(statistics.space)))
    bare = head.site.spec.bare(dtypes, head.site.spec.result_dtypes)
    visits = kind(bare, statistics, cotangent, product_dtype(*dtypes))
    for reduction, node in pending.items():
        visits.add_sum(node, reduction.reducer, kept(reduction))
    for visit in filter(None, [visits.first, visits.second]):
        errors.check_limits(visit.spec.program, len(visit.reads), len(visit.spec.results))
    has_labels = any(any(statistics.columns(n, label)) for n in nodes for label in statistics.space)
    return HeadPlan(source, visits, finishes, list(pending), picks, has_labels, stored)


def _check_no_equality(statistics: Statistics) -> None:
    """A maximum's gradient tests `z == max(z)`, which a second product might never satisfy."""
    derived: set[int] = set()
    for number, node in enumerate(statistics.builder.nodes):
        if node.operation == "product" or not derived.isdisjoint(node.arguments):
            derived.add(number)
            if is_discontinuous(node.operation, node.dtype) and statistics.is_late(number):
                raise UnfusableError
