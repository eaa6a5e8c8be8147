"""Results that a product's epilogue quantises, where no kernel can: a quantiser follows it."""

from collections.abc import Sequence
from dataclasses import replace

import jax

from jax_cutlass._epilogue.results import Result
from jax_cutlass._kernels.quantizing import Copy
from jax_cutlass._primitive.core import gemm
from jax_cutlass._primitive.float8.quantizer import Matrices, Quantizer, quantize_p
from jax_cutlass._primitive.gemm_spec import GemmSpec


def quantizing_afterwards(*inputs: jax.Array, spec: GemmSpec) -> list[jax.Array]:
    stores = [
        (output, Result(result.labels) if result.quantized else result)
        for output, result in zip(spec.program.outputs, spec.results, strict=True)
    ]
    distinct = list(dict.fromkeys(stores))
    outputs, results = zip(*distinct, strict=True)
    plain = replace(spec, program=replace(spec.program, outputs=outputs), results=results)
    arrays = dict(zip(distinct, gemm(plain, *inputs), strict=True))
    pairs = list(zip(stores, (result.quantized for result in spec.results), strict=True))
    wanted = dict.fromkeys(store for store, part in pairs if part)
    copies = {store: _in_blocks(arrays[store]) for store in wanted}
    return [copies[store][part == "scales"] if part else arrays[store] for store, part in pairs]


def _in_blocks(x: jax.Array) -> Sequence[jax.Array]:
    *rows, column = range(x.ndim)
    axes, copy = Matrices((), tuple(rows), (column,)), Copy(0, is_transposed=False, has_blocks=True)
    return quantize_p.bind(x, quantizer=Quantizer.reading(x.dtype, axes, copy))
