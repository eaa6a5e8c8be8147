"""Finds, for each product, the values that its kernel could compute.

Sites are numbered in program order, and a value's *stage* is the number of the last site that it
depends on. In `h = gelu(x @ w); y = h @ v + h`, h has the stage 0 and y the stage 1. A kernel reads
only values of earlier stages, so no choice of epilogues can make a cycle.
"""

import functools
from collections import defaultdict
from collections.abc import (
    Callable,
    Collection,
    Hashable,
    Iterable,
    Iterator,
    KeysView,
    Mapping,
    Sequence,
)
from dataclasses import dataclass
from typing import Any, cast

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import constrained_sharding
from jax_cutlass._base.graphs import reach
from jax_cutlass._base.jaxprs import Atom, differentiable, is_ordinary, variables, with_nested
from jax_cutlass._base.labels import Axes
from jax_cutlass._base.traits import traits_of
from jax_cutlass._epilogue.front_end import Region
from jax_cutlass._epilogue.scalarize import ElementMap
from jax_cutlass._fusion.analysis.dot_sites import DotSite, paired, site_of
from jax_cutlass._fusion.analysis.equations import (
    element_map_of,
    holds_floats,
    is_test,
    needed_in_memory,
    picks_or_tests,
)
from jax_cutlass._fusion.analysis.outer_program import OuterProgram
from jax_cutlass._primitive.dots import Input, LabelledDot, is_product, label_dot
from jax_cutlass._primitive.notes import LeftToXlaError
from jax_cutlass._primitive.sharding.constraints import Constraints

_BEFORE_ANY_SITE = -1


@dataclass(kw_only=True)
class SiteRegion(Region):
    """The region that grows from a site's products, and needs nothing of a later stage."""

    site: DotSite
    # What the sharding constraints among its values agree on.
    constraints: Constraints | None = None

    def admits(self, eqn: JaxprEqn, axes: Axes) -> bool:
        """Whether an equation suits the site's context, and any constraint the earlier ones."""
        if not self.site.shares_context(eqn):
            return False
        if (sharding := constrained_sharding(eqn)) is None or element_map_of(eqn) is None:
            return True
        self.constraints = self.constraints or Constraints.of(sharding, axes)
        return self.constraints == Constraints.of(sharding, axes)


class EquationFacts:
    """The properties of an equation that do not depend on the equations around it."""

    __slots__ = ("element_map", "is_ordinary", "is_product", "variables")

    def __init__(self, eqn: JaxprEqn) -> None:
        found = variables(eqn.invars)
        # Most equations read no literal, and each list that is kept slows Python's collector.
        self.variables = cast(list[Var], eqn.invars) if found == eqn.invars else found
        self.is_ordinary = is_ordinary(eqn)
        self.is_product = is_product(eqn)
        self.element_map = element_map_of(eqn)


class Facts(dict[JaxprEqn, EquationFacts]):
    """A cache of `EquationFacts`. A pass changes few equations, so all flows of a body share it."""

    def __init__(self) -> None:
        self._dots: dict[Hashable, LabelledDot] = {}

    def label_dot(self, eqn: JaxprEqn) -> LabelledDot:
        """Labels equal dots only once. Raises LeftToXlaError if no kernel can run the product."""
        if eqn.primitive is not lax.dot_general_p:
            return label_dot(eqn)
        key = (eqn.ctx, *eqn.params.items(), *(x.aval for x in (*eqn.invars, *eqn.outvars)))
        dot = self._dots.get(key) or self._dots.setdefault(key, label_dot(eqn))
        pairs = zip(eqn.invars, dot.inputs, strict=True)
        inputs = tuple(Input(atom, source.axes, source.dtype) for atom, source in pairs)
        return LabelledDot(dot.spec, inputs, dot.product_axes)

    def __missing__(self, eqn: JaxprEqn) -> EquationFacts:
        self[eqn] = facts = EquationFacts(eqn)
        return facts


class Producers:
    """The producer of each value in a flat list of equations, which is cheap to find."""

    def __init__(self, equations: Sequence[JaxprEqn]) -> None:
        self.definitions = {var: eqn for eqn in equations for var in eqn.outvars}

    def producer(self, atom: Atom) -> JaxprEqn | None:
        return self.definitions.get(atom) if isinstance(atom, Var) else None


