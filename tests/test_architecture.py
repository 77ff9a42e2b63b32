"""Imports point down the table in docs/architecture.md, and never in a circle."""

import ast
import graphlib
import re
from pathlib import Path

ROOT = Path(__file__).parents[1]
FILES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(
        ".__init__"
    ): path
    for path in ROOT.glob("jaxmc/**/*.py")
}


def imports(path):
    """The package's modules that a file imports as it loads, and those it may later."""
    tree = ast.parse(path.read_text(encoding="utf-8"))
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            assert node.level == 0
            for name in (f"{node.module}.{alias.name}" for alias in node.names):
                yield name if name in FILES else node.module
        elif isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)


GRAPH = {name: set(imports(path)) & set(FILES) for name, path in FILES.items()}


def test_imports_point_down():
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    rows = re.findall(r"^\| (`.*?) \|", page, re.MULTILINE)
    depths = {x: k for k, row in enumerate(rows) for x in re.findall(r"`(\w+)`", row)}

    def depth(module):
        return depths[[*module.split("."), "__init__"][1]]

    upward = [
        (a, b) for a, below in GRAPH.items() for b in below if depth(b) < depth(a)
    ]
    assert len(rows) > 3 and not upward


def test_no_import_goes_in_a_circle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(FILES)
