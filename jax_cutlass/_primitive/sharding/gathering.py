"""Gathers a product's factors ahead of it, so that several calls share one collective."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_cutlass._base.labels import Labels
from jax_cutlass._base.placement import resharded
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.sharding.assignment import auto_size, mesh_of, spec_for
from jax_cutlass._primitive.sharding.per_device import DeviceSplit, as_gathered


def gathered(bare: GemmSpec, a: Any, b: Any) -> tuple[Labels, Sequence[jax.Array]]:
    """Returns B's labels and the factors, sharded and ordered as this bare product reads them.

    XLA merges equal collectives, but not one inside a loop with one outside it.
    """
    avals = [jax.typeof(a), jax.typeof(b)]
    mesh, labels = mesh_of(avals), (bare.a, bare.b)
    if mesh.explicit_axes:
        split = DeviceSplit.of(bare, avals)
        shardings = [jax.NamedSharding(mesh, spec_for(each, split.factors)) for each in labels]
        split, factors = as_gathered(split, list(map(resharded, (a, b), shardings)))
        return split.spec.b, factors
    sizes = bare.sizes([aval.shape for aval in avals])
    return bare.b, [with_whole_k(bare, sizes, *pair) for pair in zip((a, b), labels, strict=True)]


def with_whole_k(bare: GemmSpec, sizes: Mapping[int, Any], factor: Any, labels: Labels) -> Any:
    """Tells XLA to gather a factor's K over Auto axes, unless summing the product moves less."""
    mesh = mesh_of([jax.typeof(factor)])
    if auto_size(mesh) == 1 or mesh.manual_axes or mesh.explicit_axes:
        return factor
    product, a, b = (math.prod(sizes[x] for x in each) for each in (bare.space, bare.a, bare.b))
    spec = PartitionSpec(
        *(PartitionSpec.UNCONSTRAINED if x in bare.space else None for x in labels)
    )
    is_cheap = product >= max(a, b)
    return (
        lax.with_sharding_constraint(factor, jax.NamedSharding(mesh, spec)) if is_cheap else factor
    )
