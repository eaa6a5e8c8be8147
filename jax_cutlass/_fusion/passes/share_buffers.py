"""Tells each kernel which buffers it may share with its neighbours.

z, h = gemm(x, w); dz = gemm(dy, v, z)    ->    dz is written over z, if nothing else reads z
scan(lambda _, x: (_, gemm(x, w)), ...)   ->    the kernel writes straight into the stack
"""

from dataclasses import replace

from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import constrained_sharding
from jax_cutlass._base.jaxprs import variables
from jax_cutlass._fusion.analysis.assemblies import is_reshape
from jax_cutlass._fusion.passes.body import Body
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

    return body.with_changed({eqn: marked(eqn) for eqn in equations if eqn.primitive is gemm_p})
