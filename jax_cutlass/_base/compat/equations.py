"""Reads and rebuilds jaxprs, and knows the parameters of JAX's own primitives."""

import contextlib
import functools
import os
from collections.abc import Callable, Container, Iterator, Sequence
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

import jax
from jax.extend import linear_util, source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Var, take_current_trace
from jax.interpreters import partial_eval as pe

# Calls that mean only what their bodies do, and the parameter that holds the body.
_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}
# Functions with their own derivatives. JAX 0.12 defines ldexp and frexp as the last kind.
_CUSTOM_CALLS = ("custom_jvp_call", "custom_vjp_call", "call_hi_primitive")
# The parameters that hold ordinary programs. Those of others, as of pallas_call, do not.
_BODIES = {name: (parameter,) for name, parameter in _CALLS.items()} | {
    "scan": ("jaxpr",),
    "while": ("cond_jaxpr", "body_jaxpr"),
    "cond": ("branches",),
    "shard_map": ("jaxpr",),
    "custom_jvp_call": ("call_jaxpr",),
    "custom_vjp_call": ("call_jaxpr",),
}


def open_jaxpr(jaxpr: Any) -> Any:
    """The Jaxpr inside a ClosedJaxpr. From JAX 0.11 on, the two are one class."""
    return getattr(jaxpr, "jaxpr", jaxpr)


def constants_of(jaxpr: Any) -> dict[Var, Any]:
    return dict(zip(open_jaxpr(jaxpr).constvars, getattr(jaxpr, "consts", ()), strict=True))


def replace_equations(jaxpr: Any, equations: Sequence[JaxprEqn], outputs: Sequence[Any]) -> Any:
    inner = open_jaxpr(jaxpr)
    new = inner.replace(eqns=list(equations), outvars=list(outputs), debug_info=inner.debug_info)
    return new if inner is jaxpr else jaxpr.replace(jaxpr=new)


def with_constants_as_inputs(jaxpr: Any) -> Any:
    """A closed jaxpr whose first inputs are this one's constants."""
    inner = open_jaxpr(jaxpr)
    inputs, info = [*inner.constvars, *inner.invars], inner.debug_info.with_unknown_names()
    return ClosedJaxpr(Jaxpr((), inputs, inner.outvars, inner.eqns, inner.effects, info), ())


def without_dead_code(jaxpr: Any) -> Any:
    """As `jit` prunes it before lowering, with unused results dropped inside calls too."""
    inner = open_jaxpr(jaxpr)
    return pe.dce_jaxpr(inner, [True] * len(inner.outvars))[0]


@contextlib.contextmanager
def as_part_of(eqn: JaxprEqn) -> Iterator[None]:
    """Gives new equations this one's line, scopes and context."""
    source = eqn.source_info
    names = source_info_util.current_name_stack() + source.name_stack
    with source_info_util.user_context(source.traceback, name_stack=names), eqn.ctx.manager:
        yield


def bind(eqn: JaxprEqn, arguments: Sequence[Any]) -> list[Any]:
    with as_part_of(eqn):
        results = eqn.primitive.bind(*arguments, **eqn.primitive.get_bind_params(eqn.params))
    return list(results) if eqn.primitive.multiple_results else [results]


def current_mesh_of(eqn: JaxprEqn) -> jax.sharding.AbstractMesh:
    """The mesh that was set when the equation was traced."""
    with eqn.ctx.manager:
        return jax.sharding.get_abstract_mesh()


def is_on_host(eqn: JaxprEqn) -> bool:
    """Whether it is under `compute_on("device_host")`."""
    return _is_host_context(eqn.ctx)


@functools.lru_cache(maxsize=64)
def _is_host_context(context: Any) -> bool:
    # From JAX 0.12 a context has no attribute for its `compute_on`.
    return "device_host" in repr(context)


def was_differentiated(eqn: JaxprEqn) -> bool:
    """Whether `jvp` or `grad` produced this equation."""
    return "jvp(" in str(eqn.source_info.name_stack)


def constrained_sharding(eqn: JaxprEqn) -> Any:
    """The NamedSharding of a `with_sharding_constraint` that asks for no layout or other memory."""
    if eqn.primitive.name != "sharding_constraint" or eqn.params["layout"] is not None:
        return None
    sharding = eqn.params["sharding"]
    is_named = isinstance(sharding, jax.sharding.NamedSharding)
    return sharding if is_named and sharding.memory_kind in (None, "device") else None


def call_body(eqn: JaxprEqn) -> Any:
    """The jaxpr of a `jit`, a `checkpoint` or a closed call. None for any other equation."""
    return eqn.params[_CALLS[eqn.primitive.name]] if eqn.primitive.name in _CALLS else None


def default_branch(eqn: JaxprEqn) -> Any:
    """The jaxpr that a `lax.platform_dependent` runs outside Pallas, if it has only one. Or None.

    It takes the equation's inputs but the first.
    """
    platforms = eqn.params.get("branches_platforms") if eqn.primitive.name == "cond" else None
    return eqn.params["branches"][1] if platforms == (("mosaic",), None) else None


def is_own_softmax(eqn: JaxprEqn) -> bool:
    """Whether it is JAX's `logsumexp` or `softmax` with a rule, as they have from JAX 0.12 on.

    Those rules give the derivatives of the bodies, which are the same for any shift.
    """
    if eqn.primitive.name != "custom_jvp_call":
        return False
    info = open_jaxpr(eqn.params["call_jaxpr"]).debug_info
    is_own = f"{os.sep}jax{os.sep}_src{os.sep}" in info.func_src_info
    return is_own and info.func_name in ("_logsumexp_impl", "_softmax")


def is_custom_call(eqn: JaxprEqn) -> bool:
    """Whether it calls a function that has its own derivative."""
    return eqn.primitive.name in _CUSTOM_CALLS


