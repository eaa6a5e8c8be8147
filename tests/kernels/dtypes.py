"""The pairs of dtypes that each main loop multiplies, and the dtypes of results."""

import itertools

from tests.kernels.harness import E4M3, E5M2

HALVES = ("float16", "bfloat16")
NARROW = ("int8", "int4", E4M3, E5M2)
SAME = [(dtype, dtype) for dtype in (*HALVES, "float32", "int8")]
FLOAT8_PAIRS = list(itertools.product([E4M3, E5M2], repeat=2))
WIDENED = [pair[::order] for pair in itertools.product(HALVES, NARROW) for order in (1, -1)]
PORTABLE = [*SAME, *FLOAT8_PAIRS, *WIDENED, ("float64", "float64")]
PAIRS = {"hopper": SAME + FLOAT8_PAIRS, "warp": PORTABLE, "simt": PORTABLE}
RESULTS = [*HALVES, "float32", "float64", E4M3, E5M2, "bool"]
RESULTS += [f"{sign}int{width}" for sign in ("", "u") for width in (8, 16, 32, 64)]
