"""Partial derivatives of a scalar program, from JAX's own rule for each operation."""

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import jax

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.dtypes import BOOL, FLOAT8S, DType, computed_as, is_float
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._epilogue.errors import UnfusableError
from jax_cutlass._epilogue.operations import apply_in_jax
from jax_cutlass._epilogue.program import Builder, Node, Program, with_operands
from jax_cutlass._epilogue.scalarize import CustomRule, scalarize_whole

# Operations whose slope can be infinite at a finite argument, so that a closed gate must zero it.
_STEEP = """
    acos acosh asin atan2 atanh cbrt custom div erf_inv integer_pow log log1p log2 pow rsqrt sqrt
"""


@dataclass(frozen=True)
class Slope:
    """A derivative, as `scale * core`. Both are nodes, and only `core` depends on the GEMM.

    Many inputs share a core, so that few have to be saved: in gelu(alpha * z + bias), the slopes of
    z and of the bias differ only by the scale alpha.

    `gate` is a boolean node that is false where a `select` cuts the input off, as relu does below
    zero. The gradient of sqrt(relu(z)) must be zero there, not zero times an infinite slope.
    """

    scale: int
    core: int
    gate: int


class Differentiator:
    """Adds derivatives to a copy of a program. Its methods raise UnfusableError."""

    def __init__(self, program: Program) -> None:
        self.builder = Builder()
        self.outputs = self.builder.inline(program, lambda builder, node: None)
        self._count = len(self.builder.nodes)
        self._depends: list[bool] = []
        self.open = self.builder.constant(True, BOOL)

    def depends_on_product(self, number: int) -> bool:
        for node in self.builder.nodes[len(self._depends) :]:
            self._depends.append(
                node.operation == "product" or any(self._depends[i] for i in node.arguments)
            )
        return self._depends[number]

    def partials(self, kind: str, index: int) -> list[Slope | None]:
        """Each output's derivative with respect to one input, or None where it is zero."""
        tangents: dict[int, Slope] = {}
        for number, node in enumerate(self.builder.nodes[: self._count]):
            if not is_float(node.dtype) or node.operation == "stop_gradient":
                continue
            inputs = node.arguments[1:] if node.operation == "custom" else node.arguments
            active = {i: tangents[source] for i, source in enumerate(inputs) if source in tangents}
            if (node.operation, node.detail) == (kind, index):
                one = self.builder.constant(1, computed_as(node.dtype))
                tangents[number] = Slope(one, one, self.open)
            elif active and (partial := self._through(node, inputs, active)) is not None:
                tangents[number] = partial
        return [tangents.get(output) for output in self.outputs]

    def _through(self, node: Node, inputs: Sequence[int], active: dict[int, Slope]) -> Slope | None:
        """The chain rule for one node, given the slopes of those of its inputs that have one."""
        builder = self.builder
        # Derivatives stay unrounded through 16-bit casts and arithmetic.
        wide = computed_as(node.dtype)
        one = builder.constant(1, wide)
        scales = {partial.scale for partial in active.values()}
        if len(scales) == 1:
            scale = builder.convert(scales.pop(), wide)
            cores = [partial.core for partial in active.values()]
        else:
            scale = one
            cores = [builder.apply("mul", part.scale, part.core) for part in active.values()]

        gates = [partial.gate for partial in active.values()]
        if any(builder.nodes[inputs[place]].dtype in FLOAT8S for place in active):
            # JAX rounds the derivative of a float8 value too, which programs use on purpose.
            raise UnfusableError(f"{node.operation} of a float8 value rounds its derivative")
        if node.operation == "convert_element_type":
            core, gate = cores[0], gates[0]
        else:
            dtypes = [builder.nodes[source].dtype for source in inputs]
            if node.operation == "custom":
                template = _custom_template(node.detail, tuple(active))
            else:
                dtypes = [computed_as(dtype) for dtype in dtypes]
                signature = node._replace(arguments=(), dtype=wide)
                template = _template(signature, tuple(dtypes), tuple(active))
            dtypes += [dtypes[position] for position in active]
            arguments = map(builder.convert, [*inputs, *cores], dtypes)
            every_node = replace(template, outputs=tuple(range(len(template.nodes))))
            numbers = builder.inline(every_node, with_operands(list(arguments)))
            core = numbers[template.outputs[0]]
            gate = self._gate(template, numbers, dict(enumerate(gates, len(inputs))))

        core = builder.convert(core, wide)
        if builder.constant_value(core) == 0:
            return None
        if node.operation in _STEEP.split() and self.open not in gates:
            core = self.gated(core, gate)
        if self.depends_on_product(core):
            return Slope(scale, core, gate)
        return Slope(builder.apply("mul", scale, core), one, gate)

    def gated(self, number: int, gate: int) -> int:
        """The node where the gate is open, and zero elsewhere."""
        return self.builder.masked(number, None if gate == self.open else gate)

    def times(self, slope: Slope, number: int, dtype: DType) -> int:
        """A slope times a node, in `dtype`."""
        builder = self.builder
        scale, core, value = (builder.convert(i, dtype) for i in (slope.scale, slope.core, number))
        term = builder.apply("mul", core, builder.apply("mul", scale, value))
        return self.gated(term, slope.gate)

    def _gate(self, template: Program, numbers: Sequence[int], incoming: dict[int, int]) -> int:
        """The gate after one operation.

        `template` is that operation's derivative, `numbers` its nodes in our builder, and
        `incoming` the gate of each of its tangent operands. A `select` in it closes the gate where
        it picks zero.
        """
        builder = self.builder
        shut = builder.constant(False, BOOL)
        gates: dict[int, int] = {}
        for index, node in enumerate(template.nodes):
            carried = list(dict.fromkeys(gates[i] for i in node.arguments if i in gates))
            if node.operation == "operand" and node.detail in incoming:
                gates[index] = incoming[node.detail]
            elif carried and node.operation == "select_n":
                which, *cases = node.arguments
                own = [gates.get(case, shut) for case in cases]
                differ = len(set(own)) > 1
                gates[index] = builder.apply("select_n", numbers[which], *own) if differ else own[0]
            elif self.open in carried:
                gates[index] = self.open
            elif carried:
                gates[index] = functools.reduce(functools.partial(builder.apply, "or"), carried)
        return gates.get(template.outputs[0], self.open)

    def conditions(self, number: int) -> set[int] | None:
        """The booleans through which a node depends on the product, or None if there is more."""
        found, pending, seen = set(), [number], set()
        while pending:
            current = pending.pop()
            node = self.builder.nodes[current]
            if current in seen or not self.depends_on_product(current):
                continue
            seen.add(current)
            if node.dtype == BOOL:
                found.add(current)
            elif node.operation == "product":
                return None
            else:
                pending += node.arguments
        return found

    def substituted(self, number: int, stand_ins: Mapping[int, int]) -> int:
        """A copy of a node that reads `stand_ins` in place of the nodes that are their keys."""
        copies = dict(stand_ins)
        for old, node in enumerate(self.builder.nodes[: number + 1]):
            arguments = tuple(copies.get(source, source) for source in node.arguments)
            if old not in copies and arguments != node.arguments:
                copies[old] = self.builder.add(node.operation, arguments, node.dtype, node.detail)
        return copies[number]

    def is_stepwise(self, number: int) -> bool:
        """Whether a node only chooses between constants, as the slope of relu does."""
        node = self.builder.nodes[number]
        if node.operation == "select_n":
            return all(map(self.is_stepwise, node.arguments[1:]))
        return node.operation == "constant"


