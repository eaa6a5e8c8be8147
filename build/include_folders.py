"""Prints, as a CMake list, the folders that hold XLA's FFI headers and cuda.h."""

import sys
from pathlib import Path


def folder_holding(header: str, folders: list[str], package: str) -> Path:
    """Searches the import path without importing: the build needs only the packages' headers."""
    for root in sys.path:
        for folder in folders:
            if Path(root, folder, header).is_file():
                return Path(root, folder)
    sys.exit(f"Cannot find {header}. Install it with: pip install {package}")


if __name__ == "__main__":
    xla = folder_holding("xla/ffi/api/ffi.h", ["jaxlib/include"], "jaxlib")
    cuda = folder_holding(
        "cuda.h", ["nvidia/cu13/include", "nvidia/cuda_runtime/include"], "nvidia-cuda-runtime"
    )
    print(f"{xla};{cuda}")
