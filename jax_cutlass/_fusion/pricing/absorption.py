"""Predicts what XLA's own GEMM calls absorb: work that follows a product, and other products.

The rules are read off what XLA emits for an H100, and tests hold them to that.
"""

import functools
from collections.abc import Callable
from dataclasses import dataclass

from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jax_cutlass._base.jaxprs import Atom, aval_of, size_in_bytes
from jax_cutlass._fusion.analysis.dataflow import Dataflow, SiteRegion
from jax_cutlass._fusion.analysis.equations import is_move
from jax_cutlass._fusion.analysis.residency import Residency
from jax_cutlass._kernels.profiles.profile import XlaCosts

_TRITON_NAMES = """
    abs add add_any convert_element_type cos div exp expm1 log log1p max min mul neg pow rsqrt sin
    sqrt sub tanh
"""
_TRITON_OPERATIONS = frozenset(_TRITON_NAMES.split())
_COPIES = frozenset(["copy", "name", "sharding_constraint", "stop_gradient"])
# `jax.nn.gelu`, from the cube of its argument on.
_GELU = ("integer_pow", "mul", "add", "mul", "tanh", "add", "mul", "mul")
# How many of those equations read the argument itself.
_GELU_READS = 3


@dataclass(frozen=True)
class DotCall:
    """The part of a region that one of XLA's GEMM calls computes."""

    # The values that it writes.
    results: frozenset[Var]
    # The arrays of the product's size that it also reads.
    arrays: tuple[Atom, ...] = ()


# Given an equation, the value that it reads, and the roles so far: its own role, or None.
_Rule = Callable[[JaxprEqn, Var, list[str]], str | None]


