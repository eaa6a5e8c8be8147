"""Where the CUDA headers are, and a digest of them for the keys of caches."""

import functools
from hashlib import sha256
from pathlib import Path

_PACKAGE = Path(__file__).parents[1]
# A wheel has the headers inside the package, and a checkout has them beside it.
INCLUDE_FOLDER = (
    _PACKAGE / "include" if (_PACKAGE / "include").is_dir() else _PACKAGE.parent / "cuda/include"
)


@functools.cache
def headers_digest() -> str:
    digest = sha256()
    for header in sorted(INCLUDE_FOLDER.rglob("*.h")):
        digest.update(header.read_bytes())
    return digest.hexdigest()
