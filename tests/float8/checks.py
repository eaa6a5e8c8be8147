"""Runs every dot in float8, and checks a product that quantises its own result."""

import functools
from dataclasses import replace

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass import fuse
from jax_cutlass._epilogue.results import QUANTIZED_PARTS
from jax_cutlass._primitive.core import gemm, gemm_p
from jax_cutlass._primitive.float8.results import quantizing_afterwards
from tests.kernels.harness import assert_matches, recording, run

every_dot = functools.partial(fuse, float8=lambda _: True)


def normal(*shapes, dtype=jnp.bfloat16):
    generator = np.random.default_rng(0)
    return [(generator.normal(size=shape) / 12).astype(dtype) for shape in shapes]


def check_parts(layer, *arguments):
    """Keeps each result of the one call in `layer`, and adds its values and scales."""

    def both(*arrays):
        traced = jax.make_jaxpr(layer)(*arrays)
        (call,) = (eqn for eqn in traced.jaxpr.eqns if eqn.primitive is gemm_p)
        inputs = jax.core.eval_jaxpr(traced.jaxpr.replace(outvars=call.invars), [], *arrays)
        spec = call.params["spec"]
        parts = [
            replace(own, quantized=part)
            for part in (None, *QUANTIZED_PARTS)
            for own in spec.results
        ]
        program = replace(spec.program, outputs=spec.program.outputs * 3)
        spec = replace(spec, program=program, results=tuple(parts))
        return gemm(spec, *inputs), quantizing_afterwards(*inputs, spec=spec)

    with recording() as launches:
        found, wanted = run(both, *arguments)
    assert sum("BlockValuesResult" in launch.source.text for launch in launches) == 1
    assert [x.dtype for x in found] == [x.dtype for x in wanted]
    assert_matches(found, wanted)
    return found
