"""Explicit mesh axes: the inputs' types say how the call is sharded, and `shard_map` divides it."""

import functools
from collections.abc import Sequence
from typing import Any

import jax

from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.sharding.per_device import DeviceSplit, run_shard


def over_explicit_axes(mesh: Any, *inputs: jax.Array, spec: GemmSpec) -> Sequence[jax.Array]:
    def run(*shards: jax.Array, spec: GemmSpec) -> Sequence[jax.Array]:
        return gemm(spec, *shards)

    split = DeviceSplit.of(spec, list(map(jax.typeof, inputs)))
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.shard_map(
            functools.partial(run_shard, split, run),
            in_specs=split.input_specs,
            out_specs=split.result_specs,
            axis_names=frozenset(mesh.explicit_axes),
            check_vma=False,
        )(*jax.sharding.reshard(inputs, split.input_specs))
