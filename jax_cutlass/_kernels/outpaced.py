"""Which products XLA runs faster, on GPUs whose tensor cores our kernels cannot fill.

From sm_100 to sm_110, only the `tcgen05` instructions reach the tensor cores' rate, and our kernels
use `mma.sync`. No epilogue wins that back, unless the kernel waits for memory anyway.
"""

import math

from jax_cutlass._base.dtypes import bits
from jax_cutlass._kernels.config import GemmConfig
from jax_cutlass._kernels.device import Device
from jax_cutlass._kernels.problem import Problem, Tensor

OUTPACED = "arithmetic sets its pace, and our kernels cannot fill this GPU's tensor cores"


def is_outpaced(problem: Problem, config: GemmConfig, device: Device) -> bool:
    """A config asks for our kernel. Groups keep it too: XLA multiplies each row by every group."""
    if not device.has_tcgen05 or config != GemmConfig() or problem.groups:
        return False
    profile = device.profile
    # `mma_rate` is for 16-bit factors. A narrower factor beside one of those is widened.
    width = max(8, *(bits(factor.dtype) for factor in problem.factors))
    rate = profile.portable.mma_rate * 16 / width
    if width == 64:
        rate = device.float64_products_per_cycle
    elif width == 32 and not problem.allows_tf32:
        rate = profile.rates.simt
    products = problem.m * problem.n * problem.k * problem.products * math.prod(problem.batch)
    arithmetic = products / (rate * device.multiprocessors)
    tensors = (*problem.factors, *problem.operands, *problem.results)
    traffic = sum(own.bytes(problem.batch) for own in tensors if isinstance(own, Tensor))
    latency = profile.xla.dot_latency_seconds * profile.rates.clock
    return arithmetic > max(traffic / device.memory_bytes_per_cycle, latency)
