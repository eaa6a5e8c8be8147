"""The benchmark's programs and checks, without their timing."""

import json
import os
from dataclasses import replace

import jax
import pytest

from benchmarks import comparison, decoding, report, timing
from benchmarks.__main__ import ROWS
from benchmarks.products import product
from benchmarks.programs import awkward, experts
from benchmarks.quantized import dequantized
from benchmarks.row import SETTINGS, Normal, Row, drawing, key, tracing_under
from jax_cutlass import explain
from jax_cutlass._kernels.device import H100
from jax_cutlass._runtime.devices import attached_device
from tests.fusion.checks import error

# The larger models take too long to trace, and cuDNN needs a GPU even for that.
LEFT_OUT = ("model", "programs", "against-cudnn")
QUICK = [*(row for row in ROWS if row.group not in LEFT_OUT), *awkward.ROWS, *experts.ROWS]


def case(row):
    is_decoder = row.group == "llama" or "Llama" in row.name
    return pytest.param(row, id=row.name, marks=[pytest.mark.slow] * is_decoder)


@pytest.mark.sweep
@pytest.mark.parametrize("row", list(map(case, QUICK)))
def test_both_sides_return_the_same_types(row):
    with jax.enable_x64(row.x64):
        shapes = jax.eval_shape(row.arguments, key())
        assert jax.eval_shape(row.ours, *shapes) == jax.eval_shape(row.xla, *shapes)


def test_under_fuse_our_side_is_xlas_program_rewritten():
    plain, gelu = (
        next(row for row in ROWS if row.group == group).under_fuse() for group in ("plain", "fused")
    )
    for row, program, kernel in [
        (plain, plain.ours, "xla"),
        (gelu, gelu.ours, "hopper"),
        (gelu, gelu.xla, "xla"),
    ]:
        (gemm,) = explain(program, *jax.eval_shape(row.arguments, key()))
        assert gemm.kernel == kernel


def test_fuse_follows_the_setting_and_the_environment_stays(monkeypatch):
    row = next(row for row in ROWS if row.group == "fused").under_fuse()
    monkeypatch.setattr(os, "putenv", pytest.fail)
    for setting, kernel in zip(SETTINGS, ["hopper", "xla"], strict=True):
        with tracing_under(setting):
            (gemm,) = explain(row.ours, *jax.eval_shape(row.arguments, key()))
        assert gemm.kernel == kernel
    monkeypatch.undo()


def compiled(row):
    return comparison.compile_row(row, comparison.compile_under_each_setting(row, row.xla))


def test_the_speed_up_is_the_median_ratio_under_each_setting(monkeypatch, tmp_path):
    rounds = [[2.0, 6.0, 3.0], [1.0, 1.0, 2.0], [4.0, 1.0, 1.0]]
    monkeypatch.setattr(timing, "alternate", lambda *_: ("wall", rounds))
    plain = product("plain", 2.5, (24, 32, 40), "TN")
    report.write(tmp_path, [comparison.compare(compiled(plain), 3)])
    (row,) = json.loads((tmp_path / "results.json").read_text())["rows"]
    found = [(o["speedup"], o["least"], o["greatest"]) for o in row["outcomes"].values()]
    assert found == [(2, 1.5, 6), (1, 0.5, 4)]
    table = (tmp_path / "results.md").read_text()
    assert "| 2.000 | 1.50 to 6.00 | 1000000.0 | 1.000 |" in table
    assert "Short: plain, 24x32x40 TN: 2.000 against 2.50." in table


def test_one_wrong_element_stops_it():
    row = product("plain", 1, (24, 32, 40))
    wrong = replace(row, ours=lambda a, b: row.ours(a, b).at[3, 5].add(0.25))
    with pytest.raises(ArithmeticError, match=r"too large:\nresult: ours"):
        comparison.compare(compiled(wrong), 5)


def test_a_loss_is_judged_on_more_data_if_xlas_error_is_small_by_chance():
    data = drawing(Normal((2,), "float32"))
    (first,) = jax.jit(data)(key())

    def row(ours):
        def xla(x):
            return jax.numpy.where(abs(x - first).max() < 1e-3, 1.0, 1.001)

        return Row("plain", "loss", 1, data, lambda x: ours + 0 * x[0], xla, lambda x: 1 + 0 * x[0])

    fair = compiled(row(1.001))
    errors = comparison._checked_errors(fair, [first])
    assert errors[fair.xla["default"]][0, 0] == pytest.approx(1e-3 * (7 / 8) ** 0.5, rel=1e-3)
    with pytest.raises(ArithmeticError, match=r"too large:\nresult: ours"):
        comparison._checked_errors(compiled(row(1.002)), [first])


