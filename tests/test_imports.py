"""Imports go one way, and use only JAX's public modules."""

import ast
import graphlib
from pathlib import Path

import jax_cutlass
from jax_cutlass._runtime.headers import INCLUDE_FOLDER

# Each may import only itself and those before it. The public modules come last.
LAYERS = ["_epilogue", "_kernels", "_primitive", "_arguments _layouts _numerics", "_fusion"]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


PACKAGE = Path(jax_cutlass.__file__).parent
IMPORTS = {
    ".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts): set(imported_by(path))
    for path in PACKAGE.rglob("*.py")
}


def layer(module):
    part = module.split(".")[1]
    return next((i for i, names in enumerate(LAYERS) if part in names.split()), len(LAYERS))


def test_no_layer_imports_a_later_one():
    upward = [
        (module, name)
        for module, names in IMPORTS.items()
        for name in names & IMPORTS.keys()
        if layer(name) > layer(module)
    ]
    assert upward == []


def test_there_is_no_cycle():
    graph = {module: names & IMPORTS.keys() for module, names in IMPORTS.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(IMPORTS)


def test_nothing_private_or_rival_is_imported():
    barred = ("jax._src", "jax.experimental.pallas", "jax.experimental.mosaic", "triton", "tests")
    assert [name for names in IMPORTS.values() for name in names if name.startswith(barred)] == []


def test_no_cuda_folder_includes_a_later_one():
    order = ["arch", "core", "tile", "gemm", "epilogue"]
    for header in INCLUDE_FOLDER.rglob("*.h"):
        text = header.read_text()
        folders = [line.split("/")[1] for line in text.splitlines() if line.startswith("#include")]
        assert all(order.index(f) <= order.index(header.parent.name) for f in folders), header
        assert header.parent.name == "arch" or not ("asm(" in text or "asm volatile" in text)
