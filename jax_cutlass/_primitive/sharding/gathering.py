"""Gathers a product's factors ahead of it, so that several calls share one collective."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.sharding.assignment import auto_size, mesh_of, spec_for
from jax_cutlass._primitive.sharding.per_device import DeviceSplit


def gathered(bare: GemmSpec, a: Any, b: Any) -> Sequence[jax.Array]:
    """Returns the factors, sharded as the kernels of this bare product read them.

    XLA merges equal collectives, but not one inside a loop with one outside it. Over Auto axes it
    is only told to gather K, and only where summing the product across devices would move more.
    """
    avals = [jax.typeof(a), jax.typeof(b)]
    mesh, labels = mesh_of(avals), (bare.a, bare.b)
    if mesh.explicit_axes:
        sharded = DeviceSplit.of(bare, avals).factors
        shardings = [jax.NamedSharding(mesh, spec_for(each, sharded)) for each in labels]
        return jax.sharding.reshard([a, b], shardings)
    sizes = bare.sizes([aval.shape for aval in avals])
    elements = math.prod(sizes[label] for label in bare.space)
    if auto_size(mesh) == 1 or mesh.manual_axes or elements < max(aval.size for aval in avals):
        return a, b
    specs = (
        PartitionSpec(*(PartitionSpec.UNCONSTRAINED if x in bare.space else None for x in each))
        for each in labels
    )
    return lax.with_sharding_constraint([a, b], [jax.NamedSharding(mesh, spec) for spec in specs])
