"""Prices the dots whose quantised weights have a scale for each column, with their epilogues.

    x @ (w.astype(bf16) * scale)    is priced as    (x @ w.astype(bf16)) * scale

XLA can run either form as one GEMM, and our kernel takes about as long for either. The cost model
knows the second, with all the work around it. That form is never run: it equals the first only if
the unscaled sum fits in float32, which cannot be shown. `read_quantized` scales the weights.
"""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, Var

from jax_cutlass._base.compat.equations import bind
from jax_cutlass._base.dtypes import BFLOAT16, FLOAT32, HALVES, NIBBLES, QUANTISED
from jax_cutlass._base.jaxprs import Atom, aval_of, variables
from jax_cutlass._base.labels import Axes, add_unit_axes, drop_unit_axes, labels_of, spread
from jax_cutlass._fusion.analysis.dataflow import Dataflow
from jax_cutlass._fusion.analysis.equations import is_move
from jax_cutlass._fusion.passes.body import Body
from jax_cutlass._fusion.passes.regrouping import is_sharded
from jax_cutlass._fusion.passes.splice import Replacement, splice
from jax_cutlass._primitive.dots import input_axes


def gains_with_column_scales(body: Body) -> dict[JaxprEqn, float]:
    """Returns the seconds saved, for each such dot whose kernel should read the stored weights."""
    proposals = list(_proposals(body.flow)) if body.policy.is_tuned else []
    if not proposals:
        return {}
    # The user is asked about the call that would really run.
    trial, renamed = splice(replace(body, policy=replace(body.policy, take=None)), proposals)
    gains = {}
    for proposal in proposals:
        (result,) = variables(renamed(proposal.outputs))
        choice = trial.choices[trial.flow.stage(result)]
        if choice.candidate and any(s.dtype in QUANTISED for s in choice.candidate.inputs[:2]):
            gains[proposal.anchor] = choice.gain
    return gains


@dataclass(frozen=True)
class _Labelled:
    """An array, with the dot's labels on its axes."""

    atom: Atom
    axes: Axes

    def laid_out(self, array: jax.Array, axes: Axes) -> jax.Array:
        """Its value, with the order and rank of an array whose axes are `axes`."""
        own = drop_unit_axes(array, self.axes)
        return add_unit_axes(spread(own, labels_of(self.axes), labels_of(axes)), axes)


def _proposals(flow: Dataflow) -> Iterator[Replacement]:
    for dot in (eqn for region in flow.regions for eqn in region.site.equations):
        if dot.primitive is not lax.dot_general_p:
            continue
        if any(aval_of(atom).dtype != BFLOAT16 for atom in dot.invars):
            continue
        if moved := _moved(flow, dot, 1) or _moved(flow, dot, 0):
            yield moved


def _moved(flow: Dataflow, dot: JaxprEqn, side: int) -> Replacement | None:
    """None unless this factor is quantised values times scales that are constant along K."""
    axes, product = input_axes(dot)[side], aval_of(dot.outvars[0])
    scaled = _source(flow, _Labelled(dot.invars[side], axes), is_private=True)
    eqn = _definition(flow, scaled.atom, is_private=True)
    if eqn is None or eqn.primitive.name not in ("mul", "div") or is_sharded(eqn):
        return None
    # Integers wrap and truncate, and float8 rounds too coarsely to leave out.
    if aval_of(scaled.atom).dtype not in (FLOAT32, *HALVES):
        return None
    labelled = flow.element_maps[eqn.outvars[0]].input_axes(scaled.axes)
    terms = [_Labelled(atom, own) for atom, own in zip(eqn.invars, labelled, strict=True)]
    for weights, scales in [terms, terms[::-1]] if eqn.primitive.name == "mul" else [terms]:
        values, scales = _stored(flow, weights), _before_broadcasts(flow, scales)
        is_quantised = aval_of(values.atom).dtype in QUANTISED
        is_whole = aval_of(values.atom).size == aval_of(dot.invars[side]).size
        if is_quantised and is_whole and all(x < product.ndim for x in labels_of(scales.axes)):
            break
    else:
        return None
    wide = dot.replace(params=dot.params | {"preferred_element_type": FLOAT32})
    product_axes = tuple(None if size == 1 else axis for axis, size in enumerate(product.shape))

    def function(other: jax.Array, stored: jax.Array, scale: jax.Array) -> list[jax.Array]:
        factor = values.laid_out(stored.astype(other.dtype), axes)
        (sums,) = bind(wide, [other, factor] if side else [factor, other])
        # A cast after the broadcast is done in the kernel, and needs no kernel of its own.
        scale = jnp.broadcast_to(scales.laid_out(jnp.asarray(scale), product_axes), sums.shape)
        scale = scale.astype(FLOAT32)
        return [
            (sums * scale if eqn.primitive.name == "mul" else sums / scale).astype(product.dtype)
        ]

    return Replacement(dot, function, [dot.invars[1 - side], values.atom, scales.atom], dot.outvars)


def _definition(flow: Dataflow, atom: Atom, is_private: bool = False) -> JaxprEqn | None:
    """The elementwise equation that makes a value. If `is_private`, only one other may read it."""
    if not isinstance(atom, Var) or atom not in flow.element_maps:
        return None
    is_shared = atom in flow.outputs or len(flow.users.get(atom, ())) > 1
    return None if is_private and is_shared else flow.definitions[atom]


def _input(flow: Dataflow, value: _Labelled, eqn: JaxprEqn) -> _Labelled:
    return _Labelled(eqn.invars[0], flow.element_maps[eqn.outvars[0]].input_axes(value.axes)[0])


def _source(flow: Dataflow, value: _Labelled, is_private: bool = False) -> _Labelled:
    """Follows a value back through transposes, and through casts to float32 or to 16 bits."""
    while eqn := _definition(flow, value.atom, is_private):
        if not _is_float_cast(eqn) and not is_move(flow.element_maps[eqn.outvars[0]]):
            break
        value = _input(flow, value, eqn)
    return value


def _stored(flow: Dataflow, weights: _Labelled) -> _Labelled:
    """No epilogue reads int4, so its cast does not count as elementwise."""
    value = _source(flow, weights)
    eqn = flow.definitions.get(value.atom) if isinstance(value.atom, Var) else None
    if eqn and _is_float_cast(eqn) and aval_of(eqn.invars[0]).dtype in NIBBLES:
        return _Labelled(eqn.invars[0], value.axes)
    return value


def _is_float_cast(eqn: JaxprEqn) -> bool:
    is_cast = eqn.primitive.name == "convert_element_type"
    return is_cast and aval_of(eqn.outvars[0]).dtype in (FLOAT32, *HALVES)


def _before_broadcasts(flow: Dataflow, value: _Labelled) -> _Labelled:
    while (eqn := _definition(flow, value.atom)) and eqn.primitive.name == "broadcast_in_dim":
        value = _input(flow, value, eqn)
    return value
