"""Reads the dtypes that NumPy does not know, such as those of PRNG keys and of Flax's fp8 state."""

import math
from typing import Any

import numpy as np


def stored_bytes(dtype: Any) -> int:
    """The bytes of one element. An extended dtype's is a small array of another dtype."""
    if isinstance(dtype, np.dtype):
        return dtype.itemsize
    element = dtype._rules.physical_element_aval(dtype)
    return math.prod(element.shape) * np.dtype(element.dtype).itemsize
