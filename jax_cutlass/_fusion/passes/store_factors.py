"""Has XLA write a factor once if several of its large dots read it, and keep those dots apart.

    q, k = n @ wq, n @ wk    ->    a, b = optimization_barrier((n, n)); q, k = a @ wq, b @ wk

XLA moves the last steps of `n` into each Triton GEMM. Where cuBLAS then wins, each dot gets a pass
of its own that computes `n` again. XLA also merges such dots, which copies their other factors
together and their results apart. Both pay only for small dots.
"""

from collections import Counter, defaultdict
from collections.abc import Iterator, Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.jaxprs import variables
from jax_cutlass._fusion.analysis.placements import has_one_device
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._fusion.pricing.gain import fills_the_gpu
from jax_cutlass._primitive.core import gemm_p


def store_factors(body: Body) -> Body:
    has_kernel = any(eqn.primitive is gemm_p for eqn in body.equations)
    if not (has_kernel and body.policy.works_in_place):
        return body
    shared = list(_shared_factors(body))
    copies = {(dot, factor): Var(factor.aval) for factor, dots in shared for dot in dots}
    changed = {
        dot: dot.replace(
            invars=[copies.get((dot, x), x) if isinstance(x, Var) else x for x in dot.invars]
        )
        for dot, _ in copies
    }

    def barrier(*arrays: jax.Array) -> Sequence[jax.Array]:
        return lax.optimization_barrier(arrays)

    barriers = [
        Replacement(changed[dots[0]], barrier, [x] * len(dots), [copies[dot, x] for dot in dots])
        for x, dots in shared
    ]
    return splice(body.with_changed(changed), barriers)


def _shared_factors(body: Body) -> Iterator[tuple[Var, Sequence[JaxprEqn]]]:
    """Yields each factor that two large dots read in the same way, with all its large dots."""
    # On a mesh, XLA would gather a factor once more for each copy behind the barrier.
    readers: dict[Var, list[JaxprEqn]] = defaultdict(list)
    for eqn in body.equations:
        if eqn.primitive is lax.dot_general_p and has_one_device(eqn.outvars):
            for factor in dict.fromkeys(variables(eqn.invars)):
                readers[factor].append(eqn)

    def has_siblings(factor: Var, dots: Sequence[JaxprEqn]) -> bool:
        roles = Counter((dot.invars[0] is factor, dot.params["dimension_numbers"]) for dot in dots)
        return len(roles) < len(dots)

    def is_large(dot: JaxprEqn) -> bool:
        return body.flow.site_of(dot) is not None and fills_the_gpu(dot, body.policy.device)

    for factor, dots in readers.items():
        if has_siblings(factor, dots) and has_siblings(factor, large := [*filter(is_large, dots)]):
            yield factor, large
