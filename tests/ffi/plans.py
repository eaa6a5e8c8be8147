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
    def encode(launches):
        return plan.encode(launches, needs, lambda source: b"kernel", in_place)

    steps, images = encode(launches)
    body = steps[16:]
    if version < 3:
        # A step did not end with a count of counters.
        for count in range(len(launches), 0, -1):
            end = len(encode(launches[:count])[0]) - 16
            assert body[end - 8 : end] == bytes(8)
            body = body[: end - 8] + body[end:]
    if version < 2:
        # There was no count of in-place pairs after the buffers.
        end = 8 + 16 * len(needs)
        body = body[:end] + body[end + 8 :]
    return struct.pack("<q", version) + with_checksum(body)[8:], images


def stored(name):
    """The steps, the images and the buffers' sizes of a plan in tests/stored/plans."""
    with np.load(ROOT / f"tests/stored/plans/{name}.npz") as file:
        return file["plan"].tobytes(), file["images"].tobytes(), file["buffer_bytes"].tolist()
