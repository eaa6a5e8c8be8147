"""Imports go one way, and use only JAX's public modules."""

import ast
import graphlib
from pathlib import Path

import pytest

import jax_cutlass
from jax_cutlass._runtime.headers import INCLUDE_FOLDER

# Each may import only itself and those before it. The public modules come last.
LAYERS = [
    "_base",
    "_epilogue",
    "_kernels",
    "_runtime",
    "_primitive",
    "_report",
    "_calls",
    "_fusion",
]
FUSION_LAYERS = ["analysis", "pricing", "passes"]


def imported_by(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            assert node.level == 0, f"{path} has a relative import"
            yield node.module
            yield from (f"{node.module}.{alias.name}" for alias in node.names)


def module_name(path):
    parts = path.relative_to(PACKAGE.parent).with_suffix("").parts
    return ".".join(parts).removesuffix(".__init__")


PACKAGE = Path(jax_cutlass.__file__).parent
IMPORTS = {module_name(path): set(imported_by(path)) for path in PACKAGE.rglob("*.py")}


def layer(module, package, layers):
    part = module.removeprefix(f"{package}.").split(".")[0]
    return layers.index(part) if part in layers else len(layers)


def importers(prefix):
    return {
        module.removeprefix("jax_cutlass.")
        for module, names in IMPORTS.items()
        if any(name.startswith(prefix) for name in names)
    }


@pytest.mark.parametrize(
    ("package", "layers"), [("jax_cutlass", LAYERS), ("jax_cutlass._fusion", FUSION_LAYERS)]
)
def test_no_layer_imports_a_later_one(package, layers):
    modules = {module for module in IMPORTS if module.startswith(f"{package}.")}
    upward = [
        (module, name)
        for module in modules
        for name in IMPORTS[module] & modules
        if layer(name, package, layers) > layer(module, package, layers)
    ]
    assert upward == []


def test_nothing_imports_the_root():
    assert [module for module, names in IMPORTS.items() if "jax_cutlass" in names] == [
        "jax_cutlass.__main__"
    ]


def test_only_fuse_imports_fusion():
    outside = {name for name in importers("jax_cutlass._fusion") if not name.startswith("_fusion")}
    assert outside == {"_fuse"}


def test_only_compat_imports_undocumented_jax():
    documented = (
        *("jax.core", "jax.custom_derivatives", "jax.errors", "jax.extend", "jax.lax", "jax.numpy"),
        *("jax.sharding", "jax.typing", "jax.interpreters.ad", "jax.interpreters.mlir"),
        *("jax.experimental.custom_partitioning", "jax.experimental.xla_metadata"),
        "jax.ad_checkpoint",
    )
    others = {
        name
        for module, names in IMPORTS.items()
        for name in names
        if name.startswith(("jax.", "jaxlib")) and not name.startswith(documented)
        if not module.startswith("jax_cutlass._base.compat")
    }
    assert others == {"jax.interpreters"}


def test_there_is_no_cycle():
    graph = {module: (names & IMPORTS.keys()) - {module} for module, names in IMPORTS.items()}
    assert set(graphlib.TopologicalSorter(graph).static_order()) == set(IMPORTS)


def test_nothing_private_or_rival_is_imported():
    barred = ("jax._src", "jax.experimental.pallas", "jax.experimental.mosaic", "triton", "tests")
    assert [name for names in IMPORTS.values() for name in names if name.startswith(barred)] == []


def test_no_cuda_folder_includes_a_later_one():
    order = ["arch", "core", "tile", "gemm", "epilogue", "chain"]
    for header in INCLUDE_FOLDER.rglob("*.h"):
        text = header.read_text()
        folders = [line.split("/")[1] for line in text.splitlines() if line.startswith("#include")]
        assert all(order.index(f) <= order.index(header.parent.name) for f in folders), header
        assert header.parent.name == "arch" or not ("asm(" in text or "asm volatile" in text)
