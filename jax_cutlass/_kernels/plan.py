"""A launch plan, and its bytes. cuda/ffi/plan.cc reads them, and docs/formats.md lists them."""

import struct
import zlib
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from hashlib import sha256

from jax_cutlass._base.integers import round_up
from jax_cutlass._kernels.parameter import TENSOR_MAP_WORDS, Counter, Field, Pointer, TensorMap
from jax_cutlass._kernels.source import Source

PLAN_VERSION = 3
_LAUNCH_STEP = 1


@dataclass(frozen=True)
class Launch:
    source: Source
    blocks: int
    threads: int
    cluster: int
    shared_bytes: int
    # The kernel's parameter. A tensor map takes 16 words, and anything else one.
    fields: tuple[Field, ...]


def _words(*values: int) -> bytes:
    return struct.pack(f"<{len(values)}q", *values)


def _text(data: bytes) -> bytes:
    return _words(len(data)) + data.ljust(round_up(len(data), 8), b"\0")


def _pairs(pairs: Sequence[tuple[int, int]]) -> bytes:
    return _words(len(pairs), *(value for pair in pairs for value in pair))


def _parameter(fields: Sequence[Field]) -> bytes:
    words: list[int] = []
    pointers, maps, counters = [], [], []
    for field in fields:
        if isinstance(field, TensorMap):
            # The swizzle spans a box's line. One of 16 bytes is none.
            swizzle = field.box[0] * field.element_bytes if field.is_swizzled else 16
            element = (field.element_bytes, field.rounds_to_tf32)
            shape = (*field.sizes, *field.stride_bytes, *field.box)
            maps.append(_words(len(words), field.buffer, *element, *shape, swizzle))
            words += [field.offset_bytes] + [0] * (TENSOR_MAP_WORDS - 1)
        elif isinstance(field, Pointer):
            pointers.append(_words(len(words), field.buffer))
            words.append(field.offset_bytes)
        elif isinstance(field, Counter):
            counters.append(_words(len(words)))
            words.append(0)
        else:
            words.append(field)
    slots = (_words(len(own)) + b"".join(own) for own in (pointers, maps, counters))
    return _text(_words(*words)) + b"".join(slots)


def encode(
    launches: Sequence[Launch],
    buffers: Sequence[tuple[int, int]],
    compile_source: Callable[[Source], bytes],
    in_place: Sequence[tuple[int, int]] = (),
) -> tuple[bytes, bytes]:
    """The plan, and the kernels that it points into.

    Each of `buffers` is a size and an alignment in bytes. Each of `in_place` is an operand's
    buffer, and that of a result which may lie exactly over it.
    """
    parts = [_pairs(buffers), _pairs(in_place), _words(len(launches))]
    images = b""
    for launch in launches:
        image = compile_source(launch.source)
        if image not in images:
            images += image
        parts += [
            _words(_LAUNCH_STEP),
            _text(launch.source.kernel_name.encode()),
            _text(sha256(image).digest()),
            _words(images.index(image), len(image), zlib.crc32(image)),
            _words(launch.blocks, launch.threads, launch.cluster, launch.shared_bytes),
            _parameter(launch.fields),
        ]
    body = b"".join(parts)
    return _words(PLAN_VERSION, zlib.crc32(body)) + body, images
