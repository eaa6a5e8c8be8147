"""Runs products on our kernels, compares them with NumPy, and explains a difference."""

import contextlib
import re
from dataclasses import dataclass, replace
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jax_cutlass import ColumnMajor, GemmConfig, cutlass_gemm
from jax_cutlass._kernels import plan
from jax_cutlass._runtime import target
from jax_cutlass._runtime.devices import attached_device
from tests import emulator

LOOPS = ("hopper", "warp", "simt")
TRANSPOSES = ("nn", "nt", "tn", "tt")
E4M3, E5M2 = "float8_e4m3fn", "float8_e5m2"


def current_target():
    return emulator.target() or target.cuda_target()


def integers(shape, dtype, seed=0, largest=3):
    """Small enough that every dtype holds them, and that their products add up exactly."""
    values = np.random.default_rng([seed, *shape]).integers(-largest, largest + 1, shape, np.int8)
    dtype = jnp.dtype(dtype)
    return np.asarray(np.maximum(values, 0) if dtype.kind in "bu" else values).astype(dtype)


def widen(array):
    array = np.asarray(array)
    return array.astype(np.float64) if jnp.issubdtype(array.dtype, jnp.floating) else array


@contextlib.contextmanager
def recording():
    """Collects the launches that are lowered, and describes them in any failure."""
    launches = []

    def encode(steps, *arguments, original=plan.encode, **options):
        launches.extend(steps)
        return original(steps, *arguments, **options)

    try:
        with mock.patch.object(plan, "encode", encode):
            yield launches
    except Exception as error:
        for launch in launches:
            types = re.findall(r"^using (\w+ = .*);", launch.source.text, re.MULTILINE)
            note = "\n    ".join([f"{launch.blocks} blocks of:", *types])
            if note not in getattr(error, "__notes__", ()):
                error.add_note(note)
        raise


def run(function, *arguments, whole_gpu=False):
    """Unless asked, a GPU gets as few multiprocessors as the emulator, and so the same kernels."""
    device = attached_device()
    if device and not whole_gpu:
        device = replace(device, multiprocessors=emulator.MULTIPROCESSORS)
    with mock.patch.object(target, "target_device", lambda: device), recording() as launches:
        try:
            results = jax.jit(lambda *arrays: function(*arrays))(*arguments)
        except ValueError as error:
            if "the hopper kernel needs sm_90" in str(error):
                pytest.skip("needs a GPU with wgmma")
            raise
        assert launches, "no kernel of ours ran"
        return jax.device_get(results)


def _ranges(indices):
    runs = np.split(indices, np.flatnonzero(np.diff(indices) > 1) + 1)
    spelled = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return " ".join(spelled[:16]) + " ..." * (len(spelled) > 16)


def assert_matches(actual, expected, tolerance=0.0):
    """Without a tolerance, which may be an array, each result must be the nearest value."""
    __tracebackhide__ = True
    assert jax.tree.structure(actual) == jax.tree.structure(expected)
    for (path, found), wanted in zip(
        jax.tree.leaves_with_path(actual), jax.tree.leaves(expected), strict=True
    ):
        name = f"{found.dtype}{list(found.shape)} result{jax.tree_util.keystr(path)}"
        wanted = np.broadcast_to(wanted, found.shape) if np.ndim(wanted) == 0 else wanted
        assert found.shape == wanted.shape, name
        with np.errstate(all="ignore"):
            found, rounded = widen(found), widen(wanted.astype(found.dtype))
            right = (found == rounded) | (np.isnan(found) & np.isnan(rounded))
            if np.any(tolerance):
                right |= (
                    np.isfinite(found) & np.isfinite(wanted) & (abs(found - wanted) <= tolerance)
                )
        if right.all():
            continue
        wrong = np.argwhere(~right)
        lines = [f"{name}: {len(wrong)} wrong, of which {np.isnan(found[~right]).sum()} are NaN"]
        lines += [f"axis {axis}: {_ranges(np.unique(at))}" for axis, at in enumerate(wrong.T)]
        for at in map(tuple, wrong[:: max(1, len(wrong) // 8)][:8].tolist()):
            lines.append(f"at {at}: {found[at]}, but expected {wanted[at]}")
        raise AssertionError("\n  ".join(lines))


@dataclass(frozen=True)
class Product:
    """A product of small integers. `transposes` has "n" or "t" for each operand, as in BLAS."""

    m: int = 200
    n: int = 176
    k: int = 208
    a: str = "bfloat16"
    b: str | None = None
    transposes: str = "nn"
    batch_a: tuple[int, ...] = ()
    batch_b: tuple[int, ...] = ()
    count: int = 1

    def factors(self):
        """A and each B, untransposed."""
        a = integers((*self.batch_a, self.m, self.k), self.a)
        shape = (*self.batch_b, self.k, self.n)
        return [a, *(integers(shape, self.b or self.a, 1 + index) for index in range(self.count))]

    def stored(self):
        a, *matrices = self.factors()
        flags = [self.transposes[0]] + [self.transposes[1]] * self.count
        return [
            np.ascontiguousarray(array.mT) if flag == "t" else array
            for array, flag in zip([a, *matrices], flags, strict=True)
        ]

    def exact(self):
        a, *matrices = (factor.astype(np.float64) for factor in self.factors())
        return [a @ b for b in matrices]

    def gemm(self, a, *matrices, **options):
        flags = {f"transpose_{x}": t == "t" for x, t in zip("ab", self.transposes, strict=True)}
        return cutlass_gemm(a, matrices if self.count > 1 else matrices[0], **flags, **options)


def in_layout(matrix, layout):
    if layout is None:
        return matrix
    if isinstance(layout, ColumnMajor):
        return matrix.mT
    return np.stack(np.split(matrix, matrix.shape[-1] // layout.k, axis=-1), axis=-3)


def check(product, config, epilogue=None, operands=(), *, uses=(), whole_gpu=False, **options):
    """Checks `epilogue(*products, *operands)`, which must suit NumPy as well, exactly.

    `config` may be a main loop's name. Each of `uses` must occur in the kernels' source.
    """
    __tracebackhide__ = True
    config = GemmConfig(kernel=config) if isinstance(config, str) else config
    finish = epilogue or (lambda z: z)

    def function(factors, operands):
        return product.gemm(
            *factors, epilogue=lambda *z: finish(*z, *operands), config=config, **options
        )

    needs_x64 = any(x.dtype.itemsize == 8 for x in [*product.factors(), *operands])
    with recording() as launches, jax.enable_x64(needs_x64 or jax.config.jax_enable_x64):
        try:
            actual = run(function, product.stored(), operands, whole_gpu=whole_gpu)
            expected = finish(*product.exact(), *map(widen, operands))
            assert_matches(actual, in_layout(expected, options.get("out_layout")))
        except Exception as error:
            error.add_note(f"{product}\n{config}")
            raise
        for word in uses:
            assert any(word in launch.source.text for launch in launches), f"no kernel has {word}"
    return actual


def launch(source, inputs, outputs, fields, *, blocks=1, threads=32, cluster=1, shared_bytes=0):
    """Runs a kernel that a test wrote itself. Buffers count the inputs and then the outputs."""
    where = current_target()
    step = plan.Launch(source, blocks, threads, cluster, shared_bytes, tuple(fields))
    needs = [(array.size * array.dtype.itemsize, 16) for array in [*inputs, *outputs]]
    steps, images = plan.encode([step], needs, where.compile)
    call = jax.ffi.ffi_call(where.call_name, outputs)
    return jax.device_get(
        jax.jit(lambda *arrays: call(*arrays, plan=steps, images=images))(*inputs)
    )
