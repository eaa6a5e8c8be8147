"""What a pass takes and returns."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import Atom, variables
from jax_cutlass._fusion.analysis.byproducts import with_byproducts
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.equations import is_annotation
from jax_cutlass._fusion.analysis.placements import with_parts_as_roots
from jax_cutlass._fusion.analysis.surroundings import Surroundings
from jax_cutlass._fusion.pricing.choice import Choice, choose_candidates
from jax_cutlass._fusion.pricing.policy import Policy


@dataclass(frozen=True)
class Body:
    """The equations of one jaxpr, with all that `fuse` has worked out about them."""

    equations: Sequence[JaxprEqn]
    outputs: Sequence[Atom]
    surroundings: Surroundings
    policy: Policy
    # The arrays that the jaxpr closes over.
    constants: dict[Var, Any] = field(default_factory=dict)
    # For each dot that a pass has made of others: its share of the seconds that XLA took for those.
    baselines: Mapping[Var, float] = field(default_factory=dict)
    # For the product of each head that was found and not taken: why not.
    declined: Mapping[Var, str] = field(default_factory=dict)

    def with_declined(self, product: Var, reason: str) -> "Body":
        return replace(self, declined={**self.declined, product: reason})

    def with_equations(self, equations: Sequence[JaxprEqn]) -> "Body":
        return replace(self, equations=equations)

    def with_changed(self, changed: Mapping[JaxprEqn, JaxprEqn]) -> "Body":
        return self.with_equations([changed.get(eqn, eqn) for eqn in self.equations])

    def count_readers(self) -> Counter[Var]:
        """How often each value is an input of an equation, or an output."""
        inputs = (atom for eqn in self.equations for atom in eqn.invars)
        return Counter(variables([*self.outputs, *inputs]))

    @functools.cached_property
    def flow(self) -> Dataflow:
        return self._flow_through(())

    @functools.cached_property
    def head_flow(self) -> Dataflow:
        """As `flow`, for heads, which go on through sharding constraints and names."""
        # Where no `grad` is in sight, a checkpoint and its policy may still come between.
        keeps_names = self.surroundings.has_policy or not self.policy.expects_gradient
        annotations = [e for e in self.equations if is_annotation(e, keeps_names=keeps_names)]
        return self._flow_through(annotations) if annotations else self.flow

    def _flow_through(self, copies: Sequence[JaxprEqn]) -> Dataflow:
        flow = with_byproducts(Dataflow(self.equations, self.outputs, self.surroundings, copies))
        return with_parts_as_roots(flow) if self.policy.works_in_place else flow

    @functools.cached_property
    def choices(self) -> list[Choice]:
        """For each of `flow.regions`."""
        return choose_candidates(self.flow, self.policy, self.baselines)
