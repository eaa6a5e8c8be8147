"""A decoder's training step in plain JAX, for each of the usual ways to shard it."""

import functools
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax import lax
from jax.sharding import PartitionSpec, get_abstract_mesh

from benchmarks.programs.decoder import rms_norm

Array = jax.Array
Parameters = dict[str, Any]

OPTIMIZER = optax.adamw(1e-3)
# Each token goes to this many experts, and each expert has room for an even share of the tokens.
_CHOICES = 2


@dataclass(frozen=True)
class Sizes:
    width: int
    hidden: int
    heads: int
    vocabulary: int
    layers: int
    experts: int
    # Of the whole batch.
    sequences: int
    length: int


@dataclass(frozen=True)
class Layout:
    """Names the mesh axis that divides each kind of axis, or None."""

    name: str
    mesh: Mapping[str, int]
    # The weights' axis of the model's width, which FSDP shards and gathers for each product.
    weights: str | None = None
    # Heads, hidden units and the vocabulary, and between layers the sequence.
    tensor: str | None = None
    experts: str | None = None
    # Over Auto axes, whether the model constrains its activations or leaves them to XLA.
    has_constraints: bool = True

    def place(self, array: Array, *axes: str | None) -> Array:
        """Shards an activation, whose first axis is the batch."""
        spec = PartitionSpec("data", *axes)
        if get_abstract_mesh().explicit_axes:
            return jax.sharding.reshard(array, spec)
        return lax.with_sharding_constraint(array, spec) if self.has_constraints else array

    def project(self, equation: str, x: Array, w: Array, *axes: str | None) -> Array:
        spec = PartitionSpec("data", *axes) if get_abstract_mesh().explicit_axes else None
        return self.place(jnp.einsum(equation, x, w.astype(x.dtype), out_sharding=spec), *axes)


LAYOUTS = [
    Layout("data parallel", {"data": 8}),
    Layout("FSDP", {"data": 8}, weights="data"),
    Layout("FSDP with no constraints", {"data": 8}, weights="data", has_constraints=False),
    Layout("FSDP, tensor and sequence", {"data": 2, "model": 4}, weights="data", tensor="model"),
    Layout("experts in parallel", {"data": 8}, experts="data"),
]


