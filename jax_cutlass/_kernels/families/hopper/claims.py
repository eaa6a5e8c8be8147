"""Whether a persistent kernel's clusters claim their units, or take them in a fixed turn."""

import math

from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.work import Work

_MOST_FIXED_WAVES = 2


def claims_units(work: Work, blocks: int, device: Device) -> bool:
    """Claims keep a kernel's pace while another kernel holds some multiprocessors."""
    size = math.prod(work.tiling.cluster)
    clusters = blocks // size
    # The GPU itself deals out a grid that is larger than it.
    is_persistent = clusters <= device.resident_clusters(size)
    return is_persistent and work.grid.units > _MOST_FIXED_WAVES * clusters
