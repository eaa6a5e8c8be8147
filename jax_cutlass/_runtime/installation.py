"""Tells one installation of the package from another."""

import functools
from hashlib import sha256
from pathlib import Path

from jax_cutlass._runtime.headers import headers_digest

_PACKAGE = Path(__file__).parents[1]


@functools.cache
def sources_digest() -> str:
    """Of all that decides what a call lowers to: the Python, the cards' profiles and the headers.

    The version would not do, as every commit between two releases has the same one.
    """
    digest = sha256(headers_digest().encode())
    for file in sorted([*_PACKAGE.rglob("*.py"), *_PACKAGE.rglob("*.json")]):
        digest.update(sha256(file.read_bytes()).digest())
    return digest.hexdigest()