def parameter_types(sizes: Sizes, layout: Layout, mesh: Any) -> Parameters:
    """Returns float32 parameters as shapes with shardings."""

    def array(*axes: tuple[int, str | None]) -> jax.ShapeDtypeStruct:
        shape, spec = zip(*axes, strict=True)
        sharding = jax.NamedSharding(mesh, PartitionSpec(*spec))
        return jax.ShapeDtypeStruct(shape, jnp.float32, sharding=sharding)

    stack, gain = (sizes.layers, None), (sizes.width, None)
    width, hidden = (sizes.width, layout.weights), (sizes.hidden, layout.tensor)
    heads = (sizes.heads, layout.tensor), (sizes.width // sizes.heads, None)
    words = sizes.vocabulary, layout.tensor
    mlps = (stack, (sizes.experts, layout.experts)) if layout.experts else (stack,)
    layers = {
        **{name: array(stack, width, *heads) for name in ("query", "key", "value")},
        **{name: array(stack, gain) for name in ("attention_gain", "mlp_gain")},
        **{name: array(*mlps, width, hidden) for name in ("gate", "up")},
        "out": array(stack, *heads, width),
        "down": array(*mlps, hidden, width),
    }
    if layout.experts:
        layers["router"] = array(stack, gain, (sizes.experts, None))
    return {"embedding": array(words, width), "layers": layers, "output": array(width, words)}


def _experts(axis: str, x: Array, router: Array, *matrices: Array) -> Array:
    """Runs on one device, which sends each expert the tokens that score highest for it."""
    tokens = x.reshape(-1, x.shape[-1])
    scores = jax.nn.softmax(tokens.astype(jnp.float32) @ router)
    weights, chosen = lax.top_k(scores.T, _CHOICES * len(tokens) // router.shape[1])
    gate, up, down = (matrix.astype(x.dtype) for matrix in matrices)
    received = lax.all_to_all(tokens[chosen], axis, 0, 1, tiled=True)
    outputs = (jax.nn.silu(received @ gate) * (received @ up)) @ down
    returned = lax.all_to_all(outputs, axis, 1, 0, tiled=True) * weights[..., None].astype(x.dtype)
    return jnp.zeros_like(tokens).at[chosen].add(returned).reshape(x.shape)


def _layer(layout: Layout, x: Array, w: Parameters) -> tuple[Array, None]:
    tensor = layout.tensor
    normed = layout.place(rms_norm(x, w["attention_gain"].astype(x.dtype)))
    q, k, v = (
        layout.project("btd,dhk->bthk", normed, w[name], None, tensor)
        for name in ("query", "key", "value")
    )
    heads = PartitionSpec("data", None, tensor)
    attend = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    mixed = jax.shard_map(attend, in_specs=heads, out_specs=heads)(q, k, v)
    x += layout.project("bthk,hkd->btd", mixed, w["out"], tensor)

    normed = layout.place(rms_norm(x, w["mlp_gain"].astype(x.dtype)))
    if layout.experts:
        rows, by_expert = PartitionSpec("data"), PartitionSpec(layout.experts)
        experts = jax.shard_map(
            functools.partial(_experts, layout.experts),
            in_specs=(rows, PartitionSpec(), by_expert, by_expert, by_expert),
            out_specs=rows,
        )
        return x + experts(normed, w["router"], w["gate"], w["up"], w["down"]), None
    gate, up = (layout.project("btd,dh->bth", normed, w[x], None, tensor) for x in ("gate", "up"))
    hidden = layout.place(jax.nn.silu(gate) * up, None, tensor)
    return x + layout.project("bth,hd->btd", hidden, w["down"], tensor), None


def loss(
    layout: Layout, parameters: Parameters, tokens: Array, labels: Array, dtype: Any = jnp.bfloat16
) -> Array:
    rows = PartitionSpec("data") if get_abstract_mesh().explicit_axes else None
    x = parameters["embedding"].astype(dtype).at[tokens].get(out_sharding=rows)
    layer = jax.checkpoint(functools.partial(_layer, layout))
    x, _ = lax.scan(layer, layout.place(x, layout.tensor), parameters["layers"])
    logits = layout.project(
        "btd,dv->btv", layout.place(x), parameters["output"], None, layout.tensor
    )
    logits = logits.astype(jnp.float32)
    if layout.tensor is None:
        return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()
    # A mask picks from a sharded vocabulary with no gather.
    is_label = labels[..., None] == jnp.arange(logits.shape[-1])
    picked = jnp.where(layout.place(is_label, None, layout.tensor), logits, 0).sum(-1)
    return (jax.nn.logsumexp(logits, -1) - picked).mean()


def training_step(layout: Layout) -> Callable[..., Any]:
    """Returns a function from `(parameters, state), tokens, labels` to a new pair and the loss."""

    def step(training: Any, tokens: Array, labels: Array) -> tuple[Any, Array]:
        parameters, state = training
        value, gradients = jax.value_and_grad(loss, 1)(layout, parameters, tokens, labels)
        updates, state = OPTIMIZER.update(gradients, state, parameters)
        return (optax.apply_updates(parameters, updates), state), value

    return step


def argument_types(sizes: Sizes, layout: Layout, mesh: Any) -> tuple[Any, Any, Any]:
    def placed(shape: tuple[int, ...], *axes: str) -> jax.ShapeDtypeStruct:
        sharding = jax.NamedSharding(mesh, PartitionSpec(*axes))
        return jax.ShapeDtypeStruct(shape, jnp.int32, sharding=sharding)

    parameters, tokens = parameter_types(sizes, layout, mesh), (sizes.sequences, sizes.length)
    state = optax.tree_utils.tree_map_params(
        OPTIMIZER,
        lambda _, parameter: parameter,
        jax.eval_shape(OPTIMIZER.init, parameters),
        parameters,
        transform_non_params=lambda count: placed(count.shape),
    )
    return (parameters, state), placed(tokens, "data"), placed(tokens, "data")