@pytest.mark.parametrize(("seconds", "method"), [(40e-6, "kernel"), (150e-6, "wall")])
def test_a_pause_of_the_host_does_not_decide_the_method(monkeypatch, seconds, method):
    monkeypatch.setattr(timing, "wall_seconds", lambda _, __, calls: seconds + 2e-3 / calls)
    monkeypatch.setattr(timing, "kernel_seconds", lambda *_: seconds)
    monkeypatch.setattr(timing, "with_rotated_weights", lambda arguments: [arguments])
    chosen, times = timing.alternate([abs, abs], [], 5)
    assert chosen == method
    assert times == [pytest.approx([seconds] * 5, rel=0.03)] * 2


def test_a_short_program_beside_a_long_one_is_not_timed_by_its_launches(monkeypatch):
    seconds = {abs: 120e-6, round: 20e-6}
    monkeypatch.setattr(timing, "wall_seconds", lambda program, *_: max(seconds[program], 60e-6))
    monkeypatch.setattr(timing, "kernel_seconds", lambda program, _: seconds[program])
    monkeypatch.setattr(timing, "with_rotated_weights", lambda arguments: [arguments])
    assert timing.alternate([abs, round], [], 5) == ("kernel", [[120e-6] * 5, [20e-6] * 5])


def test_memory_and_the_other_setting_have_targets_too(monkeypatch):
    monkeypatch.setattr(timing, "alternate", lambda *_: ("wall", [[2.0], [1.0], [0.5]]))
    row = replace(product("plain", 1, (24, 32, 40)), floor=0.98, memory_target=0.5)
    footer = report.footer([comparison.compare(compiled(row), 1)])
    assert "24x32x40: 0.500 against 0.98, no Triton." in footer
    assert "24x32x40: memory 1.000 against 0.50." in footer


def test_a_wrong_position_stops_it():
    row = next(row for row in ROWS if row.name.startswith("nearest"))
    small = replace(row, arguments=drawing(Normal((64, 16)), Normal((24, 16))))
    wrong = replace(small, ours=lambda *own: (small.ours(*own) + 1) % 24)
    with pytest.raises(ArithmeticError, match=r"too large:\nresult: ours"):
        comparison.compare(compiled(wrong), 5)


def test_a_row_in_float8_has_an_error_of_its_own():
    row = product("plain", 1, (24, 32, 40))
    wrong = replace(row, ours=lambda a, b: row.ours(a, b) * 1.08, most_error=0.07)
    with pytest.raises(ArithmeticError, match=r"too large:\nresult: ours"):
        comparison.compare(compiled(wrong), 5)


def test_decoding_is_held_to_its_times_and_given_as_a_share_of_the_bandwidth(monkeypatch):
    row = replace(product("decoding", 0, (24, 32, 40)), most_microseconds=15)
    program = compiled(row)
    least = 2 * (24 + 32) * 40 / (attached_device() or H100).memory_bytes_per_second

    def timed(seconds, **changes):
        monkeypatch.setattr(timing, "alternate", lambda *_: ("wall", [[1.0], [seconds], [1.0]]))
        return comparison.compare(replace(program, row=replace(row, **changes)), 1)

    slow = timed(20e-6, name="slow", most_times=(1.1, "other"))
    footer = report.footer([timed(4 * least), timed(10e-6, name="other"), slow])
    assert "Share of the card's bandwidth: 24x32x40: 25%." in footer
    assert [line for line in footer.splitlines() if line.startswith("Short")] == [
        "Short: decoding, slow: 20.0 µs against 15.",
        "Short: decoding, slow: 2.00 times as long as other, against 1.10.",
    ]


@pytest.mark.parametrize("name", ["MXFP4", "NVFP4", "NF4"])
def test_the_four_bit_rows_stand_for_their_weights(name):
    w = Normal((64, 128), scale=0.02).draw(key())
    array = getattr(decoding, f"_{name.lower()}")(w)
    assert error(dequantized(array, "float32"), w) < 0.15
    assert error(dequantized(array, "float32"), array.dequantize("float32")) < 1e-6
