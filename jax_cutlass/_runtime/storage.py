"""The folder of compiled kernels and tuning results, which many processes may share."""

import os
import tempfile
import warnings
from pathlib import Path

import platformdirs

CACHE_VARIABLE = "JAX_CUTLASS_CACHE_DIR"

_unwritable: set[Path] = set()


def cache_folder() -> Path:
    folder = os.environ.get(CACHE_VARIABLE) or platformdirs.user_cache_dir("jax_cutlass")
    return Path(os.path.expanduser(folder))


def publish(path: Path, data: bytes) -> None:
    """Makes a file in the cache appear whole or not at all. Warns once if it cannot."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
            draft = Path(scratch, path.name)
            draft.write_bytes(data)
            draft.replace(path)
    except OSError as error:
        folder = cache_folder()
        if folder not in _unwritable:
            _unwritable.add(folder)
            warnings.warn(
                f"jax_cutlass cannot write to {folder} ({error}), so every process will compile "
                f"and tune again. Set {CACHE_VARIABLE} to a writable folder.",
                stacklevel=2,
            )
