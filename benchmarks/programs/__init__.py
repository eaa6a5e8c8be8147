"""Whole programs, written as if jax_cutlass did not exist, and timed with and without `fuse`.

A program's second argument is one array, so that the timer can rotate it. Its results are floating
arrays that are not tiny, since the error of a few numbers is mostly chance.
"""

from benchmarks.programs import awkward, encoders, experts, inference, science, training, vision

ROWS = [
    *awkward.ROWS,
    *science.ROWS,
    *experts.ROWS,
    *encoders.ROWS,
    *vision.ROWS,
    *inference.ROWS,
    *training.ROWS,
]
