"""The rows that are a grouped product, with tokens routed to experts at random."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from benchmarks.row import Normal, Program, Row, drawing
from benchmarks.torch_peer import InTorch
from jax_cutlass import ragged_dot

Array = jax.Array


def _arguments(
    experts: int, m: int, n: int, k: int, *more: Normal
) -> Callable[[Array], list[Array]]:
    def draw(key: Array) -> list[Array]:
        first, second = jax.random.split(key)
        x, w, *rest = drawing(Normal((m, k)), Normal((experts, k, n), scale=k**-0.5), *more)(first)
        sizes = jnp.bincount(jax.random.randint(second, (m,), 0, experts), length=experts)
        return [x, w, sizes, *rest]

    return draw


def _masked(x: Array, w: Array, sizes: Array) -> Array:
    """One expert at a time, which takes little memory."""
    owners = jnp.repeat(jnp.arange(len(w)), sizes, total_repeat_length=len(x))[:, None]

    def add(result: Array, expert: Array) -> tuple[Array, None]:
        return jnp.where(owners == expert, x @ w[expert], result), None

    return jax.lax.scan(add, jnp.zeros((len(x), w.shape[2]), x.dtype), jnp.arange(len(w)))[0]


def _in_torch(torch: Any, *arguments: Array) -> Callable[[], Any]:
    x, w, sizes = map(torch.from_dlpack, arguments)
    return functools.partial(torch._grouped_mm, x, w, offs=sizes.cumsum(0, dtype=torch.int32))


def _step(product: Program) -> Program:
    def step(x: Array, w: Array, sizes: Array, cotangent: Array) -> Any:
        result, pull_back = jax.vjp(lambda x, w: product(x, w, sizes), x, w)
        return result, pull_back(cotangent)

    return step


def _dense_step(flags: dict[str, Any], _: Array, w: Array, *__: Array) -> Program:
    """The same arithmetic with one expert."""
    step, first = jax.jit(_step(lambda x, w, _: x @ w), compiler_options=flags), w[0]
    return lambda x, _, *rest: step(x, first, *rest)


def _against_torch(target: float, experts: int, m: int, n: int, k: int) -> Row:
    name = f"{experts} experts {m}x{n}x{k}, against torch._grouped_mm"
    data = _arguments(experts, m, n, k)
    peer = functools.partial(InTorch, _in_torch)
    return Row("grouped", name, target, data, ragged_dot, _masked, peer=peer)


ROWS = [
    _against_torch(1.0, 8, 16384, 4096, 2048),
    _against_torch(1.1, 64, 32768, 1408, 2048),
    Row(
        "experts",
        "8 experts 16384x4096x2048, against lax.ragged_dot",
        1.0,
        _arguments(8, 16384, 4096, 2048),
        ragged_dot,
        jax.lax.ragged_dot,
        _masked,
    ),
    Row(
        "experts",
        "8 experts 16384x4096x2048 and gradients, against dense products",
        0.75,
        _arguments(8, 16384, 4096, 2048, Normal((16384, 4096))),
        _step(ragged_dot),
        _step(_masked),
        peer=_dense_step,
    ),
]
