"""Programs that outlive their process: the persistent cache, jax.export and reproducible bits."""

import functools
from hashlib import sha256
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AbstractMesh, AxisType, NamedSharding

from jax_cutlass import GemmConfig, cutlass_gemm
from jax_cutlass._runtime.devices import attached_device
from jax_cutlass._runtime.target import CUDA_CALL_NAME
from tests import emulator
from tests.exports import UNCHECKED
from tests.lowered import lower_for_cuda
from tests.oracle import arrays, assert_close, in_float64, plain_gemm, with_gradients
from tests.processes import call_in_fresh_process

SHAPES = [(16, 32), (32, 24), (24,)]


def inputs():
    return arrays(*SHAPES, dtype=jnp.bfloat16)


def layer(gemm, x, w, bias, activation=jnp.tanh):
    return gemm(x, w, bias=bias, activation=activation)


def rows_over_eight_devices(kind):
    mesh = jax.make_mesh((8,), ("data",), (kind,), devices=jax.devices("cpu"))
    return NamedSharding(mesh, jax.P("data"))


def run_with_a_persistent_cache(folder, names):
    """For each kind of placement, whether each activation's program came from the cache."""
    emulator.enable()
    jax.config.update("jax_compilation_cache_dir", folder)
    jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
    jax.config.update("jax_remove_custom_partitioning_ptr_from_cache_key", True)
    events = []
    jax.monitoring.register_event_listener(lambda event, **_: events.append(event))
    placements = {
        kind.name: rows_over_eight_devices(kind) for kind in (AxisType.Auto, AxisType.Explicit)
    }
    x, w, bias = inputs()
    hits = {}
    for place, sharding in {"one device": jax.devices()[0], **placements}.items():
        for name in names:
            placed = jax.device_put(x, sharding)
            events.clear()
            function = functools.partial(layer, cutlass_gemm, activation=getattr(jnp, name))
            result = jax.jit(function)(placed, w, bias)
            assert_close(result, getattr(np, name)(np.float64(x) @ np.float64(w) + bias))
            hits.setdefault(place, []).append("/jax/compilation_cache/cache_hits" in events)
    return hits


def test_the_persistent_cache_hits_and_holds_the_right_kernel(tmp_path):
    first = call_in_fresh_process(run_with_a_persistent_cache, tmp_path, ["tanh"])
    second = call_in_fresh_process(run_with_a_persistent_cache, tmp_path, ["sin", "tanh"])
    assert list(first.values()) == [[False]] * 3
    assert list(second.values()) == [[False, True]] * 3


def run_exported(single, sharded):
    """It can only load kernels: the emulator's lowering is off, and NVRTC's cache is watched."""
    emulator.load()
    x, w, bias = inputs()
    expected = in_float64(functools.partial(with_gradients(layer), plain_gemm), x, w, bias)
    call = jax.export.deserialize(bytearray(Path(single).read_bytes())).call
    assert_close(with_gradients(lambda _, *values: call(*values))(None, x, w, bias), expected)

    rows = rows_over_eight_devices(AxisType.Explicit)
    call = jax.export.deserialize(bytearray(Path(sharded).read_bytes())).call
    with jax.set_mesh(rows.mesh):
        assert_close(jax.jit(call)(jax.device_put(x, rows), w, bias), expected[0])


def export(*arguments, **options):
    function = jax.jit(functools.partial(layer, cutlass_gemm))
    return jax.export.export(function, disabled_checks=UNCHECKED, **options)(*arguments)


@pytest.mark.usefixtures("kernels")
def test_an_exported_function_runs_in_a_fresh_process_with_an_empty_kernel_cache(tmp_path):
    pytest.importorskip("flatbuffers", reason="jax.export serializes with flatbuffers")
    x, w, bias = inputs()
    single, sharded, cache = (tmp_path / name for name in ("single", "sharded", "cache"))
    exported = export(x, w, bias)
    assert "jax_cutlass" in exported.mlir_module()
    single.write_bytes(exported.serialize(vjp_order=1))
    with emulator.emulating():
        rows = jax.device_put(x, rows_over_eight_devices(AxisType.Explicit))
        sharded.write_bytes(export(rows, w, bias, platforms=["cpu"]).serialize())

    call_in_fresh_process(run_exported, single, sharded, JAX_CUTLASS_CACHE_DIR=cache)
    assert not cache.exists()


def test_an_export_for_cuda_holds_its_cubin(monkeypatch):
    pytest.importorskip("jax_cutlass._ffi", reason="the extension is not built")
    monkeypatch.setenv("JAX_CUTLASS_ARCH", "sm_90")
    text = export(*inputs(), platforms=["cuda"]).mlir_module()
    assert CUDA_CALL_NAME in text
    assert r"\7FELF" in text


@pytest.mark.usefixtures("emulator")
def test_export_under_auto_axes_says_what_to_use():
    x, w, bias = inputs()
    with pytest.raises(ValueError, match="Use Explicit axes"):
        export(jax.device_put(x, rows_over_eight_devices(AxisType.Auto)), w, bias)


def test_explicit_axes_lower_with_no_devices():
    mesh = AbstractMesh((64,), ("data",), (AxisType.Explicit,))
    x = jax.ShapeDtypeStruct(
        (64 * 128, 32), "bfloat16", sharding=NamedSharding(mesh, jax.P("data"))
    )
    with jax.sharding.use_abstract_mesh(mesh):
        (problem,) = lower_for_cuda(
            functools.partial(layer, cutlass_gemm), x, *inputs()[1:]
        ).problems
    assert problem.m == 128


def test_symbolic_shapes_export_for_the_cpu_and_are_refused_for_kernels():
    x, w, bias = inputs()
    any_rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("rows, 32"), x.dtype)
    with jax.default_device(jax.devices("cpu")[0]):
        result = export(any_rows, w, bias, platforms=["cpu"]).call(x, w, bias)
    assert_close(result, in_float64(functools.partial(layer, plain_gemm), x, w, bias))
    with emulator.emulating(), pytest.raises(ValueError, match="symbolic"):
        export(any_rows, w, bias, platforms=["cpu"])


def hash_a_product_and_its_gradient():
    """Split-K and a reduction are where an order of addition could vary."""
    on_gpu = attached_device() is not None
    if not on_gpu:
        emulator.enable()
    m, k, n = (1000, 4096, 520) if on_gpu else (40, 256, 24)

    def function(gemm, x, w, bias):
        def epilogue(z):
            return jax.nn.gelu(z), z.sum(0)

        return gemm(x, w, bias=bias, epilogue=epilogue, config=GemmConfig(split_k=2))

    values = arrays((m, k), (k, n), (n,), dtype=jnp.bfloat16)
    lowered = jax.jit(functools.partial(with_gradients(function), cutlass_gemm)).lower(*values)
    results = jax.tree.leaves(lowered.compile()(*values))
    assert "jax_cutlass" in lowered.as_text()
    data = [lowered.as_text().encode(), *(np.asarray(result).tobytes() for result in results)]
    return [sha256(part).hexdigest() for part in data]


def test_five_processes_give_the_same_program_and_the_same_bits():
    hashes = [
        call_in_fresh_process(hash_a_product_and_its_gradient, PYTHONHASHSEED=seed)
        for seed in range(5)
    ]
    assert hashes == hashes[:1] * 5
