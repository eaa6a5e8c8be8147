"""`cutlass_gemm`: a matrix product and whatever follows it, as one kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
from jax.extend.core import Var
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._arguments import (
    Matmul,
    as_config,
    as_dtype,
    as_flags,
    as_function,
    as_terms,
    check_single,
    label_matmul,
)
from jax_cutlass._base.dtypes import DType, accumulator_for, product_dtype
from jax_cutlass._base.inlining import FlatJaxpr
from jax_cutlass._base.labels import Axes, labels_of, own_axes, spread
from jax_cutlass._base.placement import conform
from jax_cutlass._base.precision import is_precise, may_use_tf32, operand_dtypes
from jax_cutlass._epilogue.capture import CapturedEpilogue, run_epilogue
from jax_cutlass._epilogue.errors import EpilogueError
from jax_cutlass._epilogue.program import casts
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.trace import trace_epilogue
from jax_cutlass._factors import FactorLike, as_factor, as_matrices, as_multiplied, sides_of
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._layouts import (
    ColumnMajor,
    ColumnMajorInterleaved,
    rearrange,
    stored_result,
    stored_shape,
)
from jax_cutlass._primitive.chains.checks import check_first_product
from jax_cutlass._primitive.chains.entry import ChainedEpilogue
from jax_cutlass._primitive.chains.spec import ChainSpec
from jax_cutlass._primitive.core import product_type
from jax_cutlass._primitive.entry import enter
from jax_cutlass._primitive.gemm_spec import GemmSpec


def cutlass_gemm(
    a: FactorLike,
    b: FactorLike | tuple[FactorLike, FactorLike],
    c: ArrayLike | None = None,
    *,
    alpha: ArrayLike | None = None,
    beta: ArrayLike | None = None,
    bias: ArrayLike | None = None,
    activation: str | Callable[[jax.Array], jax.Array] | None = None,
    epilogue: Callable[..., Any] | None = None,
    transpose_a: bool = False,
    transpose_b: bool = False,
    precision: jax.lax.PrecisionLike = None,
    out_dtype: DTypeLike | None = None,
    out_layout: ColumnMajor | ColumnMajorInterleaved | None = None,
    config: GemmConfig | None = None,
) -> Any:
    """Computes `epilogue(activation(alpha * (a @ b) + beta * c + bias))` in one kernel.

    Terms that are not given are left out. It works under `jit`, `vmap` and `grad`.

        y = cutlass_gemm(x, w, epilogue=lambda z: jax.nn.gelu(z + b) + residual)

    Args:
        a: `[..., M, K]` or `[K]`, as in `jnp.matmul`. Any factor may be a `QuantizedArray`.
        b: `[..., K, N]` or `[K]`. A pair of one shape and dtype gives `epilogue` two products.
        c: Broadcasts against the product.
        alpha: A scalar that multiplies the product.
        beta: A scalar that multiplies `c`. If it is 0, NaN in `c` does not reach the result.
        bias: Broadcasts against the product.
        activation: The name of an elementwise function in `jax.nn`, or a function.
        epilogue: A JAX function of the whole product, which it sees in the accumulator's dtype. It
            may close over arrays, reshape or slice the product, return a pytree, pick one element
            of each row, and end in `sum`, `mean`, `max`, `min`, `logsumexp`, `argmax` or `argmin`.
            It may also multiply the product by a second matrix, as in `softmax(z) @ v`.
        transpose_a: Swaps the last two axes of `a`. 16-bit operands are read as they lie.
        transpose_b: The same for `b`.
        precision: As in `jnp.matmul`. float32 uses TF32 unless this is "highest".
        out_dtype: Casts a single unreduced result.
        out_layout: How a single unreduced matrix result is stored. Row-major by default.
        config: Overrides the choice of kernel.

    Returns:
        What `epilogue` returns, in the dtypes that plain JAX would give.

    Raises:
        EpilogueError: The epilogue cannot be fused.
    """
    a = as_factor("a", a)
    matrices = as_matrices(b, epilogue, c=c, bias=bias, activation=activation)
    transposes = as_flags(transpose_a=transpose_a, transpose_b=transpose_b)
    matmul = label_matmul(a.shape, matrices[0].shape, *transposes)
    terms = as_terms(matmul.shape, alpha=alpha, beta=beta, c=c, bias=bias)
    finish = as_function(activation, epilogue)
    shape_in_memory = stored_shape(matmul.shape, out_layout, min(a.ndim, matrices[0].ndim))
    dtypes = operand_dtypes(*as_multiplied(a, matrices))
    accumulator = accumulator_for(*dtypes)

    axes = own_axes(matmul.shape)
    left, right = sides_of(a, matrices, dtypes, (matmul.a, matmul.b), k=(len(matmul.shape),))
    bare, factors = GemmSpec(
        a=left.labels,
        b=right.labels,
        space=labels_of(axes),
        program=casts(accumulator, [accumulator]),
        results=(Result(labels_of(axes)),),
        products=len(matrices),
        allows_tf32=may_use_tf32(precision, *dtypes),
        is_precise=is_precise(precision),
        config=as_config(config),
        scalings=(left.scaling, right.scaling),
    ).on_factors([*left.factors, *right.factors], ())
    products = [product_type(bare, factors, axes)] * len(matrices)
    traced = trace_epilogue(finish, products, terms, product_dtype(*dtypes))
    check_single(traced.shapes, matmul.shape, out_dtype=out_dtype, out_layout=out_layout)
    result_dtypes = traced.dtypes if out_dtype is None else [as_dtype(out_dtype)]
    laid_out = False

    def kernel(fused: CapturedEpilogue) -> Sequence[jax.Array]:
        nonlocal laid_out
        spec = replace(
            bare,
            program=fused.program,
            operands=fused.operand_labels,
            nominal_dtype=traced.nominal_dtype(product_dtype(*dtypes), result_dtypes),
        )
        is_whole = fused.results == bare.results and [own for own, _ in fused.types] == [axes]
        is_matrix = is_whole and None not in axes[-2:]
        if out_layout is not None and is_matrix:
            laid_out = True
            spec = replace(spec, results=(stored_result(axes, matmul.shape, out_layout),))
        else:
            spec = replace(spec, results=fused.results)
        return enter(spec, factors, fused)

    def chained(flat: FlatJaxpr, products: dict[Var, Axes], values: dict[Var, Any]) -> list[Any]:
        if matrices[0].ndim == 1:
            raise EpilogueError(
                "epilogue cannot end in a second product, as b is a vector and so the first "
                "product has no N to sum over. Pass the vector as a, and the matrix as b."
            )
        first, arrays = _first_products(bare, factors, matmul, min(2, a.ndim), dtypes)
        return ChainedEpilogue(first, arrays, flat, products, traced.plain, kernel).run(
            values, result_dtypes
        )

    arguments = jax.tree.leaves(terms)
    outputs = run_epilogue(traced.jaxpr, axes, arguments, result_dtypes, kernel, chained)
    if out_layout is None:
        placed = map(conform, outputs, traced.jaxpr.out_avals)
        return jax.tree.unflatten(jax.tree.structure(traced.shapes), placed)
    (output,) = outputs
    return output.reshape(shape_in_memory) if laid_out else rearrange(output, out_layout)


def _first_products(
    bare: GemmSpec, factors: Sequence[jax.Array], matmul: Matmul, rank: int, dtypes: Sequence[DType]
) -> tuple[ChainSpec, list[jax.Array]]:
    """Returns a chain of just the first products, and its inputs. `rank` is 1 if A is a vector.

    A chain has labels for M, N and K even where those have the size 1.
    """
    column = len(matmul.shape) - 1
    row, depth = column - 1 if rank == 2 else column + 2, column + 1
    k = dict(zip(bare.a, factors[0].shape, strict=True)).get(depth, 1)
    check_first_product(dtypes, k, is_quantized=any(bare.scalings), is_highest=not bare.allows_tf32)
    inputs, arrays = [], []
    for factor, own, side in [
        (factors[0], bare.a, row),
        *((x, bare.b, column) for x in factors[1:]),
    ]:
        inputs.append((*own, *(label for label in (side, depth) if label not in own)))
        arrays.append(factor if inputs[-1] == own else spread(factor, own, inputs[-1]))
    return ChainSpec(
        inputs=tuple(inputs),
        space=(*(label for label in bare.space if label not in (row, column)), row, column),
        row=row,
        column=column,
        products=tuple(((0, place),) for place in range(1, len(factors))),
        program=bare.program,
        sums=(),
        config=bare.config,
    ), arrays