def _trace_jvp(function: Callable[..., Any], avals: Sequence[Any], active: Sequence[int]) -> Any:
    """The jaxpr from all inputs and the active ones' tangents to the output's tangent."""

    def tangent(*values: Any) -> Any:
        primals = values[: len(avals)]

        def of_active(*moving: Any) -> Any:
            moved = dict(zip(active, moving, strict=True))
            return function(*(moved.get(i, primal) for i, primal in enumerate(primals)))

        return jax.jvp(of_active, tuple(primals[i] for i in active), values[len(avals) :])[1]

    return jax.make_jaxpr(tangent)(*avals, *(avals[i] for i in active))


@functools.cache
def _template(node: Node, dtypes: tuple[DType, ...], active: tuple[int, ...]) -> Program:
    """One operation's tangent, as a program of its arguments, then the `active` ones' tangents."""
    if node.operation == "reduce_precision":
        raise UnfusableError("reduce_precision rounds its tangent, which is not linear")
    if node.operation == "bitcast_convert_type":
        builder = Builder()
        return builder.finish([builder.constant(0, node.dtype)])
    avals = [jax.ShapeDtypeStruct((), dtype) for dtype in dtypes]
    jaxpr = _trace_jvp(lambda *values: apply_in_jax(node, values), avals, active)
    return scalarize_whole(jaxpr, 0, ())[0]


def _custom_template(rule: CustomRule, active: tuple[int, ...]) -> Program:
    """As `_template`, from the user's own `custom_jvp` rule."""
    # A backward function need not be linear (it may clip), so it has no partial derivative.
    if rule.eqn.primitive.name != "custom_jvp_call":
        raise UnfusableError("custom_vjp has no partial derivatives")
    avals = [aval_of(atom) for atom in rule.eqn.invars]
    jaxpr = _trace_jvp(lambda *values: bind(rule.eqn, values)[rule.output], avals, active)
    template, used = scalarize_whole(jaxpr, 0, rule.output_axes)
    expected = [*rule.input_axes, *(rule.input_axes[i] for i in active)]
    if any(axes != expected[index] for index, axes in used.items()):
        raise UnfusableError("custom_jvp has a rule that moves elements")
    if rule.views and template.inputs("index"):
        raise UnfusableError("custom_jvp has a rule that counts along a view of the product")
    return template
