"""Asks the driver how many clusters of each size a GPU runs at once.

A cluster lies within one group of multiprocessors. No attribute gives the groups' sizes, and they
differ even between chips of one model.
"""

import contextlib
from typing import Any

from jax_cutlass._kernels.tiling import CLUSTER_SIZES

# The driver answers only about a kernel, so it is given one that does nothing.
EMPTY_KERNEL = b".version 7.8\n.target sm_90\n.address_size 64\n.visible .entry empty() { ret; }\n"
_THREADS = 384


class _DriverError(Exception):
    pass


def count_clusters(driver: Any, ordinal: int, shared_bytes: int) -> dict[int, int]:
    """By size, for blocks that each fill a multiprocessor. Empty if the driver cannot say.

    `driver` is the module `cuda.bindings.driver`. Any count gives right results, so a driver that
    lacks its compiler of PTX, say, is no reason to fail.
    """
    with contextlib.suppress(_DriverError), contextlib.ExitStack() as stack:
        device = _value(driver.cuDeviceGet(ordinal))
        context = _value(driver.cuDevicePrimaryCtxRetain(device))
        stack.callback(driver.cuDevicePrimaryCtxRelease, device)
        _value(driver.cuCtxPushCurrent(context))
        stack.callback(driver.cuCtxPopCurrent)
        # The module stays loaded, because unloading waits for every running kernel.
        module = _value(driver.cuModuleLoadData(EMPTY_KERNEL + b"\0"))
        kernel = _value(driver.cuModuleGetFunction(module, b"empty"))
        limit = driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
        _value(driver.cuFuncSetAttribute(kernel, limit, shared_bytes))
        launches = {size: _launch(driver, size, shared_bytes) for size in CLUSTER_SIZES}
        return {
            size: _value(driver.cuOccupancyMaxActiveClusters(kernel, launch))
            for size, launch in launches.items()
        }
    return {}


def _launch(driver: Any, size: int, shared_bytes: int) -> Any:
    cluster = driver.CUlaunchAttribute()
    cluster.id = driver.CUlaunchAttributeID.CU_LAUNCH_ATTRIBUTE_CLUSTER_DIMENSION
    dimensions = cluster.value.clusterDim
    dimensions.x, dimensions.y, dimensions.z = size, 1, 1
    launch = driver.CUlaunchConfig()
    launch.gridDimX, launch.gridDimY, launch.gridDimZ = size, 1, 1
    launch.blockDimX, launch.blockDimY, launch.blockDimZ = _THREADS, 1, 1
    launch.sharedMemBytes = shared_bytes
    launch.attrs, launch.numAttrs = [cluster], 1
    return launch


def _value(answer: tuple[Any, ...]) -> Any:
    """The bindings return a status, and then any value."""
    if answer[0] != 0:
        raise _DriverError
    return answer[-1]
