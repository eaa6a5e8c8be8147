"""Registers a primitive's rules in the tables that JAX does not document."""

from collections.abc import Callable, Sequence
from typing import Any

from jax.extend.core import JaxprEqn, Primitive, set_current_trace
from jax.interpreters import batching, xla
from jax.interpreters import partial_eval as pe


def define_batching(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(axis_data, inputs, axes, **params)` gives the results and their mapped axes."""
    batching.fancy_primitive_batchers[primitive] = rule


def define_dead_code(primitive: Primitive, rule: Callable[[list[bool], JaxprEqn], Any]) -> None:
    """`rule(used_results, eqn)` gives the used inputs, and the pruned equation or None."""
    # JAX 0.12 passes the live inputs before the equation.
    pe.dce_rules[primitive] = lambda used, *rest: rule(used, rest[-1])


def define_dead_code_as(primitive: Primitive, model: Primitive) -> None:
    """For a primitive that has the inputs, the results and the parameters of another."""

    def rule(*arguments: Any) -> Any:
        prune: Any = pe.dce_rules[model]
        used, eqn = prune(*arguments[:-1], arguments[-1].replace(primitive=model))
        return used, eqn and eqn.replace(primitive=primitive)

    pe.dce_rules[primitive] = rule


def define_checkpointing(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(policy, unknown_inputs, available_inputs, eqn)` splits an equation between passes."""
    pe.partial_eval_jaxpr_custom_rules[primitive] = rule


def define_partial_evaluation(primitive: Primitive, rule: Callable[..., Any]) -> None:
    """`rule(bind, inputs, is_unknown, **params)` gives the results.

    `bind(inputs, **params)` runs the primitive now if all inputs are known, and else stages it.
    """

    def adapted(trace: Any, *tracers: Any, **params: Any) -> Any:
        def bind(inputs: Sequence[Any], **params: Any) -> Any:
            return trace.default_process_primitive(primitive, inputs, params)

        # JAX calls this under the enclosing trace, which could not take the rule's own operations.
        with set_current_trace(trace):
            return rule(bind, tracers, [not tracer.is_known() for tracer in tracers], **params)

    pe.custom_partial_eval_rules[primitive] = adapted


def apply_eagerly(primitive: Primitive, *inputs: Any, **params: Any) -> Any:
    """Compiles one call by itself, or finds it in JAX's cache, and runs it."""
    return xla.apply_primitive(primitive, *inputs, **params)
