"""Finds the products that pick or place rows, as a one-hot embedding or a dispatch to experts does.

They copy their other factor, which plain JAX does exactly.
"""

from collections import defaultdict

from jax import lax

from jax_cutlass._base.dtypes import BOOL
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.traits import traits_of
from jax_cutlass._fusion.analysis.equations import holds_floats
from jax_cutlass._fusion.analysis.whole_program import Step, Value, WholeProgram, size_of

# Besides copies and parts, the result of one of these is mostly zeros if its first input is.
_KEEPING = frozenset(
    ["div", "dynamic_slice", "gather", "neg", "pad", "reduce_max", "reduce_or", "reduce_sum"]
)
# The result of one of these is mostly zeros if all its inputs are, or are constants.
_JOINING = frozenset(
    ["add", "add_any", "concatenate", "gt", "max", "ne", "or", "select_n", "stack", "sub"]
)


def one_hot_products(program: WholeProgram) -> list[Step]:
    """Returns the products of which a factor is a mask, or one-hot rows with any weights."""
    finder = _Finder(program)

    def picks(factor: Value) -> bool:
        return factor in finder.found or aval_of(program.origin(factor)[1]).dtype == BOOL

    return [step for step in program.products if any(map(picks, step.factors))]


class _Finder:
    """Follows one-hot arrays forwards, from where indices are compared or scattered."""

    def __init__(self, program: WholeProgram) -> None:
        self._program = program
        self._definitions = {value: step for step in program.steps for value in step.outputs}
        readers: dict[Value, list[Step]] = defaultdict(list)
        for step in program.steps:
            for value in step.inputs:
                readers[value].append(step)
        crossings = program.edges()

        self.found: set[Value] = set()
        pending = [step.outputs[0] for step in program.steps if self._makes_one(step)]
        while pending:
            if (value := pending.pop()) not in self.found:
                self.found.add(value)
                pending += crossings.get(value, ())
                pending += (x for step in readers[value] if self._keeps(step) for x in step.outputs)

    def _makes_one(self, step: Step) -> bool:
        if step.name == "eq" and len(step.inputs) == 2:
            # Indices along some axes meet positions along another.
            size = size_of(step.outputs[0])
            return all(1 < self._distinct(value) < size for value in step.inputs)
        if step.name.startswith("scatter"):
            is_by_element = not step.eqn.params["dimension_numbers"].update_window_dims
            return is_by_element and not step.is_backward and self._is_blank(step, 0)
        return False

    def _is_blank(self, step: Step, place: int) -> bool:
        """Whether an input is constant, or a choice of constants as in a scatter's derivative."""
        sources = map(self._program.origin, step.values([step.eqn.invars[place]]))
        choice = next(map(self._definitions.get, sources), None)
        if choice and choice.name == "select_n":
            return self._is_constant(choice, 1) and self._is_constant(choice, 2)
        return self._is_constant(step, place)

    def _keeps(self, step: Step) -> bool:
        """Whether a step's results are one-hot too, now that one of its inputs is."""
        traits = traits_of(step.eqn)
        if traits.keeps_values or traits.cuts or step.name in _KEEPING:
            return self._is_found(step, 0)
        places = range(step.name == "select_n", len(step.eqn.invars))
        if step.name in _JOINING and all(
            self._is_found(step, i) or self._is_constant(step, i) for i in places
        ):
            return True
        if step.name == "select_n":
            return self._is_constant(step, 1) and self._weighs(step, 0, 2)
        if step.name in ("mul", "and"):
            return self._weighs(step, 0, 1) or self._weighs(step, 1, 0)
        if step.eqn.primitive is lax.dot_general_p:
            return all(self._is_found(step, i) or _has_no_free_axis(step, i) for i in (0, 1))
        return False

    def _weighs(self, step: Step, one_hot: int, other: int) -> bool:
        """Whether the other input has at most a weight for each entry, unlike activations."""
        if not self._is_found(step, one_hot):
            return False
        rows, weights = (step.values([step.eqn.invars[i]]) for i in (one_hot, other))
        is_small = all(self._distinct(x) <= self._distinct(rows[0]) for x in weights)
        return is_small or self._is_found(step, other) or not holds_floats(step.eqn.invars[other])

    def _is_found(self, step: Step, place: int) -> bool:
        return not self.found.isdisjoint(step.values([step.eqn.invars[place]]))

    def _is_constant(self, step: Step, place: int) -> bool:
        return all(self._distinct(x) == 1 for x in step.values([step.eqn.invars[place]]))

    def _distinct(self, value: Value) -> int:
        """Returns at most how many of a value's elements differ. A broadcast only repeats them."""
        origin = self._program.origin(value)
        step = self._definitions.get(origin)
        if step is None:
            return min(size_of(origin), size_of(value))
        if step.name == "iota" and size_of(origin):
            return int(aval_of(origin[1]).shape[step.eqn.params["dimension"]])
        arrays = [x for x in step.inputs if size_of(self._program.origin(x)) > 1]
        if step.name in ("add", "sub") and len(arrays) == 1:
            # `jnp.eye` shifts its positions by a scalar.
            source = self._definitions.get(self._program.origin(arrays[0]))
            if source and source.name == "iota":
                return self._distinct(arrays[0])
        return min(size_of(origin), size_of(value)) if step.inputs else 1


def _has_no_free_axis(dot: Step, side: int) -> bool:
    summed, batch = (numbers[side] for numbers in dot.eqn.params["dimension_numbers"])
    return len(summed) + len(batch) == aval_of(dot.eqn.invars[side]).ndim