class Graph(Producers):
    """Also says which values follow elementwise from which."""

    def __init__(
        self,
        equations: Sequence[JaxprEqn],
        outputs: Sequence[Atom],
        outer: OuterProgram,
        facts: Facts,
        copies: Iterable[JaxprEqn] = (),
    ) -> None:
        """Analyses the equations. Those in `copies` count as elementwise identities."""
        super().__init__(equations)
        self.equations, self.outer, self.facts = equations, outer, facts
        self.outputs = set(variables(outputs))
        self.element_maps = {
            eqn.outvars[0]: found for eqn in equations if (found := facts[eqn].element_map)
        }
        self.element_maps |= {eqn.outvars[0]: ElementMap.of_copy(eqn) for eqn in copies}
        # The floats that both passes of a checkpoint rank.
        self.reranked = self.leading_to(lambda e: traits_of(e).ranks) if outer.reranks else set()

    @functools.cached_property
    def readers(self) -> Mapping[Var, Sequence[JaxprEqn]]:
        """The equations that read each value, in order."""
        found: dict[Var, list[JaxprEqn]] = defaultdict(list)
        for eqn in self.equations:
            for var in dict.fromkeys(self.facts[eqn].variables):
                found[var].append(eqn)
        return found

    @functools.cached_property
    def differentiable(self) -> set[Var]:
        """The values that a gradient can reach."""
        return differentiable(self.equations, self.outputs)

    @functools.cached_property
    def compared(self) -> set[Var]:
        """The floats that lead to a comparison or the like."""
        return self.leading_to(is_test)

    def sources(self, var: Var) -> list[Var]:
        """Returns the variables that a value's producer reads, if it has a producer."""
        return self.facts[self.definitions[var]].variables if var in self.definitions else []

    def ancestors(self, values: Iterable[Var], is_end: Callable[[Var], bool]) -> KeysView[Var]:
        """Returns the values and all that they are computed from, with nothing behind an end."""
        return reach(values, lambda var: () if is_end(var) else self.sources(var))

    @functools.cached_property
    def places(self) -> dict[Var, int]:
        """The position of each value, in the order in which the values are defined."""
        return {var: place for place, var in enumerate(self.definitions)}

    @functools.cached_property
    def positions(self) -> dict[JaxprEqn, int]:
        return {eqn: position for position, eqn in enumerate(self.equations)}

    def ancestors_from(self, values: Iterable[Var], first: JaxprEqn) -> set[Var]:
        """Returns those of the values and their ancestors that are not defined before `first`."""
        start = self.places[first.outvars[0]]
        found = self.ancestors(values, lambda var: self.places.get(var, -1) < start)
        return {var for var in found if self.places.get(var, -1) >= start}

    def needs_any(self, values: Iterable[Var], others: Collection[Var]) -> bool:
        """Whether any value is computed from one of the others. It looks no further back."""
        first = self.definitions[min(others, key=self.places.__getitem__)]
        return not self.ancestors_from(values, first).isdisjoint(others)

    def leading_to(self, matches: Callable[[JaxprEqn], bool], ends: Iterable[Var] = ()) -> set[Var]:
        """Returns the floats that reach `ends` or a matching equation element by element.

        A call matches if it holds such an equation.
        """
        found = set(ends)
        for eqn in reversed(self.equations):
            passes_on = not found.isdisjoint(eqn.outvars) and (
                eqn.outvars[0] in self.element_maps
                or traits_of(eqn).rearranges
                or traits_of(eqn).is_free_in_xla
            )
            if passes_on or any(map(matches, with_nested(eqn))):
                found.update(filter(holds_floats, variables(eqn.invars)))
        return found


