"""Imports point down the tables in docs/architecture.md, and never in a circle."""

import ast
import graphlib
import re
import subprocess
import sys
from pathlib import Path

import pytest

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


def depths_in(package):
    """Read the row of each part of a package from its table."""
    page = (ROOT / "docs/architecture.md").read_text(encoding="utf-8")
    table = page.split(f"| in {package.replace('.', '/')}/ |")[1].split("\n\n")[0]
    rows = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    return {x: k for k, row in enumerate(rows) for x in re.findall(r"`(.+?)`", row)}


def part_of(package, module):
    """Return the file or folder directly in the package that holds a module, if any."""
    if not f"{module}.".startswith(f"{package}."):
        return None
    return f"{module}.__init__".removeprefix(f"{package}.").split(".")[0]


@pytest.mark.parametrize("package", ["jaxmc", "jaxmc._methods"])
def test_imports_point_down(package):
    depths = depths_in(package)
    parts = {x: part for x in FILES if (part := part_of(package, x))}
    assert set(depths) - {"*"} <= set(parts.values())
    depth = {x: depths[part if part in depths else "*"] for x, part in parts.items()}
    upward = [
        (a, b) for a in parts for b in GRAPH[a] & set(parts) if depth[b] < depth[a]
    ]
    assert len(set(depth.values())) > 2 and not upward


@pytest.mark.parametrize("method", ["convex", "gaussian"])
def test_only_the_choice_and_the_storage_know_a_method(method):
    own = {x for x in FILES if part_of("jaxmc._methods", x) == method}
    importers = {x for x in set(FILES) - own if GRAPH[x] & own}
    assert importers == {"jaxmc._methods.choosing", "jaxmc._model.storage"}


def test_filling_a_table_imports_no_jax(user_environment):
    """The narrow table goes to the ensemble, and the wide one to the factor model."""
    program = """
import sys, jaxmc, numpy as np, pandas as pd
rng = np.random.default_rng(0)
for width in (6, 50):
    table = rng.normal(size=(80, 2)) @ rng.normal(size=(2, width))
    table += 0.1 * rng.normal(size=table.shape)
    table[:, 1:][rng.random((80, width - 1)) < 0.4] = np.nan
    assert jaxmc.complete(pd.DataFrame(table)).notna().all(axis=None)
assert not {"jax", "jaxlib"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", program], check=True, env=user_environment)


def test_no_import_goes_in_a_circle():
    assert set(graphlib.TopologicalSorter(GRAPH).static_order()) == set(FILES)


def test_code_for_both_libraries_assigns_to_no_array():
    """NumPy's ``+=`` would change an array that a caller still holds."""
    shared = [
        path for x, path in FILES.items() if "jaxmc._numerics.backend" in GRAPH[x]
    ]
    in_place = [
        f"{path.name}:{node.lineno}"
        for path in shared
        for node in ast.walk(ast.parse(path.read_text(encoding="utf-8")))
        if isinstance(node, ast.AugAssign) and "_sweeps" not in path.parts
    ]
    assert len(shared) > 30 and not in_place
