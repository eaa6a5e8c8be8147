"""Has a kernel quantise its own result for the next product, where that should gain.

h = gemm(x, w); values, scales = quantize(h)    ->    values, scales = gemm(x, w)
"""

from jax.extend.core import JaxprEqn

from jax_cutlass._fusion.analysis.quantized_results import mergers_in
from jax_cutlass._fusion.analysis.replacement import Replacement
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.splice import splice
from jax_cutlass._fusion.pricing.float8 import gain_of_merging
from jax_cutlass._primitive.float8.quantizer import quantize_p


def quantize_in_epilogues(body: Body) -> Body:
    # Where both passes of a checkpoint rank a value, another tiling could change its bits in one.
    if not body.policy.is_tuned or body.outer.reranks:
        return body
    if not any(eqn.primitive is quantize_p for eqn in body.equations):
        return body
    replacements: dict[JaxprEqn, Replacement] = {}
    for merger in mergers_in(body.flow, body.count_readers()):
        call = merger.call
        if call not in replacements and (gain := gain_of_merging(merger, body.policy)) > 0:
            gain += body.outer.place.of(call).gain or 0
            replacements[call] = Replacement(call, merger.run, merger.inputs, merger.outputs, gain)
    # A call takes in one quantiser at a time.
    merged = splice(body, list(replacements.values()))
    return quantize_in_epilogues(merged) if replacements else body
