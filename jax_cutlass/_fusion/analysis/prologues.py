"""Decides how much of the elementwise work before a factor its quantiser does.

    dg = dh * u * silu'(g); du = dh * silu(g)    ->    one kernel reads dh, g and u

The alternative is that the kernel before it writes the factor, and the quantiser reads that.
"""

from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.dtypes import BFLOAT16, EPILOGUE_DTYPES
from jax_cutlass._base.graphs import reach
from jax_cutlass._base.jaxprs import Atom, aval_of, size_in_bytes
from jax_cutlass._base.labels import Axes, labels_of
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue import errors
from jax_cutlass._epilogue.front_end import Region, Wanted, translate
from jax_cutlass._epilogue.program import Builder, Program
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.equations import is_move, may_round
from jax_cutlass._fusion.analysis.rounding import add_as_written, add_unrounded, rounds_as_written
from jax_cutlass._kernels.quantizing import MOST_OUTPUTS
from jax_cutlass._primitive.dots import is_product
from jax_cutlass._primitive.float8.quantizer import Matrices, as_it_is

# More would not leave a thread the registers to keep enough loads in flight.
_MOST_OPERANDS = 6


@dataclass(frozen=True)
class Prologue:
    """A program that has these factors as its outputs, in bfloat16."""

    factors: tuple[Atom, ...]
    program: Program
    operands: tuple[tuple[Atom, Axes], ...]

    @classmethod
    def reading(cls, factor: Atom) -> "Prologue":
        return cls((factor,), as_it_is(aval_of(factor).dtype), ((factor, axes_of(factor)),))


def axes_of(factor: Atom) -> Axes:
    """Numbers the axes that are longer than 1."""
    numbers = iter(range(aval_of(factor).ndim))
    return tuple(None if size == 1 else next(numbers) for size in aval_of(factor).shape)


def prologues_of(
    flow: Dataflow, factors: Sequence[Var], matrices: Matrices, readers: Collection[JaxprEqn]
) -> Iterator[Prologue]:
    """Yields prologues for factors of one shape and stage. `readers` are the float8 products."""
    cone = _Cone(flow, factors, readers)
    groups: dict[Var, list[Var]] = defaultdict(list)
    for factor in factors:
        groups[max(cone.leaves[factor], key=cone.rank, default=factor)].append(factor)
    for group in groups.values():
        prologue = cone.prologue(group) if len(group) <= MOST_OUTPUTS and cone.pays(group) else None
        if prologue and _suits_the_kernel(prologue, matrices):
            yield prologue
        else:
            yield from map(Prologue.reading, group)


