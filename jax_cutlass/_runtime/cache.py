"""Compiled kernels, kept in memory and on disk."""

import functools
from hashlib import sha256

from jax_cutlass._kernels.source import Source
from jax_cutlass._runtime import nvrtc
from jax_cutlass._runtime.headers import headers_digest
from jax_cutlass._runtime.storage import cache_folder, publish

_DIGEST_BYTES = 32


@functools.lru_cache(maxsize=1024)
def cubin_for(source: Source, architecture: str) -> bytes:
    """Compiles a kernel, or finds it in the cache folder.

    A file there holds the cubin's SHA-256 and then the cubin. One that does not match is rebuilt.
    """
    identity = (source, architecture, nvrtc.OPTIONS, nvrtc.version(), headers_digest())
    path = cache_folder() / "kernels" / f"{sha256(repr(identity).encode()).hexdigest()}.bin"
    try:
        entry = path.read_bytes()
    except OSError:
        entry = b""
    cubin = entry[_DIGEST_BYTES:]
    if not cubin or sha256(cubin).digest() != entry[:_DIGEST_BYTES]:
        cubin = nvrtc.compile_source(source, architecture).cubin
        publish(path, sha256(cubin).digest() + cubin)
    return cubin
