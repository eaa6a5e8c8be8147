"""The problem that one device solves for a call of the primitive."""

import functools
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import jax

from jax_cutlass._primitive.flatten import Flat, flatten, summed_outside
from jax_cutlass._primitive.partition import mesh_of
from jax_cutlass._primitive.pooling import pool, pooled_spec
from jax_cutlass._primitive.ragged import pooled_labels
from jax_cutlass._primitive.shard import Split
from jax_cutlass._primitive.spec import Spec


@dataclass(frozen=True)
class Shard:
    spec: Spec
    avals: Sequence[Any]
    flat: Flat
    # With K sharded or too long, the kernel is a bare product. XLA sums and runs the epilogue.
    is_partial_sum: bool


def shard_of(spec: Spec, avals: Sequence[Any]) -> Shard:
    """Follows Explicit mesh axes. How Auto axes divide a product is not known while tracing."""
    split, mesh = Split.of(spec, avals), mesh_of(avals)
    sizes = spec.sizes([aval.shape for aval in avals])
    for label, axes in split.factors.items():
        sizes[label] //= math.prod(mesh.shape[axis] for axis in axes)
    outer = summed_outside(spec, sizes)
    is_partial_sum = bool(split.contracted or outer)
    if is_partial_sum:
        spec = spec.partial_sums((avals[0].dtype, avals[1].dtype), outer)
    local = [
        jax.ShapeDtypeStruct(tuple(sizes[label] for label in labels), aval.dtype)
        for labels, aval in zip(spec.inputs, avals, strict=False)
    ]
    if pooled_labels(spec):
        spec, local = pooled_spec(spec), jax.eval_shape(functools.partial(pool, spec), local)
    return Shard(spec, local, flatten(spec, local), is_partial_sum)
