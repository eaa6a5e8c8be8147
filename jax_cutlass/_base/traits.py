"""One table of what JAX's primitives do to the elements of their inputs, for every analysis.

The arithmetic that an epilogue can hold is in `_epilogue/operations.py`, and its reductions are in
`_epilogue/reducers.py`.
"""

from typing import NamedTuple

from jax.extend.core import JaxprEqn


class Traits(NamedTuple):
    # It only adds, drops, permutes, regroups or broadcasts axes.
    moves_axes: bool = False
    # Its results are parts of its input, at places that are known while tracing.
    cuts: bool = False
    # Its result holds each of its inputs as a part.
    joins: bool = False
    # It copies elements to other places, as the two kinds above do too.
    rearranges: bool = False
    # Its result holds the numbers of its first input, at most rounded.
    keeps_values: bool = False
    # Each float of its result is one of its inputs' or the negative of one, so it never rounds.
    is_exact: bool = False
    # It chooses among elements by their order.
    ranks: bool = False
    # Each of its results is the input at the same position.
    is_barrier: bool = False
    # XLA runs no kernel for it, so its input is in memory exactly if its result is.
    is_free_in_xla: bool = False
    # An epilogue gets it for nothing, and so never reads its result from memory.
    is_free_in_a_kernel: bool = False
    # XLA computes the elementwise producers of its inputs inside its kernel.
    fuses_producers: bool = False


_COPY = Traits(keeps_values=True, is_exact=True)
_MOVE = _COPY._replace(moves_axes=True, is_free_in_a_kernel=True)
_LOOP = Traits(rearranges=True, fuses_producers=True)
_ROWS = {
    "broadcast_in_dim squeeze transpose": _MOVE,
    "reshape": _MOVE._replace(is_free_in_xla=True),
    "name sharding_constraint": _COPY._replace(is_free_in_xla=True),
    "pvary": _COPY._replace(is_free_in_xla=True, is_free_in_a_kernel=True),
    "reshard": _COPY._replace(is_free_in_a_kernel=True),
    "copy stop_gradient": _COPY,
    "all_gather": Traits(keeps_values=True, joins=True),
    "convert_element_type reduce_precision": Traits(keeps_values=True),
    "abs max min neg": Traits(is_exact=True),
    "iota": Traits(is_free_in_a_kernel=True),
    "slice split unstack": _LOOP._replace(cuts=True),
    "concatenate dynamic_update_slice pad stack": _LOOP._replace(joins=True),
    "dynamic_slice gather rev tile": _LOOP,
    "argmax argmin": Traits(ranks=True, fuses_producers=True),
    "approx_top_k sort top_k": Traits(ranks=True),
    "random_bits reduce_and reduce_max reduce_min reduce_or reduce_prod reduce_sum": Traits(
        fuses_producers=True
    ),
    "cutlass_shortcut optimization_barrier": Traits(is_barrier=True),
}
_TABLE = {name: traits for names, traits in _ROWS.items() for name in names.split()}
_NONE = Traits()


def traits_of(eqn: JaxprEqn) -> Traits:
    return _TABLE.get(eqn.primitive.name, _NONE)
