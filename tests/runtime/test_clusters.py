"""How many clusters run at once comes from the driver, where a GPU is attached."""

import types
from dataclasses import replace
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from cuda.bindings import driver

from jax_cutlass import GemmConfig, cutlass_gemm
from jax_cutlass._kernels.device import H100
from jax_cutlass._runtime import devices, target
from jax_cutlass._runtime.clusters import count_clusters
from jax_cutlass._runtime.devices import attached_device
from tests.kernels.harness import recording
from tests.lowered import lower_for_cuda

SUCCESS = driver.CUresult.CUDA_SUCCESS
# The multiprocessors in each group of two made-up GPUs, which have 114 each.
GROUPS = [(18, 16, 16, 16, 16, 16, 16), (16, 14, 14, 14, 14, 14, 14, 14)]
ATTRIBUTES = {
    "COMPUTE_CAPABILITY_MAJOR": 9,
    "COMPUTE_CAPABILITY_MINOR": 0,
    "MULTIPROCESSOR_COUNT": 114,
    "MAX_SHARED_MEMORY_PER_BLOCK_OPTIN": H100.shared_bytes,
    "L2_CACHE_SIZE": H100.l2_bytes,
    "MEMORY_CLOCK_RATE": 1593000,
    "GLOBAL_MEMORY_BUS_WIDTH": 5120,
}


@pytest.fixture
def contexts(monkeypatch):
    """Makes the driver answer for those two GPUs, and gives its stack of current contexts."""
    stack = []

    def count(kernel, launch):
        assert launch.sharedMemBytes == H100.shared_bytes
        size = launch.attrs[0].value.clusterDim.x
        return sum(group // size for group in GROUPS[stack[-1]])

    answers = {
        "cuDeviceGetAttribute": lambda key, _: ATTRIBUTES[key.name.split("ATTRIBUTE_")[1]],
        "cuDeviceGet": int,
        "cuDevicePrimaryCtxRetain": int,
        "cuCtxPushCurrent": stack.append,
        "cuCtxPopCurrent": stack.pop,
        "cuOccupancyMaxActiveClusters": count,
    }
    others = [
        "cuDevicePrimaryCtxRelease",
        "cuModuleLoadData",
        "cuModuleGetFunction",
        "cuFuncSetAttribute",
    ]
    for name, answer in (answers | dict.fromkeys(others, lambda *_: None)).items():
        monkeypatch.setattr(driver, name, lambda *given, answer=answer: (SUCCESS, answer(*given)))
    return stack


def describe(*ordinals):
    gpus = [types.SimpleNamespace(device_kind="H100 PCIe", local_hardware_id=i) for i in ordinals]
    with mock.patch.object(devices.jax, "local_devices", lambda backend: gpus):
        return attached_device.__wrapped__()


@pytest.mark.parametrize(
    ("ordinals", "expected"), [((0,), [114, 57, 36, 28, 14]), ((0, 1), [114, 57, 33, 25, 9])]
)
def test_the_least_of_the_gpus_counts_holds(ordinals, expected, contexts):
    assert list(map(describe(*ordinals).resident_clusters, (1, 2, 3, 4, 8))) == expected
    assert contexts == []


def test_a_driver_that_cannot_say_leaves_the_profiles_share(contexts, monkeypatch):
    failure = (driver.CUresult.CUDA_ERROR_JIT_COMPILER_NOT_FOUND, None)
    monkeypatch.setattr(driver, "cuModuleLoadData", lambda _: failure)
    guessed = replace(H100, multiprocessors=114)
    assert describe(0).resident_clusters(4) == guessed.resident_clusters(4)
    assert contexts == []


def test_a_persistent_kernel_launches_no_more_clusters_than_fit(contexts, monkeypatch):
    device, x = describe(1), jax.ShapeDtypeStruct((8192, 8192), jnp.bfloat16)
    monkeypatch.setattr(target, "target_device", lambda: device)
    config = GemmConfig(cluster=(4, 2), split_k=1)
    with recording() as launches:
        lower_for_cuda(lambda x, w: cutlass_gemm(x, w, config=config), x, x)
    assert [launch.blocks for launch in launches] == [9 * 8]


@pytest.mark.gpu
def test_the_real_driver_answers():
    device = attached_device()
    if not device.has_wgmma:
        pytest.skip("needs a GPU with clusters")
    ordinal = jax.local_devices(backend="cuda")[0].local_hardware_id
    counts = count_clusters(driver, ordinal, device.shared_bytes)
    print(f"{device.name} runs these many clusters of each size: {counts}")
    assert counts.keys() == dict(device.cluster_counts).keys() == {2, 3, 4, 8}
    for size, count in counts.items():
        assert device.multiprocessors / 2 < size * count <= device.multiprocessors
