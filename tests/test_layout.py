"""A test module can be changed, renamed or deleted without breaking another."""

import ast

from tests.processes import ROOT


def imports_in(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from (f"{node.module or ''}.{alias.name}" for alias in node.names)


def test_nothing_imports_a_test_module():
    test_modules = {path.stem for path in ROOT.glob("tests/**/test_*.py")}
    found = [
        f"{path.relative_to(ROOT)} imports {name}"
        for path in ROOT.glob("tests/**/*.py")
        for name in imports_in(path)
        if test_modules.intersection(name.split("."))
    ]
    assert found == [], "Move what they share to a helper module or a conftest.py."