class Absorption:
    """Follows a region's products through the operations that a GEMM call would do."""

    def __init__(self, flow: Dataflow, residency: Residency, region: SiteRegion) -> None:
        self._flow, self._residency, self._region = flow, residency, region

    def by_cublas(self, has_triton: bool) -> DotCall:
        """Returns cuBLASLt's call: a scale, a bias, a residual, a ReLU; without Triton, a GELU."""
        call = self._follow(self._cublas_role)
        if has_triton or self._region.site.is_ours:
            return call
        results = set()
        for var in call.results:
            activated = self._gelu_of(var)
            is_read_again = var in self._flow.roots or len(self._flow.users[var]) > _GELU_READS
            results |= {activated, var if is_read_again else activated} if activated else {var}
        return DotCall(frozenset(results), call.arrays)

    def by_triton(self, costs: XlaCosts) -> DotCall:
        """Returns Triton's call: simple arithmetic, for as long as each value is read only once."""
        return self._follow(functools.partial(self._triton_role, costs))

    def _follow(self, role_of: _Rule) -> DotCall:
        flow, site = self._flow, self._region.site
        if site.is_ours:
            return DotCall(frozenset(site.starts))
        results, arrays = set(), []
        for var in site.starts:
            roles: list[str] = []
            while var not in flow.roots and (eqn := self._only_user(var)):
                is_free = is_move(flow.element_maps[eqn.outvars[0]])
                if not is_free and eqn.primitive.name not in _COPIES:
                    if (role := role_of(eqn, var, roles)) is None:
                        break
                    roles.append(role)
                    arrays += [
                        x for x in self._others(eqn, var) if aval_of(x).size == site.elements
                    ]
                var = eqn.outvars[0]
            results.add(var)
        return DotCall(frozenset(results), tuple(arrays))

    def _only_user(self, var: Var) -> JaxprEqn | None:
        users = self._flow.users[var]
        return users[0] if len(users) == 1 and users[0].outvars[0] in self._region.axes else None

    def _others(self, eqn: JaxprEqn, var: Var) -> list[Atom]:
        """Returns an equation's other inputs, from before any broadcasts."""
        size, others = aval_of(var).size, []
        for other in (atom for atom in eqn.invars if atom is not var):
            while isinstance(other, Var) and (inner := self._residency.element_map(other, size)):
                if inner.eqn.primitive.name != "broadcast_in_dim":
                    break
                other = inner.eqn.invars[0]
            others.append(other)
        return others

    def _is_relu(self, eqn: JaxprEqn) -> bool:
        if (body := self._flow.element_maps[eqn.outvars[0]].body) is not None:
            return sorted(node.operation for node in body.nodes) == ["constant", "max", "operand"]
        return eqn.primitive.name == "max" and any(isinstance(x, Literal) for x in eqn.invars)

    def _cublas_role(self, eqn: JaxprEqn, var: Var, roles: list[str]) -> str | None:
        name, others = eqn.primitive.name, self._others(eqn, var)
        role = None
        if self._is_relu(eqn):
            role = "relu"
        elif name in ("mul", "div") and others and isinstance(others[0], Literal):
            role = None if roles else "scale"
        elif name in ("add", "add_any") and others:
            role = self._addition_role(eqn, var, others[0])
        return None if role in roles or "relu" in roles else role

    def _addition_role(self, eqn: JaxprEqn, var: Var, other: Atom) -> str | None:
        size, shape = aval_of(other).size, aval_of(var).shape
        if size < aval_of(var).size:
            (added,) = (aval_of(atom).shape for atom in eqn.invars if atom is not var)
            return "bias" if size > 1 and added[-1] == shape[-1] else None
        # For `p + q`, XLA tries only the GEMM of p, and a GEMM adds at most one full array.
        left = eqn.invars[0]
        is_full = isinstance(left, Var) and left in self._residency.results_with_residual
        return None if is_full else "residual"

    def _triton_role(
        self, costs: XlaCosts, eqn: JaxprEqn, var: Var, roles: list[str]
    ) -> str | None:
        others = [atom for atom in self._others(eqn, var) if isinstance(atom, Var)]
        if not self._is_relu(eqn) and (
            eqn.primitive.name not in _TRITON_OPERATIONS or eqn.invars.count(var) > 1
        ):
            return None
        # It does not compute an array of the product's size, nor wait for a second product.
        if any(
            other in self._region.axes
            or (aval_of(other).size == aval_of(var).size and not self._residency.holds(other))
            for other in others
        ):
            return None
        if roles.count("operand") + len(others) > costs.triton_operands:
            return None
        return "operand" if others else "arithmetic"

    def _gelu_of(self, var: Var) -> Var | None:
        users = self._flow.users[var]
        eqn = next((user for user in users if user.primitive.name == _GELU[0]), None)
        for name in _GELU[1:]:
            eqn = eqn and self._only_user(eqn.outvars[0])
            if eqn is None or eqn.primitive.name != name:
                return None
        return eqn.outvars[0] if eqn in users else None


def is_merged(flow: Dataflow, region: SiteRegion, costs: XlaCosts) -> bool:
    """Whether XLA makes one dot of a region's dot and another with the same left factor.

    It does so if one is small, neither is far wider, and neither needs the other's result.
    """
    dot = region.site.equations[0]
    shared = dot.invars[0]
    if dot.primitive is not lax.dot_general_p or not isinstance(shared, Var):
        return False

    def is_small(eqn: JaxprEqn) -> bool:
        return sum(map(size_in_bytes, (eqn.invars[1], *eqn.outvars))) <= costs.merged_bytes

    def is_partner(eqn: JaxprEqn) -> bool:
        if eqn is dot or eqn.primitive is not dot.primitive or eqn.invars[0] is not shared:
            return False
        if not isinstance(aval_of(eqn.outvars[0]).size, int):
            return False
        first = min(flow.stage(each.outvars[0]) for each in (dot, eqn))
        narrow, wide = sorted(aval_of(each.outvars[0]).size for each in (dot, eqn))
        weights = [each.invars[1] for each in (dot, eqn)]
        return (
            eqn.params["dimension_numbers"] == dot.params["dimension_numbers"]
            and aval_of(eqn.outvars[0]).dtype == aval_of(dot.outvars[0]).dtype
            and all(not isinstance(w, Var) or flow.stage(w) < first for w in weights)
            and wide <= costs.merged_ratio * narrow
            and (is_small(dot) or is_small(eqn))
        )

    return any(map(is_partner, flow.users[shared]))
