"""The processes of one run lower the same module, whatever differs between their hosts."""

import functools
import os
import re
import socket
import warnings
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from hashlib import sha256
from unittest import mock

import jax
import jax.numpy as jnp
import pytest
from jax.experimental import multihost_utils
from jax.sharding import AxisType, NamedSharding

from jax_cutlass import GemmConfig, cutlass_gemm, explain, fuse
from jax_cutlass._kernels.device import H100
from jax_cutlass._kernels.heuristic import choose
from jax_cutlass._primitive.lowering import custom_call
from jax_cutlass._runtime import devices, nvrtc, target, tuning
from tests.processes import call_in_fresh_process

pytestmark = pytest.mark.every_jax

X = jax.ShapeDtypeStruct((4096, 4096), jnp.bfloat16)
WINNERS = [GemmConfig(kernel="hopper", tile_m=64, tile_n=n, split_k=1) for n in (48, 80)]


def layer(x, w):
    return cutlass_gemm(x, w, activation="relu")


def lowered(function, *arguments):
    """Without the address of any callback, which XLA drops as it partitions."""
    traced = jax.jit(lambda *values: function(*values)).trace(*arguments)
    text = traced.lower(lowering_platforms=("cuda",)).as_text()
    return re.sub(r'backend_config = "\d+"', "", text)


def be_a_host_like_no_other(process):
    """Its GPU, compiler, flags and tuning results are its own."""
    gpu = replace(H100, multiprocessors=(132, 114)[process], cluster_counts=((4, 28 + process),))
    devices.attached_device = lambda: gpu
    nvrtc.version = lambda: (13, process)
    target.cubin_for = lambda source, _: f"{process} {source.kernel_name}".encode()
    target.check_extension = lambda: None
    os.environ["XLA_FLAGS"] = f"--xla_gpu_enable_triton_gemm={bool(process)}".lower()
    with mock.patch.object(custom_call, "select", wraps=tuning.select) as select:
        lowered(layer, X, X)
    problem = select.call_args.args[0]
    tuning.remember(problem, GemmConfig(), gpu, choose(problem, WINNERS[process], gpu))
    return problem, gpu


def lower_as_one_of_two(address, process):
    jax.config.update("jax_num_cpu_devices", 1)
    jax.distributed.initialize(
        address, 2, process, cluster_detection_method="deactivate", coordinator_bind_address=address
    )
    jax.devices()
    # As in `autotune`, the trial that finds the problem does not settle the tuning results.
    with tuning.while_tuning():
        be_a_host_like_no_other(process)
    multihost_utils.sync_global_devices("tuned")
    if process == 1:
        # Nobody joins it in this, and its results are the first to be asked for.
        lowered(jnp.negative, X), lowered(cutlass_gemm, X, X)
    multihost_utils.sync_global_devices("lowered alone")

    rows = NamedSharding(jax.make_mesh((2,), ("data",), (AxisType.Auto,)), jax.P("data"))
    modules = [
        lowered(layer, X, X),
        lowered(fuse(lambda x, w: jnp.tanh(x @ w + 1) @ w), X, X),
        lowered(layer, X.update(sharding=rows), X),
    ]
    with warnings.catch_warnings(record=True) as late, tuning.while_tuning():
        pass
    target.sources_digest = lambda: "of another release"
    with pytest.raises(RuntimeError, match="other sources of jax_cutlass"):
        lowered(cutlass_gemm, X.update(shape=(8, 4096)), X)
    multihost_utils.sync_global_devices("done")
    return {
        "modules": [sha256(text.encode()).hexdigest() for text in modules],
        "tile_n": explain(layer, X, X)[0].config.tile_n,
        "is_lowered": "hopper_64x80" in modules[0],
        "warns": ["from the next run" in str(warning.message) for warning in late],
    }


def test_hosts_that_differ_lower_the_same_modules(tmp_path):
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
    run = functools.partial(
        call_in_fresh_process, lower_as_one_of_two, address, JAX_PLATFORMS="cpu"
    )

    def host(process):
        folder = tmp_path / str(process)
        return run(
            process, JAX_CUTLASS_CACHE_DIR=folder, JAX_CUTLASS_ARCH="", PYTHONHASHSEED=process
        )

    with ThreadPoolExecutor(2) as pool:
        first, second = pool.map(host, range(2))
    assert first == second
    assert (first["tile_n"], first["is_lowered"], first["warns"]) == (80, True, [True])
