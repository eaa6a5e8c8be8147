"""Sharded programs as a whole: across two processes, and in the example."""

import functools
import runpy
import socket
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding

from jax_cutlass import cutlass_gemm
from tests import emulator
from tests.lowered import collectives
from tests.oracle import arrays, assert_close, in_float64, plain_gemm, with_gradients
from tests.processes import ROOT, call_in_fresh_process

SHAPES = [(16, 32), (32, 24), (24,)]


@with_gradients
def masked_layer(gemm, x, w, bias):
    return gemm(x, w, bias=bias, epilogue=lambda z: jax.numpy.tril(jax.nn.gelu(z)))


def run_as_one_of_two_processes(address, process):
    jax.config.update("jax_num_cpu_devices", 2)
    jax.config.update("jax_default_matmul_precision", "highest")
    jax.distributed.initialize(
        address,
        2,
        process,
        cluster_detection_method="deactivate",
        coordinator_bind_address=address,
    )
    emulator.enable()
    values = arrays(*SHAPES)
    found = []
    for kind in (AxisType.Auto, AxisType.Explicit):
        # K is split between the processes.
        mesh = jax.make_mesh((2, 2), ("model", "data"), (kind, kind))
        specs = [jax.P("data", "model"), jax.P("model"), jax.P()]
        placed = jax.device_put(values, [NamedSharding(mesh, spec) for spec in specs])
        with jax.set_mesh(mesh):
            step = jax.jit(functools.partial(masked_layer, cutlass_gemm)).lower(*placed).compile()
        assert emulator.CALL_NAME in step.as_text()
        assert collectives(step).keys() == {"all-reduce"}
        found.append(multihost_utils.process_allgather(step(*placed), tiled=True))
    return jax.process_count(), jax.tree.map(np.ndarray.tolist, found)


def test_two_processes():
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    run = functools.partial(
        call_in_fresh_process, run_as_one_of_two_processes, address, JAX_PLATFORMS="cpu"
    )
    with ThreadPoolExecutor(2) as pool:
        reports = list(pool.map(run, range(2)))

    values = arrays(*SHAPES)
    result, gradients = in_float64(functools.partial(masked_layer, plain_gemm), *values)
    for count, found in reports:
        assert count == 2
        for own_result, own_gradients in found:
            assert_close(list(map(np.float32, [own_result, *own_gradients])), [result, *gradients])


@pytest.mark.usefixtures("emulator")
def test_the_tensor_parallel_example_learns_on_sharded_weights():
    example = runpy.run_path(str(ROOT / "examples/tensor_parallel.py"))
    mesh = jax.make_mesh((2, 4), ("data", "model"), devices=jax.devices("cpu"))
    parameters, losses = example["train"](mesh, steps=6)
    assert losses == sorted(losses, reverse=True)
    assert losses[-1] < 0.8 * losses[0]
    assert parameters["up"].addressable_shards[0].data.shape == (64, 64)
