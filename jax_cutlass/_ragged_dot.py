"""`ragged_dot`: a grouped product and whatever follows it, as one kernel."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jax_cutlass._arguments import as_array, as_config, as_function, check_single
from jax_cutlass._base.dtypes import (
    EPILOGUE_DTYPES,
    FLOAT32,
    DType,
    accumulator_for,
    is_float,
    product_dtype,
)
from jax_cutlass._base.labels import drop_unit_axes, labels_of, own_axes
from jax_cutlass._base.placement import conform, resharded
from jax_cutlass._base.precision import is_precise, lax_operand_dtypes, may_use_tf32, operand_dtypes
from jax_cutlass._epilogue.capture import CapturedEpilogue, run_epilogue
from jax_cutlass._epilogue.program import Builder, Node, Program, casts
from jax_cutlass._epilogue.results import Result
from jax_cutlass._epilogue.trace import trace_epilogue
from jax_cutlass._factors import FactorLike, as_factor, as_matrices, as_multiplied, sides_of
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._primitive.core import product_type
from jax_cutlass._primitive.entry import enter
from jax_cutlass._primitive.gemm_spec import GemmSpec, Ragged
from jax_cutlass._primitive.notes import LeftToXla, scope_for
from jax_cutlass._primitive.sharding.assignment import axes_by_label

_M, _N, _K, _GROUPS = range(4)


def ragged_dot(
    lhs: FactorLike,
    rhs: FactorLike | tuple[FactorLike, FactorLike],
    group_sizes: ArrayLike,
    precision: lax.PrecisionLike = None,
    preferred_element_type: DTypeLike | None = None,
    group_offset: jax.Array | None = None,
    out_sharding: jax.NamedSharding | jax.P | None = None,
    *,
    bias: ArrayLike | None = None,
    epilogue: Callable[..., Any] | None = None,
    per_group: Any = None,
    config: GemmConfig | None = None,
    **options: Any,
) -> Any:
    """Multiplies each group of rows by its own matrix, as `jax.lax.ragged_dot` does.

    It returns `epilogue(product + bias)`, and works under `jit`, `vmap` and `grad`.

        h = ragged_dot(x, (gate, up), sizes, epilogue=lambda g, u: jax.nn.silu(g) * u)

    Args:
        lhs: `[M, K]`, with each group's rows next to each other. Any factor may be a
            `QuantizedArray`.
        rhs: `[groups, K, N]`. A pair of one shape and dtype gives `epilogue` two products.
        group_sizes: `[groups]` integers, which stay on the device. Negative sizes count as zero,
            and groups are clipped at M. Beyond the last group the product and the bias are zero.
        precision: As in `cutlass_gemm`.
        preferred_element_type: The product's dtype.
        group_offset: No kernel takes this, so a call that has it is left to `lax`.
        out_sharding: How a single result of shape `[M, N]` is sharded over Explicit axes.
        bias: `[groups, N]`. Each row gets its group's.
        epilogue: As in `cutlass_gemm`.
        per_group: A pytree of arrays, each `[groups, N]` or `[groups]`, for `epilogue` to get as
            its last argument. There each is `[M, N]`, with every row's own group's entry, or zeros
            beyond the last group. No such array is made.
        config: Overrides the choice of kernel.

    Without `bias`, `epilogue`, `config` or a quantised factor, what no kernel runs goes to `lax`.
    """
    a = as_factor("lhs", lhs)
    matrices = as_matrices(rhs, epilogue, name="rhs", bias=bias)
    sizes = _as_sizes(group_sizes)
    _check_shapes(a.shape, matrices[0].shape, sizes.shape)
    groups, _, n = matrices[0].shape
    tables, structure = _as_tables(per_group, epilogue, groups, n)
    multiplied = as_multiplied(a, matrices)
    is_drop_in = bias is None and epilogue is None and config is None
    is_drop_in = is_drop_in and all(isinstance(own, jax.Array) for own in multiplied)
    try:
        for name, value in {"group_offset": group_offset, **options}.items():
            if value is not None:
                raise TypeError(f"jax_cutlass's kernels take no {name}.")
        dtypes, nominal = _dtypes(*multiplied, precision, preferred_element_type, is_drop_in)
        allows_tf32 = may_use_tf32(precision, *dtypes)
    except (TypeError, ValueError) as error:
        if not is_drop_in:
            raise
        rest = (precision, preferred_element_type, group_offset, out_sharding)
        with jax.named_scope(scope_for(LeftToXla(str(error).partition(". ")[0].rstrip(".")))):
            return lax.ragged_dot(multiplied[0], multiplied[1], sizes, *rest, **options)

    # The rows keep their label even if there is one, as it may lie beyond the last group.
    axes = own_axes((a.shape[0], n))
    columns = labels_of(axes[1:])
    accumulator = wide = accumulator_for(*dtypes)
    left, right = sides_of(a, matrices, dtypes, ((_M, _K), (_GROUPS, _K, axes[1])), k=(_K,))
    grouped = tables if bias is None else [_as_bias(bias, groups, n), *tables]
    grouped = [drop_unit_axes(own, (_GROUPS, axes[1])[: own.ndim]) for own in grouped]
    if bias is not None and is_float(grouped[0].dtype) and not is_float(wide):
        wide = nominal = FLOAT32
    bare, inputs = GemmSpec(
        a=left.labels,
        b=right.labels,
        space=(_M, *columns),
        program=casts(accumulator, [accumulator]),
        results=(Result((_M, *columns)),),
        operands=tuple((_GROUPS, *columns)[: own.ndim] for own in grouped),
        products=len(matrices),
        allows_tf32=allows_tf32,
        is_precise=is_precise(precision),
        config=as_config(config),
        ragged=Ragged(_M, _GROUPS, (_GROUPS,)),
        scalings=(left.scaling, right.scaling),
    ).on_factors([*left.factors, *right.factors], [sizes], grouped)
    products = [product_type(bare, inputs, (_M, axes[1])).update(dtype=wide)] * len(matrices)
    finish = as_function(None, epilogue)

    def with_rows(*values: jax.Array) -> Any:
        rows = [structure.unflatten(values[len(matrices) :])] * (per_group is not None)
        return finish(*values[: len(matrices)], *rows)

    rows = [products[0].update(dtype=table.dtype) for table in tables]
    traced = trace_epilogue(with_rows, products, {}, nominal, rows)
    check_single(traced.shapes, products[0].shape, out_sharding=out_sharding)

    def kernel(fused: CapturedEpilogue) -> Sequence[jax.Array]:
        row = (_M,) * (axes[0] is None)
        spec = replace(
            bare,
            program=_with_grouped(fused.program, bare, grouped, accumulator, bias is not None),
            operands=bare.operands + fused.operand_labels,
            nominal_dtype=traced.nominal_dtype(nominal, result_dtypes),
            results=tuple(replace(result, labels=row + result.labels) for result in fused.results),
        )
        wanted = out_sharding.spec if isinstance(out_sharding, jax.NamedSharding) else out_sharding
        preferred = [] if wanted is None else [axes_by_label(axes, wanted)]
        return [result[0] if row else result for result in enter(spec, inputs, fused, preferred)]

    result_dtypes = [nominal] if epilogue is None else traced.dtypes
    outputs = run_epilogue(traced.jaxpr, axes, [], result_dtypes, kernel)
    if out_sharding is not None:
        return resharded(outputs[0], out_sharding)
    placed = map(conform, outputs, traced.jaxpr.out_avals)
    return jax.tree.unflatten(jax.tree.structure(traced.shapes), placed)


def _as_sizes(group_sizes: Any) -> jax.Array:
    is_list = isinstance(group_sizes, list | tuple)
    sizes = as_array("group_sizes", jnp.asarray(group_sizes) if is_list else group_sizes)
    if not jnp.issubdtype(sizes.dtype, jnp.integer):
        raise TypeError(f"group_sizes is {sizes.dtype}, but must hold integers.")
    largest = jnp.iinfo(jnp.int32).max
    if jnp.iinfo(sizes.dtype).max > largest:
        sizes = sizes.clip(0, largest)
    return sizes.astype(jnp.int32)


def _check_shapes(lhs: tuple[Any, ...], rhs: tuple[Any, ...], sizes: tuple[Any, ...]) -> None:
    if (len(lhs), len(rhs)) != (2, 3) or lhs[1] != rhs[1] or sizes != rhs[:1]:
        raise TypeError(
            f"lhs, rhs and group_sizes have the shapes {lhs}, {rhs} and {sizes}, but must be "
            "[M, K], [groups, K, N] and [groups]. For batches, use jax.vmap."
        )


def _as_bias(bias: Any, groups: int, n: int) -> jax.Array:
    array = as_array("bias", bias)
    if array.shape != (groups, n):
        raise ValueError(
            f"bias has shape {array.shape}, but must be [groups, N], which is {(groups, n)}. Add "
            "any other in the epilogue."
        )
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"bias is {array.dtype}, but must be real.")
    return array


def _dtypes(
    a: Any, b: Any, precision: Any, preferred: DTypeLike | None, is_drop_in: bool
) -> tuple[tuple[DType, DType], DType]:
    """The dtypes to multiply in, and the product's. Before an epilogue, that is cutlass_gemm's."""
    if preferred is None and not is_drop_in:
        dtypes = operand_dtypes(a, b)
        return dtypes, product_dtype(*dtypes)
    result = jax.eval_shape(
        lambda x, y: lax.dot(x, y, precision=precision, preferred_element_type=preferred),
        *(jax.ShapeDtypeStruct((1, 1), array.dtype) for array in (a, b)),
    )
    return lax_operand_dtypes(a.dtype, b.dtype, result.dtype), result.dtype


def _as_tables(per_group: Any, epilogue: Any, groups: int, n: int) -> tuple[list[jax.Array], Any]:
    leaves, structure = jax.tree.flatten_with_path(per_group)
    if per_group is not None and epilogue is None:
        raise ValueError(
            "per_group is given without an epilogue to read it, such as lambda z, scale: z * scale."
        )
    tables = []
    for path, leaf in leaves:
        name = f"per_group{jax.tree_util.keystr(path)}"
        table = as_array(name, leaf)
        if table.shape not in [(groups, n), (groups, 1), (groups,)]:
            raise ValueError(
                f"{name} has shape {table.shape}, but must be [groups, N] or [groups], which is "
                f"{(groups, n)} or {(groups,)}."
            )
        if table.dtype not in EPILOGUE_DTYPES:
            raise TypeError(f"{name} is {table.dtype}, which an epilogue cannot read.")
        tables.append(table if table.shape == (groups, n) else table.reshape(groups))
    return tables, structure


def _with_grouped(
    program: Program, bare: GemmSpec, grouped: Sequence[Any], accumulator: DType, has_bias: bool
) -> Program:
    """Makes these arrays the first operands. It was traced with the tables as extra products."""

    def rewrite(builder: Builder, node: Node) -> int | None:
        if node.operation == "operand":
            return builder.add("operand", (), node.dtype, node.detail + len(grouped))
        if node.operation != "product":
            return None
        if node.detail >= bare.products:
            return builder.add("operand", (), node.dtype, node.detail - bare.products + has_bias)
        if not has_bias:
            return None
        product = builder.add("product", (), accumulator, 0)
        terms = product, builder.add("operand", (), grouped[0].dtype, 0)
        return builder.apply("add", *(builder.convert(term, node.dtype) for term in terms))

    return program.rewritten(rewrite) if grouped else program
