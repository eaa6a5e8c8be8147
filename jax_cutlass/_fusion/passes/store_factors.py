"""Has XLA write a factor once if several of its large dots read it, and keep those dots apart.

    q, k = n @ wq, n @ wk    ->    a, b = optimization_barrier((n, n)); q, k = a @ wq, b @ wk

XLA moves the last steps of `n` into each Triton GEMM. Where cuBLAS then wins, each dot gets a pass
of its own that computes `n` again. XLA also merges such dots, which copies their other factors
together and their results apart. Both pay only for small dots.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import open_jaxpr
from jax_cutlass._base.jaxprs import trace_beside, variables
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.regrouping import is_sharded
from jax_cutlass._fusion.pricing.gain import fills_the_gpu
from jax_cutlass._primitive.core import gemm_p


def store_factors(body: Body) -> Body:
    has_kernel = any(eqn.primitive is gemm_p for eqn in body.equations)
    if not (has_kernel and body.policy.works_in_place):
        return body
    barriers: dict[JaxprEqn, list[JaxprEqn]] = defaultdict(list)
    copies: dict[JaxprEqn, dict[Var, Var]] = defaultdict(dict)
    for factor, dots in _shared_factors(body):
        barrier = _barrier(dots[0], factor, len(dots))
        barriers[dots[0]].append(barrier)
        for dot, copy in zip(dots, barrier.outvars, strict=True):
            copies[dot][factor] = copy

    def rewritten(eqn: JaxprEqn) -> list[JaxprEqn]:
        if eqn not in copies:
            return [eqn]
        inputs = [copies[eqn].get(x, x) if isinstance(x, Var) else x for x in eqn.invars]
        return [*barriers[eqn], eqn.replace(invars=inputs)]

    return body.with_equations([new for eqn in body.equations for new in rewritten(eqn)])


def _shared_factors(body: Body) -> Iterator[tuple[Var, Sequence[JaxprEqn]]]:
    """Those that two large dots read in the same way, each with all its large dots in order."""
    readers: dict[Var, list[JaxprEqn]] = defaultdict(list)
    for eqn in body.equations:
        if eqn.primitive is lax.dot_general_p and not is_sharded(eqn):
            for factor in dict.fromkeys(variables(eqn.invars)):
                readers[factor].append(eqn)

    def has_siblings(factor: Var, dots: Sequence[JaxprEqn]) -> bool:
        roles = Counter((dot.invars[0] is factor, dot.params["dimension_numbers"]) for dot in dots)
        return len(roles) < len(dots)

    def is_large(dot: JaxprEqn) -> bool:
        assert body.policy.device is not None
        return body.flow.site_of(dot) is not None and fills_the_gpu(dot, body.policy.device)

    for factor, dots in readers.items():
        if has_siblings(factor, dots) and has_siblings(factor, large := [*filter(is_large, dots)]):
            yield factor, large


def _barrier(dot: JaxprEqn, factor: Var, count: int) -> JaxprEqn:
    traced = trace_beside(dot, lambda x: lax.optimization_barrier([x] * count), [factor])
    barrier: JaxprEqn = open_jaxpr(traced).eqns[-1]
    return barrier.replace(invars=[factor] * count)
