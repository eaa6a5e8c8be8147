"""Prices the dots whose quantised weights have a scale for each column, with their epilogues.

    x @ (w.astype(bf16) * scale)    is priced as    (x @ w.astype(bf16)) * scale

XLA can run either form as one GEMM, and our kernel takes about as long for either. The cost model
knows the second, with all the work around it. That form is never run: it equals the first only if
the unscaled sum fits in float32, which cannot be shown. `read_quantized` scales the weights.
"""

from dataclasses import replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jax_cutlass._base.blocks import WHOLE
from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, QUANTISED
from jax_cutlass._base.jaxprs import aval_of
from jax_cutlass._base.labels import drop_unit_axes, labels_of, spread, with_axes
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.dequantizations import dequantization_of
from jax_cutlass._fusion.analysis.equations import is_sharded
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._primitive.dots import input_axes


def gains_with_column_scales(body: Body) -> dict[JaxprEqn, float]:
    """Returns the seconds saved, for each such dot whose kernel should read the stored weights."""
    flow = body.flow
    proposals = [
        proposal
        for region in flow.regions
        for dot in region.site.equations
        if dot.primitive is lax.dot_general_p and not is_sharded(dot)
        if (proposal := _scaled_afterwards(flow, dot, 1) or _scaled_afterwards(flow, dot, 0))
    ]
    if not (proposals and body.policy.is_tuned):
        return {}
    # The user is asked about the call that would really run.
    trial = splice(replace(body, policy=replace(body.policy, take=None)), proposals)
    choices = {new.anchor: trial.choice_for(new.outputs[0]) for new in proposals}
    return {
        dot: choice.gain
        for dot, choice in choices.items()
        if choice.candidate and any(x.dtype in QUANTISED for x in choice.candidate.inputs[:2])
    }


def _scaled_afterwards(flow: Dataflow, dot: JaxprEqn, side: int) -> Replacement | None:
    """Returns None unless this factor is stored values times scales that are constant along K."""
    factor, axes, product = dot.invars[side], input_axes(dot)[side], aval_of(dot.outvars[0])
    found = dequantization_of(flow, factor)
    if found is None or found.zero_point or any(aval_of(x).dtype != BFLOAT16 for x in dot.invars):
        return None
    blocks = dict(zip(axes, found.block, strict=True))
    varying = [label for label in labels_of(axes) if blocks[label] != WHOLE]
    if not flow.is_read_once(factor) or any(x >= product.ndim or blocks[x] > 1 for x in varying):
        return None
    wide = dot.replace(params=dot.params | {"preferred_element_type": FLOAT32})
    stored_axes = tuple(axes[axis] for axis in found.values.order)
    scale_axes = tuple(label if label in varying else None for label in stored_axes)

    def function(other: jax.Array, *arrays: jax.Array) -> list[jax.Array]:
        values, scale = found.arrays(*arrays)
        weights = with_axes(values.astype(other.dtype), stored_axes, axes)
        (sums,) = bind(wide, [other, weights] if side else [weights, other])
        scale = drop_unit_axes(scale, scale_axes)
        scale = spread(scale, labels_of(scale_axes), tuple(range(product.ndim)))
        # A cast after the broadcast is done in the kernel, and needs no kernel of its own.
        return [(sums * jnp.broadcast_to(scale, sums.shape).astype(FLOAT32)).astype(product.dtype)]

    inputs = [dot.invars[1 - side], *(view.array for view in found.views)]
    return Replacement(dot, function, inputs, dot.outvars)