class Dataflow(Graph):
    """Also has the sites and their regions. In `users`, a site reads from before any transposes."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        equations, facts = self.equations, self.facts
        # Why a product has no site.
        self.refusals: dict[JaxprEqn, str] = {}
        self._sites: dict[JaxprEqn, DotSite] = {}
        for eqn in (eqn for eqn in equations if facts[eqn].is_product):
            try:
                self._sites[eqn] = site_of(eqn, self.element_maps, facts.label_dot)
            except LeftToXlaError as error:
                self.refusals[eqn] = str(error)

        self.users: dict[Var, list[JaxprEqn]] = defaultdict(list)
        # The values that must be written to memory, such as outputs and the factors of other dots.
        self.roots = set(self.outputs)
        self._find_users()

        self._find_regions()
        if pairs := list(self._pairs()):
            self._sites |= {eqn: pair for pair in pairs for eqn in pair.equations}
            self._find_regions()

    @functools.cached_property
    def rounding_sensitive(self) -> set[Var]:
        """The floats that lead to a comparison, a maximum or the like."""
        return self.leading_to(picks_or_tests)

    @functools.cached_property
    def must_round_alike(self) -> set[Var]:
        """The floats that a checkpoint may compute twice, and must make the same choices from."""
        if not self.outer.recomputes:
            return set()
        return self.rounding_sensitive | self.reranked

    def inputs(self, eqn: JaxprEqn) -> list[Var]:
        """Returns what an equation reads. A site reads its factors from before any transposes."""
        site = self._sites.get(eqn)
        return variables(read.atom for read in site.inputs) if site else self.facts[eqn].variables

    def region_with(self, atom: Atom) -> SiteRegion | None:
        """Returns the region that has grown to hold a value, if one has."""
        stage = self.stage(atom) if isinstance(atom, Var) else _BEFORE_ANY_SITE
        is_held = stage != _BEFORE_ANY_SITE and atom in self.regions[stage].axes
        return self.regions[stage] if is_held else None

    def is_read_once(self, atom: Atom) -> bool:
        users = self.users[atom] if isinstance(atom, Var) and atom not in self.outputs else ()
        return len(users) == 1 and sum(other is atom for other in users[0].invars) <= 1

    def transposed_products(self, region: SiteRegion) -> list[Var]:
        """Returns the transposes that alone read its products, which a kernel writes at no cost."""
        readers = (self.users[var][0] for var in region.site.outputs if self.is_read_once(var))
        transposes = (eqn.outvars[0] for eqn in readers if eqn.primitive.name == "transpose")
        return [var for var in transposes if var in region.axes]

    def site_of(self, eqn: JaxprEqn) -> DotSite | None:
        return self._sites.get(eqn)

    def stage(self, var: Var) -> int:
        """Returns the number of the last site that a value depends on, or -1."""
        return self._stages.get(var, _BEFORE_ANY_SITE)

    def is_read_only_by(self, site: DotSite, atom: Atom) -> bool:
        """Whether a value has no consumer but this site. It may still be an output."""
        return not isinstance(atom, Var) or set(self.users[atom]) <= set(site.equations)

    def _find_users(self) -> None:
        self._dead: set[JaxprEqn] = set()
        read, steps = self.users.keys(), self.element_maps.keys()
        for eqn in reversed(self.equations):
            is_unused = read.isdisjoint(eqn.outvars) and self.outputs.isdisjoint(eqn.outvars)
            if is_unused and self.facts[eqn].is_ordinary:
                self._dead.add(eqn)
                continue
            inputs = self.inputs(eqn)
            for var in dict.fromkeys(inputs):
                self.users[var].append(eqn)
            if not steps.isdisjoint(eqn.outvars):
                continue
            if traits_of(eqn).is_free_in_xla:
                self.roots.update(inputs if eqn.outvars[0] in self.roots else ())
            else:
                self.roots.update(inputs if eqn in self._sites else needed_in_memory(eqn))

    def _find_regions(self) -> None:
        self.regions: list[SiteRegion] = []
        self._stages: dict[Var, int] = {}
        last_effect = _BEFORE_ANY_SITE
        for eqn in self.equations:
            if site := self._sites.get(eqn):
                if eqn is site.equations[0]:
                    self._stages.update(dict.fromkeys(site.outputs, len(self.regions)))
                    self.regions.append(SiteRegion(dict(site.starts), site=site))
                continue
            facts, stage = self.facts[eqn], _BEFORE_ANY_SITE
            for var in facts.variables:
                stage = max(stage, self._stages.get(var, stage))
            if not facts.is_ordinary:
                stage = last_effect = max(stage, last_effect)
            for var in eqn.outvars:
                self._stages[var] = stage
            if stage != _BEFORE_ANY_SITE and facts.is_ordinary and eqn not in self._dead:
                self._extend(self.regions[stage], eqn, stage)

    def _extend(self, region: SiteRegion, eqn: JaxprEqn, stage: int) -> None:
        """Adds an equation to the region of its stage, if a tile could compute it."""
        for var in (inputs := self.facts[eqn].variables):
            if var not in region.axes and self._stages.get(var) == stage:
                return
        # A constraint has one input, whose labels its result keeps.
        if region.admits(eqn, region.axes.get(inputs[0], ())):
            region.add(eqn, self.element_maps.get)

    def _pairs(self) -> Iterator[DotSite]:
        """Yields a site for each two dots that share a factor and meet in elementwise work."""
        taken: set[int] = set()
        for stage, second in enumerate(self.regions):
            met = {
                self.stage(var)
                for value in second.axes
                if value in self.element_maps
                for var in self.inputs(self.definitions[value])
                if self.region_with(var)
            }
            ready = max(map(self.stage, self.inputs(second.site.equations[0])), default=-1)
            for earlier in sorted(met - taken - {stage}, reverse=True):
                first = self.regions[earlier].site
                if ready < earlier and (pair := paired(first, second.site)):
                    taken |= {earlier, stage}
                    yield pair
                    break
