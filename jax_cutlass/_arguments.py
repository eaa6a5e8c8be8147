"""Checks the arguments of `cutlass_gemm`, and labels the axes of its operands."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass._base.dtypes import EPILOGUE_DTYPES, DType
from jax_cutlass._base.labels import Axes
from jax_cutlass._kernels.config import GemmConfig

_ACTIVATIONS = """
    celu elu gelu hard_sigmoid hard_silu hard_swish hard_tanh identity leaky_relu log1mexp
    log_sigmoid mish relu relu6 selu sigmoid silu soft_sign softplus sparse_plus sparse_sigmoid
    squareplus swish tanh
"""
ACTIVATIONS = tuple(_ACTIVATIONS.split())
_SIZE_LIMIT = 2**31


def as_array(name: str, value: Any) -> jax.Array:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | int | float | complex) and not (
        hasattr(value, "__jax_array__") or hasattr(value, "__array__")
    ):
        raise TypeError(f"{name} is a {type(value).__name__}, but must be an array or a number.")
    try:
        array = jnp.asarray(value)
    except (TypeError, OverflowError) as error:
        raise TypeError(f"{name} cannot be used as a JAX array: {error}") from None
    if not jnp.issubdtype(array.dtype, jnp.number) and array.dtype != jnp.bool_:
        raise TypeError(f"{name} is {array.dtype}, but must hold numbers.")
    return array


def as_flags(**flags: Any) -> list[bool]:
    for name, value in flags.items():
        if not isinstance(value, int | np.bool_ | np.integer):
            raise TypeError(f"{name} is {value!r}, but must be True or False, and not traced.")
    return list(map(bool, flags.values()))


def as_terms(shape: tuple[Any, ...], **terms: Any) -> dict[str, jax.Array]:
    """Those of alpha, beta, c and bias that are given."""
    if terms["beta"] is not None and terms["c"] is None:
        raise ValueError("beta is given without c, which it multiplies. Pass c, or leave beta out.")
    arrays = {
        name: _as_term(name, value, shape if name in ("c", "bias") else None)
        for name, value in terms.items()
        if value is not None
    }
    if isinstance(terms["beta"], int | float | np.generic | np.ndarray) and terms["beta"] == 0:
        # Nothing reads c, but its dtype still counts.
        arrays["c"] = jnp.zeros((), arrays["c"].dtype)
    return arrays


def _as_term(name: str, value: Any, shape: tuple[Any, ...] | None) -> jax.Array:
    """A real scalar or, given the product's shape, an array that broadcasts to it."""
    array = as_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} is {array.dtype}, but must be real.")
    if shape is None:
        if array.ndim:
            raise ValueError(
                f"{name} has shape {array.shape}, but must be a scalar. To scale rows or columns, "
                "pass epilogue=lambda z: z * scales."
            )
        return array
    aligned = zip(reversed(array.shape), reversed(shape), strict=False)
    if array.ndim > len(shape) or any(own not in (1, size) for own, size in aligned):
        per_row = len(shape) > 1 and array.shape == shape[-2:-1]
        raise ValueError(
            f"{name} has shape {array.shape}, which does not broadcast to the result's {shape}."
            + (f" For one value a row, pass {name}[:, None]." if per_row else "")
        )
    return array


def as_dtype(value: Any) -> DType:
    try:
        dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(value))
    except TypeError:
        dtype = None
    if dtype not in EPILOGUE_DTYPES:
        names = ", ".join(sorted(map(str, EPILOGUE_DTYPES)))
        raise TypeError(f"out_dtype is {value!r}, but must be one of {names}.")
    return np.dtype(dtype)


def as_config(config: Any) -> GemmConfig:
    if not isinstance(config, GemmConfig | None):
        raise TypeError(f"config is {config!r}, but must be a jax_cutlass.GemmConfig.")
    return config or GemmConfig()


def check_single(results: Any, shape: tuple[Any, ...], **options: Any) -> None:
    """Refuses these options unless the results are one array of the product's shape."""
    single = isinstance(results, jax.ShapeDtypeStruct) and results.shape == shape
    for name, value in options.items():
        if value is not None and not single:
            raise ValueError(
                f"{name} needs a single unreduced result of shape {shape}, but the epilogue "
                f"returns {jax.tree.map(lambda leaf: leaf.shape, results)}. Cast or rearrange "
                "its results inside the epilogue."
            )


def as_function(activation: Any, epilogue: Any) -> Callable[..., Any]:
    """The activation and then the epilogue, as one function of the products."""
    if epilogue is not None and not callable(epilogue):
        raise TypeError(f"epilogue is {epilogue!r}, but must be a function of the product.")
    activate = _as_activation(activation)

    def finish(*products: jax.Array) -> Any:
        products = products if activate is None else (activate(*products),)
        results = products[0] if epilogue is None else epilogue(*products)
        if results is None:
            name = "activation" if epilogue is None else "epilogue"
            raise TypeError(f"{name} returns None, but must return an array or a pytree of them.")
        return results

    return finish


def _as_activation(activation: Any) -> Callable[[jax.Array], jax.Array] | None:
    if activation is None or callable(activation):
        return activation
    if not isinstance(activation, str):
        raise TypeError(f"activation is {activation!r}, but must be a name or a function.")
    if activation not in ACTIVATIONS:
        raise ValueError(
            f"activation is {activation!r}. Use a function, or the name of an elementwise one in "
            f"jax.nn: {', '.join(ACTIVATIONS)}."
        )
    return getattr(jax.nn, activation)


@dataclass(frozen=True)
class Matmul:
    """The axes of `jnp.matmul`, with labels. The product's are its positions in `shape`."""

    a: Axes
    b: Axes
    shape: tuple[Any, ...]


def label_matmul(
    a: tuple[Any, ...], b: tuple[Any, ...], transpose_a: bool, transpose_b: bool
) -> Matmul:
    for name, shape in [("a", a), ("b", b)]:
        if not shape:
            raise ValueError(f"{name} is a scalar, but must have at least one axis.")
        if any(isinstance(size, int) and size >= _SIZE_LIMIT for size in shape[-2:]):
            raise ValueError(f"{name} has shape {shape}, but M, N and K must be below 2^31.")
    described = (
        f"a has shape {a}{', transposed,' * transpose_a} and "
        f"b has shape {b}{', transposed' * transpose_b}"
    )
    *m, k = a[-2:][:: -1 if transpose_a else 1]
    k_of_b, *n = b[-2:][:: -1 if transpose_b else 1]
    if k != k_of_b:
        raise ValueError(f"{described}, so K is both {k} and {k_of_b}. They must be equal.")
    try:
        batch = jnp.broadcast_shapes(a[:-2], b[:-2])
    except (ValueError, TypeError):
        raise ValueError(f"{described}, and their batch axes do not broadcast.") from None

    shape = (*batch, *m, *n)
    contracted = len(shape)

    def labelled(own: tuple[Any, ...], matrix: list[int], transposed: bool) -> Axes:
        labels = [
            *range(len(batch) - len(own[:-2]), len(batch)),
            *matrix[:: -1 if transposed else 1],
        ]
        return tuple(None if size == 1 else label for label, size in zip(labels, own, strict=True))

    return Matmul(
        labelled(a, [len(batch)] * len(m) + [contracted], transpose_a),
        labelled(b, [contracted] + [len(shape) - 1] * len(n), transpose_b),
        shape,
    )
