"""Finds the products around a softmax, in a whole program: attention's and an output layer's.

It follows the logits element by element, both ways and through loops and calls. The products of a
backward pass meet the same values, so it finds those too.
"""

from collections import defaultdict
from collections.abc import Iterable

from jax.extend.core import JaxprEqn

from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.operations import is_elementwise
from jax_cutlass._fusion.analysis.equations import holds_floats
from jax_cutlass._fusion.analysis.whole_program import Step, Value, WholeProgram, reachable
from jax_cutlass._primitive.core import gemm_p
from jax_cutlass._primitive.dots import is_product


def products_around_softmaxes(program: WholeProgram) -> list[Step]:
    graph = _Graph(program)
    summed = [
        x for x in graph.exponentials if not graph.sums.isdisjoint(reachable([x], graph.plain))
    ]
    shifted = graph.maxima & reachable(graph.exponentials, graph.earlier)
    # A backward pass may compute `exp(z - logsumexp)` afresh, with no sum of its own.
    shifted |= {x for x in reachable(graph.differences, graph.plain) if x in graph.exponents}
    after = reachable(reachable([*summed, *shifted, *graph.fused], graph.earlier), graph.later)
    before = reachable(after, graph.earlier)
    return [
        step
        for step in program.products
        if after.intersection(step.values(step.eqn.invars[:2])) or before.intersection(step.outputs)
    ]


class _Graph:
    """Which values are computed from which, with an element for each element."""

    def __init__(self, program: WholeProgram) -> None:
        self.earlier: dict[Value, list[Value]] = defaultdict(list)
        self.later: dict[Value, list[Value]] = defaultdict(list)
        # The part of `later` that does no arithmetic.
        self.plain: dict[Value, list[Value]] = defaultdict(list)
        self.exponentials: list[Value] = []
        self.exponents: set[Value] = set()
        # The results of subtracting a vector from an array.
        self.differences: list[Value] = []
        self.sums: set[Value] = set()
        self.maxima: set[Value] = set()
        # The results of our own calls that hold a softmax.
        self.fused: list[Value] = []
        self._link(program.passages)
        for step in program.steps:
            self._add(step)

    def _add(self, step: Step) -> None:
        eqn, name, inputs, outputs = step.eqn, step.name, step.inputs, step.outputs
        traits = traits_of(eqn)
        if is_product(eqn):
            self.fused += outputs if _holds_a_softmax(eqn) else []
        elif name in ("reduce_sum", "reduce_max"):
            (self.sums if name == "reduce_sum" else self.maxima).update(inputs)
        elif traits.rearranges or traits.is_free_in_xla or name.startswith("scatter"):
            self._link((x, y) for x in inputs for y in outputs)
        elif name == "cutlass_repetition":
            # It returns the results that it is given, or computes them again.
            self._link((x, y) for x in inputs for y in outputs if x[1].aval == y[1].aval)
        elif traits.keeps_values or is_elementwise(eqn):
            size = aval_of(eqn.outvars[0]).size
            pairs = ((x, outputs[0]) for x in inputs if aval_of(x[1]).size == size)
            # Only these may stand between an exponential and its sum.
            self._link(pairs, is_plain=traits.keeps_values or name == "select_n")
            if name in ("exp", "exp2"):
                self.exponentials += outputs
                self.exponents.update(inputs)
            if name == "sub" and aval_of(eqn.invars[1]).size not in (1, size):
                self.differences += outputs

    def _link(self, pairs: Iterable[tuple[Value, Value]], is_plain: bool = True) -> None:
        for source, result in pairs:
            if holds_floats(source[1]) and holds_floats(result[1]) and aval_of(source[1]).shape:
                self.later[source].append(result)
                self.earlier[result].append(source)
                self.plain[source] += [result] * is_plain


def _holds_a_softmax(eqn: JaxprEqn) -> bool:
    if eqn.primitive is not gemm_p:
        return False
    spec = eqn.params["spec"]
    has_sum = any(
        out.reducer and out.reducer.companions and not out.reducer.locates for out in spec.results
    )
    return has_sum or any(node.operation == "exp_difference" for node in spec.program.nodes)