class _Cone:
    """The values of the factors' size from which the factors are computed, element by element."""

    def __init__(
        self, flow: Dataflow, factors: Sequence[Var], readers: Collection[JaxprEqn]
    ) -> None:
        self._flow, self._factors, self._readers = flow, factors, readers
        self._size = aval_of(factors[0]).size
        found = reach(factors, lambda var: self._sources(var) if self._can_compute(var) else ())
        self._inside = set(filter(self._can_compute, found))
        # The arrays of that size which the quantiser would read for each value.
        self.leaves: dict[Var, frozenset[Var]] = {var: frozenset([var]) for var in factors}
        for var in sorted(self._inside, key=self.rank):
            leaves = frozenset().union(*(self.leaves.get(x, {x}) for x in self._sources(var)))
            self.leaves[var] = frozenset([var]) if self._is_read(var, leaves) else leaves

    def rank(self, var: Var) -> tuple[int, int]:
        return self._flow.stage(var), self._flow.places.get(var, -1)

    def _sources(self, var: Var) -> list[Var]:
        return [source for source in self._flow.sources(var) if aval_of(source).size == self._size]

    def _can_compute(self, var: Var) -> bool:
        element_map = self._flow.element_maps.get(var)
        if element_map is None or (var in self._flow.roots and var not in self._factors):
            return False
        eqn, context = element_map.eqn, next(iter(self._readers)).ctx
        if (
            not eqn.invars
            or eqn.primitive.name in ("reshard", "sharding_constraint")
            or eqn.ctx != context
        ):
            return False
        return all(sorted(labels_of(x)) == list(labels_of(x)) for x in element_map.sources)

    def _has_other_users(self, var: Var) -> bool:
        def is_inside(eqn: JaxprEqn) -> bool:
            if eqn in self._readers or not self._inside.isdisjoint(eqn.outvars):
                return True
            step = self._flow.element_maps.get(eqn.outvars[0]) if eqn.outvars else None
            return bool(step and is_move(step) and not self._has_other_users(eqn.outvars[0]))

        return var in self._flow.outputs or not all(map(is_inside, self._flow.users.get(var, ())))

    def _is_read(self, var: Var, leaves: frozenset[Var]) -> bool:
        """Whether a value that could be computed had better come from memory."""
        if not self._has_other_users(var):
            return False
        flow = self._flow
        is_compared = var in flow.rounding_sensitive and may_round(flow.element_maps[var])
        is_smaller = size_in_bytes(var) < sum(map(size_in_bytes, leaves))
        return var in self._factors or is_compared or is_smaller

    def pays(self, group: Sequence[Var]) -> bool:
        """Whether reading a group's leaves costs no more traffic than storing its factors."""
        leaves = frozenset().union(*(self.leaves[factor] for factor in group))
        stage, extra = self._flow.stage(group[0]), 0
        for leaf in leaves:
            eqn = self._flow.definitions.get(leaf)
            if eqn is None or traits_of(eqn).is_free_in_xla:
                continue
            is_kept = self._has_other_users(leaf)
            is_fusible = is_product(eqn) or leaf in self._flow.element_maps
            if traits_of(eqn).rearranges or (is_fusible and not is_kept):
                extra += 2 * size_in_bytes(leaf)
            elif is_product(eqn) and self._flow.stage(leaf) == stage:
                extra += size_in_bytes(leaf)
        saved = 2 * sum(map(size_in_bytes, group))
        return bool(leaves) and leaves.isdisjoint(group) and extra <= saved

    def prologue(self, group: Sequence[Var]) -> Prologue:
        flow = self._flow
        translation = translate(
            Region({factor: axes_of(factor) for factor in group}),
            [],
            [Wanted(factor, aval_of(factor).dtype) for factor in group],
            lambda var: flow.element_maps[var] if var not in self.leaves.get(var, {var}) else None,
        )
        builder, program = Builder(), translation.program.without_rules()
        rounded = (var for var, step in translation.visited.items() if step and may_round(step))
        # A maximum or a minimum may guard what follows it, as a comparison may.
        is_guarded = not flow.rounding_sensitive.isdisjoint(translation.visited)
        is_shared = is_guarded or any(map(self._has_other_users, rounded))
        if rounds_as_written(flow, translation.visited, is_shared=is_shared):
            outputs = add_as_written(builder, program, [])
        else:
            outputs = add_unrounded(builder, program, [], program.outputs)
        program = builder.finish([builder.convert(output, BFLOAT16) for output in outputs])
        return Prologue(tuple(group), program, translation.operands)


def _suits_the_kernel(prologue: Prologue, matrices: Matrices) -> bool:
    nodes, operands = prologue.program.nodes, [set(labels_of(x)) for _, x in prologue.operands]
    # XLA would write such an operand out at the factor's size.
    is_partial = any(
        labels & {*matrices.rows}
        and labels & {*matrices.columns}
        and not labels >= {*matrices.rows, *matrices.columns}
        for labels in operands
    )
    return (
        not is_partial
        and {*matrices.space} in operands
        and len(operands) <= _MOST_OPERANDS
        and len(nodes) <= errors.MAX_OPERATIONS
        and all(node.dtype in EPILOGUE_DTYPES and node.dtype.itemsize <= 4 for node in nodes)
        and not prologue.program.inputs("index")
    )
