"""Every example in the docstrings and the manual runs."""

import doctest
import importlib
import inspect
import pkgutil
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import jax
import pytest
from cases import slow

import jaxmc

pytestmark = pytest.mark.usefixtures("without_x64")

ROOT = Path(__file__).parents[1]
EXAMPLE = re.compile(r"```python\n(.*?)```", re.DOTALL)
PAGES = [*sorted(ROOT.glob("*.md")), *sorted(ROOT.glob("docs/*.md"))]
MODULES = [
    importlib.import_module(found.name)
    for found in pkgutil.walk_packages(jaxmc.__path__, "jaxmc.")
    if not found.name.endswith("__main__")
]
DOCSTRINGS = [t for m in MODULES for t in doctest.DocTestFinder().find(m) if t.examples]


@pytest.mark.slow
@pytest.mark.parametrize("test", DOCSTRINGS, ids=lambda test: test.name)
def test_docstring(test):
    test.globs = {"jax": jax, "jnp": jax.numpy, "jaxmc": jaxmc}
    assert not doctest.DocTestRunner().run(test).failed


def anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text(encoding="utf-8"), re.MULTILINE)
    return [re.sub(r"[^\w -]", "", x.lower()).replace(" ", "-") for x in headings]


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_the_links_of_a_page_lead_somewhere(page):
    text = page.read_text(encoding="utf-8")
    for target, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", text):
        path = page.parent / (target or page.name)
        assert path.exists() and (not anchor or anchor in anchors(path)), (
            target,
            anchor,
        )


@pytest.mark.parametrize(
    "page",
    [
        page if page.name == "README.md" else slow(page)
        for page in PAGES
        if EXAMPLE.search(page.read_text(encoding="utf-8"))
    ],
    ids=lambda page: page.name,
)
def test_the_examples_of_a_page_run(page, tmp_path, monkeypatch):
    text = page.read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        exec("\n".join(EXAMPLE.findall(text)), {"__name__": "example"})


def test_the_reference_is_current_and_every_function_has_an_example():
    reference = runpy.run_path(str(ROOT / "docs/reference.py"))
    text = reference["PAGE"].read_text(encoding="utf-8")
    assert text == reference["page"](), "Run make reference."
    for name, item in reference["public"]():
        is_function = callable(item) and not inspect.isclass(item)
        assert not is_function or ">>>" in item.__doc__, name


def test_the_changelog_starts_with_this_version():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text(encoding="utf-8"))
    changelog = (ROOT / "CHANGELOG.md").read_text(encoding="utf-8")
    versions = re.findall(r"^## (\d\S*)", changelog, re.MULTILINE)
    assert versions[0] == project["project"]["version"]


@pytest.mark.slow
def test_import_is_light_and_changes_no_setting(user_environment):
    program = (
        "import sys, jax; before = dict(jax.config.values); import jaxmc;"
        "assert all(jax.config.values[k] == v for k, v in before.items());"
        "assert not {'pandas', 'matplotlib', 'tqdm'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True, env=user_environment)
