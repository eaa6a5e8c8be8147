"""The benchmark of a crowded card, without its timing."""

from benchmarks import crowded


def test_a_kernel_may_lose_little_more_than_the_share_that_is_held():
    times = {0: [100e-6, 200e-6], 12: [118e-6, 220e-6], 66: [220e-6, 400e-6]}
    alone, within, beyond = crowded.table_lines(crowded.ROWS[0], times, 132)
    assert alone.endswith("| 0 | 100.0 | 200.0 | 1.000 | 1.000 |  |")
    assert within.endswith("| 1.180 | 1.100 | 1.188 |")
    assert beyond.endswith("| 2.200 | 2.000 | 2.160, missed |")
