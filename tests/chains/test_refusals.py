"""What cannot be chained raises an error that says why."""

import jax
import jax.numpy as jnp
import pytest

from jax_cutlass import EpilogueError, GemmConfig, cutlass_gemm, explain, quantize


def ones(*shape, dtype="bfloat16"):
    return jnp.ones(shape, dtype)


V = ones(48, 8)


def trace(epilogue=lambda z: jax.nn.softmax(z) @ V, a=None, b=None, **options):
    a, b = ones(32, 16) if a is None else a, ones(16, 48) if b is None else b
    return explain(lambda a, b: cutlass_gemm(a, b, epilogue=epilogue, **options), a, b)


@pytest.mark.parametrize(
    ("epilogue", "reason"),
    [
        (lambda z: z.T @ ones(32, 8), "must sum over the first one's N"),
        (lambda z: z @ z.T, "both of its factors follow from the first product"),
        (
            lambda z: jnp.einsum("mn,mnd->md", z, ones(32, 48, 8)),
            "must not vary along the first one's M",
        ),
        (lambda z: z @ ones(48, 257), "257 columns, which is more than 256"),
        (lambda z: z.astype("int8") @ ones(48, 8, dtype="int8"), "multiplies int8 by int8"),
        (lambda z: jnp.matmul(z, ones(48, 8, dtype="float32"), precision="highest"), "'highest'"),
        (lambda z: z.reshape(2, 16, 48) @ V, "`reshape`.*rearranges the product"),
        (lambda z: jnp.cumsum(z, 1) @ V, "`cumsum`"),
    ],
)
def test_second_products(epilogue, reason):
    with pytest.raises(EpilogueError, match=f"(?s)(?=.*test_refusals.py).*{reason}"):
        trace(epilogue)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        (lambda: {"a": ones(32, 264), "b": ones(264, 48)}, "K is 264, which is more than 256"),
        (lambda: {"a": ones(32, 16, dtype="float32"), "precision": "highest"}, "'highest'"),
        (lambda: {"b": quantize(ones(16, 48), "int8", (16, 1))}, "quantised"),
        (lambda: {"b": ones(16, 48, dtype="int8")}, "b is int8"),
        (lambda: {"a": ones(48, 16), "b": ones(16)}, "b is a vector"),
    ],
)
def test_first_products(options, reason):
    with pytest.raises(EpilogueError, match=reason):
        trace(**options())


@pytest.mark.parametrize(
    ("config", "reason"),
    [(GemmConfig(kernel="warp"), "take only tile_m"), (GemmConfig(tile_m=32), "tile_m of 64, 128")],
)
def test_configs(config, reason):
    with pytest.raises(ValueError, match=reason):
        trace(config=config)


def test_a_product_of_a_statistic_is_no_chain():
    first, second = trace(lambda z: z.sum(0) @ V)
    assert (first.chain, second.kernel) == (None, "xla")


def test_explain_has_a_record_for_each_product():
    first, second = report = trace()
    assert [(own.m, own.n, own.k) for own in report] == [(32, 48, 16), (32, 8, 48)]
    assert (first.kernel, second.kernel) == ("chain", "chain")
    assert first.chain == second.chain
    assert "softmax" in first.operations
    assert "product 2 of 2" in str(report)