def custom_body(eqn: JaxprEqn) -> Any:
    """The jaxpr of a function that has its own derivative. None for any other equation."""
    if eqn.primitive.name not in _CUSTOM_CALLS:
        return None
    if "call_jaxpr" in eqn.params:
        return eqn.params["call_jaxpr"]
    primitive = eqn.params["_prim"]
    arguments = primitive.in_tree.unflatten(atom.aval for atom in eqn.invars)
    return jax.make_jaxpr(primitive.expand)(*arguments)


def is_recomputation(eqn: JaxprEqn) -> bool:
    """Whether it is the part of a `checkpoint` that runs in the backward pass."""
    return eqn.primitive.name == "remat2" and bool(eqn.params["differentiated"])


def awaits_policy(eqn: JaxprEqn) -> bool:
    """Whether it is a `checkpoint` whose policy has yet to choose what is saved."""
    is_ahead = eqn.primitive.name == "remat2" and not is_recomputation(eqn)
    return is_ahead and eqn.params["policy"] is not None


def outside_its_barrier(eqn: JaxprEqn, inputs: Container[Var]) -> JaxprEqn:
    """A recomputation that reads these inputs directly, and not through an optimization barrier."""
    flags = eqn.params["prevent_cse"]
    flags = [flags] * len(eqn.invars) if isinstance(flags, bool) else flags
    pairs = zip(eqn.invars, flags, strict=True)
    kept = tuple(flag and not (isinstance(atom, Var) and atom in inputs) for atom, flag in pairs)
    return eqn.replace(params=eqn.params | {"prevent_cse": any(kept) and kept})


def body_that_xla_inlines(eqn: JaxprEqn) -> Any:
    """The jaxpr of a call across whose edge XLA fuses, or None."""
    if is_recomputation(eqn) and eqn.params["prevent_cse"]:
        return None
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return eqn.params["call_jaxpr"]
    return eqn.params["jaxpr"] if eqn.primitive.name in ("jit", "remat2") else None


def body_of_plain_call(eqn: JaxprEqn) -> Any:
    """The jaxpr of a call that asks nothing of the compiler or of differentiation, or None."""
    params = eqn.params
    if eqn.primitive.name == "jit":
        shardings = (*params["in_shardings"], *params["out_shardings"])
        is_plain = not (
            any(isinstance(sharding, jax.sharding.Sharding) for sharding in shardings)
            or any(layout is not None for layout in (*params["in_layouts"], *params["out_layouts"]))
            or params["compiler_options_kvs"]
            or any(params["donated_invars"])
            or getattr(params["inline"], "name", "") == "XLA_LATE"
        )
    else:
        # Differentiation has already decided what this one saves, and it asks for no barrier.
        is_plain = is_recomputation(eqn) and params["prevent_cse"] is False
    if not is_plain or is_on_host(eqn):
        return None
    body, metadata = open_jaxpr(params["jaxpr"]), eqn.ctx.xla_metadata or {}
    # Metadata that is on every equation inside says nothing more on the call.
    if metadata and ("inlineable" in metadata or any(own.ctx != eqn.ctx for own in body.eqns)):
        return None
    if not any(any(own.params.get("donated_invars", ())) for own in body.eqns):
        return params["jaxpr"]
    return replace_equations(params["jaxpr"], list(map(_without_donation, body.eqns)), body.outvars)


def _without_donation(eqn: JaxprEqn) -> JaxprEqn:
    """JAX ignores the donations of a `jit` inside another."""
    if "donated_invars" not in eqn.params:
        return eqn
    return eqn.replace(params=eqn.params | {"donated_invars": (False,) * len(eqn.invars)})


def map_bodies(eqn: JaxprEqn, function: Callable[[Any], Any]) -> JaxprEqn:
    """Replaces each jaxpr inside a loop, a branch or a call."""
    if eqn.primitive.name not in _BODIES:
        return eqn
    params = dict(eqn.params)
    for name in _BODIES[eqn.primitive.name]:
        is_several = isinstance(params[name], tuple)
        params[name] = tuple(map(function, params[name])) if is_several else function(params[name])
    return eqn.replace(params=params)


def wrap_backward(eqn: JaxprEqn, wrap: Callable[[Any], Any]) -> JaxprEqn:
    """Decorates the backward function of a `custom_vjp` call. Any other equation stays as it is."""
    if eqn.primitive.name != "custom_vjp_call":
        return eqn
    backward = eqn.params["bwd"]
    wrapped = linear_util.wrap_init(wrap(backward.call_wrapped), debug_info=backward.debug_info)
    return eqn.replace(params=eqn.params | {"bwd": wrapped})


def make_jaxpr_strictly(function: Callable[..., Any], *arguments: Any) -> Any:
    """`jax.make_jaxpr`, except that any later use of one of its tracers fails at once.

    JAX itself notices only when an enclosing `jit` runs, far from the cause.
    """
    traces = []

    @functools.wraps(function)
    def noting_its_trace(*tracers: Any) -> Any:
        with take_current_trace() as trace:
            traces.append(trace)
        return function(*tracers)

    jaxpr = jax.make_jaxpr(noting_its_trace)(*arguments)
    jax.core.Trace.invalidate(traces[0])
    return jaxpr


def checking_varying_axes() -> AbstractContextManager[Any]:
    """Traces as the body of a `shard_map` does, which casts constants to vary where they must."""
    states: Any = vars(jax.config)["_value_holders"]
    return states["check_vma"](True)


def hide_from_source_lines(folder: Path) -> None:
    """Makes JAX skip this folder's frames when it names the line that an equation came from."""
    source_info_util.register_exclusion(f"{folder}{os.sep}")
