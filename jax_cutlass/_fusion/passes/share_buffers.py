"""Tells each kernel which buffers it may share with its neighbours.

z, h = gemm(x, w); dz = gemm(dy, v, z)    ->    dz is written over z, if nothing else reads z
scan(lambda _, x: (_, gemm(x, w)), ...)   ->    the kernel writes straight into the stack
"""

from dataclasses import replace

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import constrained_sharding
from jax_cutlass._base.graphs import reach
from jax_cutlass._base.jaxprs import variables
from jax_cutlass._fusion.analysis.assemblies import is_reshape
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.core import gemm_p


def share_buffers(body: Body) -> Body:
    equations, outputs, stacked = body.equations, body.outputs, body.outer.stacked
    readers = body.count_readers()
    saved = {var for eqn in equations if eqn.primitive is gemm_p for var in eqn.outvars}
    for eqn in filter(constrained_sharding, equations):
        if any(var in saved and readers[var] == 1 for var in variables(eqn.invars)):
            saved.update(eqn.outvars)
    only_stacked = {var for var in variables(outputs[i] for i in stacked) if readers[var] == 1}
    for eqn in reversed(equations):
        is_alias = is_reshape(eqn) or eqn.primitive.name in ("name", "sharding_constraint")
        if is_alias and eqn.outvars[0] in only_stacked:
            only_stacked.update(var for var in variables(eqn.invars) if readers[var] == 1)

    def marked(eqn: JaxprEqn) -> JaxprEqn:
        spec = eqn.params["spec"]
        donated = tuple(
            index
            for index, atom in enumerate(spec.named(eqn.invars).operands)
            if isinstance(atom, Var) and atom in saved and readers[atom] == 1
        )
        results = tuple(
            replace(result, is_stacked=var in only_stacked)
            for result, var in zip(spec.results, eqn.outvars, strict=True)
        )
        spec = replace(spec, donated=donated, results=results)
        return eqn.replace(params=eqn.params | {"spec": spec})

    body = body.with_changed({eqn: marked(eqn) for eqn in equations if eqn.primitive is gemm_p})
    return _with_dots_donated(body) if body.policy.works_in_place else body


def _with_dots_donated(body: Body) -> Body:
    """Lets a gate's gradient overwrite XLA's products. A barrier has XLA compute the gate first."""
    dots = {eqn.outvars[0] for eqn in body.equations if eqn.primitive is lax.dot_general_p}
    changed, barriers = dict[JaxprEqn, JaxprEqn](), []
    for call in (eqn for eqn in body.equations if eqn.primitive is gemm_p and eqn.outvars[1:]):
        operands = (spec := call.params["spec"]).named(call.invars).operands
        read_once = (x for x in variables(operands) if call.invars.count(x) == 1)
        halves = [x for x in read_once if x in dots and x.aval == call.outvars[0].aval]
        if halves and (gate := _gate_of(body.flow, halves, call)) and gate not in changed:
            early, tied = Var(gate.outvars[0].aval), {x: Var(x.aval) for x in halves}
            spec = replace(spec, donated=(*spec.donated, *map(operands.index, halves)))
            inputs = [tied[atom] if atom in halves else atom for atom in call.invars]
            changed[call] = call.replace(invars=inputs, params=call.params | {"spec": spec})
            changed[gate] = gate.replace(outvars=[early])
            sides = [*halves, early], [*tied.values(), *gate.outvars]
            barriers += [Replacement(changed[call], lambda *x: lax.optimization_barrier(x), *sides)]
    return splice(body.with_changed(changed), barriers)


def _gate_of(flow: Dataflow, halves: list[Var], call: JaxprEqn) -> JaxprEqn | None:
    """Returns the last step of the halves' other readers, if they are one elementwise pass."""

    def consumers(var: Var) -> list[Var]:
        users = flow.users[var] if var in halves or var not in flow.roots else ()
        return [x for eqn in users if eqn is not call for x in eqn.outvars]

    found, stage = reach(halves, consumers) - {*halves}, max(map(flow.stage, halves))
    stored = [var for var in found if var in flow.roots and flow.stage(var) == stage]
    is_one_pass = found <= flow.element_maps.keys() and len(stored) == len(found & flow.roots) == 1
    # Only sites have stages, which keep the barrier out of a cycle.
    are_sites = all(map(flow.site_of, [call, *(flow.definitions[x] for x in halves)]))
    is_private = is_one_pass and flow.outputs.isdisjoint(halves)
    return flow.definitions[stored[0]] if is_private and are_sites else None
