"""Gathers a product's factors ahead of it, so that several calls share one collective."""

import math
from collections.abc import Sequence
from typing import Any

import jax
from jax import lax
from jax.sharding import PartitionSpec

from jax_cutlass._base.labels import Labels
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.sharding.assignment import auto_size, mesh_of, spec_for
from jax_cutlass._primitive.sharding.per_device import DeviceSplit, as_gathered


def gathered(bare: GemmSpec, a: Any, b: Any) -> tuple[Labels, Sequence[jax.Array]]:
    """Returns B's labels and the factors, sharded and ordered as this bare product reads them.

    XLA merges equal collectives, but not one inside a loop with one outside it. Over Auto axes it
    is only told to gather K, and only where summing the product across devices would move more.
    """
    avals = [jax.typeof(a), jax.typeof(b)]
    mesh, labels = mesh_of(avals), (bare.a, bare.b)
    if mesh.explicit_axes:
        split = DeviceSplit.of(bare, avals)
        shardings = [jax.NamedSharding(mesh, spec_for(each, split.factors)) for each in labels]
        split, factors = as_gathered(split, jax.sharding.reshard([a, b], shardings))
        return split.spec.b, factors
    sizes = bare.sizes([aval.shape for aval in avals])
    elements = math.prod(sizes[label] for label in bare.space)
    if auto_size(mesh) == 1 or mesh.manual_axes or elements < max(aval.size for aval in avals):
        return bare.b, (a, b)
    specs = (
        PartitionSpec(*(PartitionSpec.UNCONSTRAINED if x in bare.space else None for x in each))
        for each in labels
    )
    shardings = [jax.NamedSharding(mesh, spec) for spec in specs]
    return bare.b, lax.with_sharding_constraint([a, b], shardings)
