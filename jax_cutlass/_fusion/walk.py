"""Finds every product in a jaxpr, and the problem that each of our kernels gets."""

from collections.abc import Iterator
from typing import Any

from jax.extend.core import JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval as pe

from jax_cutlass._epilogue.operations import aval_of
from jax_cutlass._fusion.equations import open_jaxpr
from jax_cutlass._fusion.shards import Shard, shard_of
from jax_cutlass._fusion.sites import LeftToXlaError, is_product, site_of
from jax_cutlass._primitive.core import gemm_p


def equations_in(jaxpr: Any) -> Iterator[JaxprEqn]:
    """In order, with those of loops, branches and calls in their places."""
    for eqn in open_jaxpr(jaxpr).eqns:
        yield eqn
        # A dot inside a Pallas kernel is neither ours nor XLA's.
        if eqn.primitive.name != "pallas_call":
            for body in jaxprs_in_params(eqn.params):
                yield from equations_in(body)


def live_products(jaxpr: Any) -> Iterator[JaxprEqn]:
    """The products as `jit` lowers them: only those that are used, with only the used results."""
    inner = open_jaxpr(jaxpr)
    pruned, _ = pe.dce_jaxpr(inner, [True] * len(inner.outvars))
    return filter(is_product, equations_in(pruned))


def launched_shard(eqn: JaxprEqn) -> Shard:
    """What each device runs for a call of the primitive. Raises LeftToXlaError if XLA runs it."""
    site_of(eqn, {})
    return shard_of(eqn.params["spec"], [aval_of(atom) for atom in eqn.invars])


def shards_in(jaxpr: Any) -> Iterator[Shard]:
    """What each device runs, for each call of the primitive that our kernels take."""
    for eqn in live_products(jaxpr):
        if eqn.primitive is gemm_p:
            try:
                shard = launched_shard(eqn)
            except LeftToXlaError:
                continue
            yield shard
