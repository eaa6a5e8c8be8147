"""The problem that one device solves for a call of the primitive."""

import functools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import jax
from jax.core import ShapedArray

from jax_cutlass._base.dtypes import bits
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._kernels.outpaced import is_outpaced
from jax_cutlass._kernels.planning import estimated_seconds
from jax_cutlass._primitive.gemm_spec import GemmSpec
from jax_cutlass._primitive.lowering.folding import Folded, fold_axes, summed_outside
from jax_cutlass._primitive.lowering.in_place import fold_pieces, types_of
from jax_cutlass._primitive.lowering.outer_scales import (
    with_outer_scales,
)
from jax_cutlass._primitive.lowering.pooling import pool, pooled_spec
from jax_cutlass._primitive.pieces import Call
from jax_cutlass._primitive.ragged import pooled_labels
from jax_cutlass._primitive.sharding.assignment import auto_size, mesh_of
from jax_cutlass._primitive.sharding.local_pieces import local_call, shard_of, with_spec
from jax_cutlass._primitive.sharding.per_device import DeviceSplit


# Equal by identity, so that it can be the key of a cached price.
@dataclass(frozen=True, eq=False)
class LocalProblem:
    """A call as one device runs it: its spec, its inputs, and the problem that they fold into."""

    spec: GemmSpec
    avals: Sequence[Any]
    folded: Folded
    # With K sharded or too long, the kernel is a bare product. XLA sums and runs the epilogue.
    is_partial_sum: bool
    # The bytes of the factors that it gathers, and of the partial products that it sends.
    exchanged_bytes: float = 0

    def is_outpaced(self, device: Device) -> bool:
        """Whether the lowering leaves it to XLA, which is faster on this GPU."""
        return is_outpaced(self.folded.problem, self.spec.config, device)

    def network_seconds(self, device: Device) -> float:
        return self.exchanged_bytes / device.profile.xla.network_bytes_per_second

    def seconds(self, device: Device) -> float:
        """The cost model's estimate, for the tiling that the heuristic picks."""
        problem = self.folded.problem
        return estimated_seconds(problem, choose(problem, self.spec.config, device), device)


def likely_problem(spec: GemmSpec, avals: Sequence[Any]) -> LocalProblem:
    """Guesses how Auto axes will divide a product, for the cost model.

    A K that is longer than M and N is taken to be sharded, as in the gradient of a weight.
    Otherwise the devices share the rows, and then the columns.
    """
    sizes, devices = spec.sizes([aval.shape for aval in avals]), auto_size(mesh_of(avals))
    free = [x for x in spec.space if not spec.ragged or x != spec.ragged.groups]
    rows, columns = ([x for x in free if (x in spec.a) == is_row] for is_row in (True, False))
    m, n, k = (math.prod(map(sizes.__getitem__, x)) for x in (rows, columns, spec.contracted))
    counts = {}
    for label in (*(spec.contracted if k > max(m, n) else ()), *rows, *columns):
        counts[label] = math.gcd(sizes[label], devices)
        devices //= counts[label]
    return local_problem(spec, avals, counts)


def local_problem(
    spec: GemmSpec, avals: Sequence[Any], guessed: Mapping[int, int] | None = None
) -> LocalProblem:
    """Follows Explicit mesh axes. `guessed` says how many devices divide labels over Auto ones."""
    split, mesh = DeviceSplit.of(spec, avals), mesh_of(avals)
    sizes = spec.sizes([aval.shape for aval in avals])
    for label, axes in split.factors.items():
        sizes[label] //= math.prod(mesh.shape[axis] for axis in axes)
    divided = {label: count for label, count in (guessed or {}).items() if count > 1}
    sizes |= {label: sizes[label] // count for label, count in divided.items()}
    outer = summed_outside(spec, sizes)
    is_partial_sum = bool(split.contracted or outer or divided.keys() & spec.contracted)
    if is_partial_sum:
        spec = spec.partial_sums(spec.factor_dtypes(avals), outer)
    local = [
        jax.ShapeDtypeStruct(shape, aval.dtype)
        for shape, aval in zip(spec.shapes(sizes), avals, strict=False)
    ]
    gathered = (local[i] for i in spec.places.values if split.gathered_labels(i, avals))
    exchanged = sum(aval.size * bits(aval.dtype) / 8 for aval in gathered)
    if is_partial_sum and not outer:
        elements = math.prod(sizes[label] for label in spec.space)
        exchanged += sum(elements * dtype.itemsize for dtype in spec.result_dtypes)
    if pooled_labels(spec):
        spec, local = pooled_spec(spec), jax.eval_shape(functools.partial(pool, spec), local)
    spec, local = with_outer_scales(spec, local)
    folded = fold_axes(spec.without_rules().with_companions()[0], local)
    return LocalProblem(spec, local, folded, is_partial_sum, exchanged)


def problem_in_place(call: Call[int], avals: Sequence[Any], types: Sequence[Any]) -> LocalProblem:
    """For a call on pieces of arrays that have these types. Raises MisplacedError."""
    is_partial_sum = False
    if mesh_of(avals).explicit_axes:
        local = local_call(call, avals, types)
        call, avals = local.call, list(map(shard_of, local.avals))
        types = list(map(shard_of, types))
        if is_partial_sum := bool(local.split.contracted):
            inputs = [ShapedArray(x.shape, avals[x.array].dtype) for x in call.inputs]
            spec = local.split.partial_sums(inputs)
            inputs = inputs[: len(spec.inputs)]
            call, types = with_spec(call, (), spec, inputs, len(avals))
            avals = [*avals, *inputs]
    folded = fold_pieces(call, avals, types)
    return LocalProblem(call.spec, types_of(call.inputs, avals), folded, is_partial_sum)
