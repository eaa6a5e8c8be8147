"""Decides which kernel gives each of a head's reductions, for each way to get its gradients."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from jax_cutlass._base.dtypes import FLOAT16, is_float, product_dtype
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import labels_of
from jax_cutlass._epilogue.errors import EpilogueError, UnfusableError, check_limits
from jax_cutlass._epilogue.front_end import Reduction
from jax_cutlass._epilogue.reducers import SUM_EXP
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.statistics import Finish
from jax_cutlass._fusion.analysis.head_programs import HeadProgram
from jax_cutlass._primitive.softmax.exponentials import StoredExponentials
from jax_cutlass._primitive.softmax.kernels import SoftmaxKernels
from jax_cutlass._primitive.softmax.stored_product import StoredProduct


@dataclass(frozen=True)
class HeadPlan:
    source: HeadProgram
    kernels: SoftmaxKernels
    # The reductions that follow from the first kernel's results, and those of the backward pass.
    finishes: Mapping[Reduction, Finish]
    sums: Sequence[Reduction]
    # The reductions that only pick an element, which costs XLA no pass.
    picks: Sequence[Reduction]
    # Whether it compares an index with each row's label.
    has_labels: bool
    # The operand that holds the product itself, if anything else reads it.
    product: int | None


def head_plans(source: HeadProgram) -> list[HeadPlan]:
    """Returns at least one plan, or raises UnfusableError with the most general one's reason."""
    methods = [StoredExponentials, StoredProduct] if source.head.gradients else []
    plans, reasons = [], []
    for method in (SoftmaxKernels, *methods):
        try:
            plans.append(_plan(source, method))
        except (UnfusableError, EpilogueError) as error:
            reasons.append(str(error).split(". ")[0])
    if not plans:
        raise UnfusableError(reasons[0])
    return plans


def _plan(source: HeadProgram, method: type[SoftmaxKernels]) -> HeadPlan:
    head, statistics = source.head, source.statistics()
    product, *nodes = statistics.outputs
    dtypes = head.site.spec.factor_dtypes(head.site.inputs)

    finishes, pending, picks = {}, {}, []
    for reduction, node in zip(source.reductions, nodes, strict=False):
        reducer = reduction.reducer
        labels = head.views.product_labels(labels_of(reduction.result_axes))
        if reduction not in head.reductions:
            # XLA keeps a sum that a kernel would have to help with, and needs no memory for it.
            if finish := statistics.picked_without_kernel(node, labels):
                finishes[reduction] = finish
            continue
        picks += [reduction] * (reducer.is_linear and any(statistics.only_columns(node)))
        try:
            has_tangent = reduction.result in source.differentiable
            finishes[reduction] = statistics.reduction(
                node, reducer, labels, has_tangent=has_tangent
            )
        except UnfusableError:
            if not head.gradients:
                raise
            pending[reduction] = node, reducer, labels

    cotangent, *others = set(nodes[len(source.reductions) :]) or [None]
    has_softmax = any(result.reducer is SUM_EXP for _, result in statistics.requests)
    if not (has_softmax or (cotangent is None and (picks or head.has_positions))):
        raise UnfusableError("exp leads to no sum of a softmax")
    if others:
        raise UnfusableError("dot_general gets another cotangent for each gradient")
    if cotangent is not None:
        if FLOAT16 in dtypes and aval_of(head.gradients[0].cotangent).dtype != FLOAT16:
            raise UnfusableError(
                "dot_general has a cotangent whose small values float16 would lose"
            )
        if not is_float(product_dtype(*dtypes)) or dtypes[0] != dtypes[1]:
            raise UnfusableError("dot_general has factors of integers, or of two dtypes")
        # A maximum's gradient tests `z == max(z)`, which a second product might never satisfy.
        if test := statistics.late_test():
            raise UnfusableError(f"{test} tests the product against its row's statistics")
    stored = None
    if head.escaping:
        stored = statistics.number_of(statistics.request(product, Result(statistics.space)))
    bare = head.site.spec.bare(dtypes, head.site.spec.result_dtypes)
    kernels = method(bare, statistics, cotangent, product_dtype(*dtypes))
    for arguments in pending.values():
        kernels.add_sum(*arguments)
    for call in kernels.calls:
        check_limits(call.spec.program, len(call.reads), len(call.spec.results))
    has_labels = any(any(statistics.columns(n, label)) for n in nodes for label in statistics.space)
    return HeadPlan(source, kernels, finishes, list(pending), picks, has_labels, stored)
