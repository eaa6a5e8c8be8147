"""Two 8-bit factors whose scales do not vary along K are multiplied as they are stored."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import GemmConfig, QuantizedArray, cutlass_gemm, explain, fuse, quantize
from tests.kernels.harness import E4M3, E5M2, assert_matches, integers, recording, run
from tests.quantized.formats import E8M0, Format, check_product, exact

pytestmark = pytest.mark.usefixtures("kernels")

ALL = 1000
ROWS, COLUMNS = Format("int8", (1, ALL)), Format("int8", (ALL, 1), "bfloat16", transposed=True)


@pytest.mark.parametrize("kernel", ["hopper", "warp"])
@pytest.mark.parametrize(
    ("a", "b", "pair"),
    [
        (ROWS, COLUMNS, False),
        (ROWS, COLUMNS, True),
        (Format("int8", (ALL, ALL)), Format("int8", (ALL, 24), E8M0, transposed=True), False),
        (Format(E4M3, (1, ALL)), Format(E5M2, (ALL, 1), transposed=True), False),
    ],
    ids=str,
)
def test_the_main_loop_has_no_scales_and_nothing_is_copied(kernel, a, b, pair):
    with recording() as launches:
        assert check_product(a, b, (72, 144, 272), pair=pair, kernel=kernel, split_k=1) == [kernel]
    assert "WithScales" not in launches[0].source.text


def test_an_epilogue_with_operands_a_batch_and_split_k():
    a, b, bias = ROWS.draw((2, 24, 512)), COLUMNS.draw((512, 48), 3), integers((48,), "float32")

    def layer(a, b, bias):
        config = GemmConfig(split_k=2)
        return cutlass_gemm(a, b, bias=bias, epilogue=lambda z: (z, z.max(-1)), config=config)

    z = exact(a) @ exact(b) + bias
    assert_matches(run(layer, a, b, bias), (z, z.max(-1)))


@pytest.mark.parametrize("powers", [(120, -120), (-120, 120), (-70, -65), (0, 100)], ids=str)
def test_no_scale_takes_a_sum_out_of_range(powers):
    a, b = (QuantizedArray(np.full((32, 64), 64, "int8"), 2.0**own, (1, 64)) for own in powers)
    found = run(lambda a, b: cutlass_gemm(a, b.T, out_dtype="float32"), a, b)
    assert_matches(found, np.float64(2.0 ** (18 + sum(powers))))


def test_a_sum_that_int32_cannot_hold():
    a = QuantizedArray(np.full((2, 2**17), -128, "int8"), 1.0, (1, 2**17))
    found = run(lambda a: cutlass_gemm(a, a.T, config=GemmConfig(kernel="warp")), a)
    assert_matches(found, np.float64(2.0**31))


def test_a_row_with_an_infinity_is_nan_and_harms_no_other():
    x = np.full((2, 64), 127, "float32")
    x[0, 5] = np.inf
    w = COLUMNS.draw((64, 32))
    found = run(lambda x, w: cutlass_gemm(quantize(x, "int8", (1, 64)), w, out_dtype="f4"), x, w)
    assert np.isnan(found[0]).all()
    np.testing.assert_allclose(found[1], x[1] @ exact(w), rtol=1e-6)


def test_the_scales_still_get_their_gradients():
    a, b = ROWS.draw((8, 64)), COLUMNS.draw((64, 32), 3)

    def total(scale):
        return cutlass_gemm(QuantizedArray(a.values, scale, a.block), b, out_dtype="float32").sum()

    expected = (exact(a.values) @ exact(b)).sum(-1, keepdims=True)
    terms = abs(exact(a.values)) @ abs(exact(b).sum(-1, keepdims=True))
    assert_matches(jax.device_get(jax.grad(total)(a.scale)), expected, 2**-8 * terms)


def test_fuse_finds_them_in_plain_jax():
    def layer(a, of_a, b, of_b, bias):
        x, w = a.astype(jnp.bfloat16) * of_a, b.astype(jnp.bfloat16) * of_b
        return jax.nn.relu(jnp.matmul(x, w.T, preferred_element_type=jnp.float32) + bias)

    a, b, bias = ROWS.draw((24, 64)), ROWS.draw((32, 64), 3), integers((32,), "float32")
    arguments = a.values, a.scale.astype("bfloat16"), b.values, b.scale.astype("bfloat16"), bias
    fused = fuse(layer, take=lambda _: True)
    with recording() as launches:
        assert_matches(run(fused, *arguments), np.maximum(exact(a) @ exact(b).T + bias, 0))
    assert len(launches) == 1 and "WithScales" not in launches[0].source.text
    assert explain(fused, *arguments)[0].operand_dtypes == ("int8", "int8")
