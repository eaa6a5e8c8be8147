"""Launch plans for the handler: the stored ones, and new ones in any version of the format."""

import struct
import zlib
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np

from jax_cutlass import GemmConfig
from jax_cutlass._kernels import plan
from tests.lowered import lower_for_cuda
from tests.processes import ROOT


def with_checksum(body):
    return struct.pack("<2q", plan.PLAN_VERSION, zlib.crc32(body)) + body


SQUARE = jax.ShapeDtypeStruct((512, 512), jnp.bfloat16)
HOPPER, WARP = (GemmConfig(kernel=kernel, split_k=1) for kernel in ("hopper", "warp"))


def planned(function, count):
    """The launches and the buffers of a function of `count` square matrices."""
    with mock.patch.object(plan, "encode", wraps=plan.encode) as encode:
        lower_for_cuda(function, *[SQUARE] * count)
    return encode.call_args.args[:2]


def encoded(launches, needs, version, in_place=()):
    steps, images = plan.encode(launches, needs, lambda source: b"kernel", in_place)
    if version == 1:
        # It had no count of in-place pairs after its buffers.
        end = 24 + 16 * len(needs)
        steps = struct.pack("<q", 1) + with_checksum(steps[16:end] + steps[end + 8 :])[8:]
    return steps, images


def stored(name):
    """The steps, the images and the buffers' sizes of a plan in tests/stored/plans."""
    with np.load(ROOT / f"tests/stored/plans/{name}.npz") as file:
        return file["plan"].tobytes(), file["images"].tobytes(), file["buffer_bytes"].tolist()
