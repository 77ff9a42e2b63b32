"""Write reference.md from the docstrings of the public interface."""

import importlib
import inspect
import re
import textwrap
from pathlib import Path

MODULES = (
    *("", ".problems", ".solvers", ".penalties", ".features", ".datafits", ".sampling"),
    *(".theory", ".sweeps", ".plots", ".sklearn"),
)
# Only functions make the other classes, so their constructors are not promised.
BUILT_BY_USERS = {
    *("Features", "Huber", "Hyperparameter", "Logistic", "LowRankImputer"),
    *("Marginals", "Params", "Poisson", "Sample", "Squared", "Tuner", "Weights"),
    *("Censored", "Log", "MCP", "Nuclear", "PSD", "Pair", "Truncated"),
}
PAGE = Path(__file__).with_name("reference.md")
INTRODUCTION = """# Reference

`make reference` writes this page from the docstrings. Whatever is not here is private,
and so is the constructor of a class that is shown without one.
The examples assume `import jax, jax.numpy as jnp, jaxmc`.
"""


def public():
    """Each public module, function and class, under its full name."""
    seen = set()
    for module in (importlib.import_module(f"jaxmc{name}") for name in MODULES):
        yield module.__name__, module
        for name in sorted(module.__all__, key=lambda name: (name[0].isupper(), name)):
            if not (inspect.ismodule(item := getattr(module, name)) or item in seen):
                seen.add(item)
                yield f"{module.__name__}.{name}", item


def call(name, function):
    """The signature, without annotations."""
    signature = inspect.signature(function)
    parameters = [
        p.replace(annotation=p.empty)
        for p in signature.parameters.values()
        if p.name != "self" and not p.name.startswith("_")
    ]
    text = str(inspect.Signature(parameters))
    return name + re.sub(r"<\w+ (\w+)[^>]*>", r"\1", text)


def markdown(docstring):
    """Headed sections become lists, and examples code."""
    prose, *sections = re.split(r"^(\w+):\n", docstring, flags=re.MULTILINE)
    parts = [prose.strip()]
    for heading, indented in zip(sections[::2], sections[1::2], strict=True):
        body = textwrap.dedent(indented).strip()
        if heading == "Example":
            parts.append(f"```pycon\n{body}\n```")
        elif heading == "Returns":
            parts.append(f"Returns: {body}")
        else:
            parts.append(re.sub(r"^(\w[\w, ]*):", r"- `\1`:", body, flags=re.MULTILINE))
    return "\n\n".join(parts)


def members(kind):
    for name, member in vars(kind).items():
        if isinstance(member, property):
            head = name
        elif inspect.isfunction(member):
            head = call(name, member)
        else:
            continue
        if not name.startswith("_") and member.__doc__:
            text = markdown(inspect.getdoc(member))
            yield f"- **`{head}`**: {textwrap.indent(text, '  ').lstrip()}"


def section(name, item):
    text = markdown(inspect.getdoc(item))
    if inspect.ismodule(item):
        return f"## {name}\n\n{text}\n"
    if not inspect.isclass(item):
        return f"### {name}\n\n`{call(item.__name__, item)}`\n\n{text}\n"
    if hasattr(item, "__members__"):
        text = f"`{'`, `'.join(item.__members__)}`\n\n{text}"
    elif item.__name__ in BUILT_BY_USERS:
        text = f"`{call(item.__name__, item)}`\n\n{text}"
    return "\n\n".join([f"### {name}", text, *members(item)]) + "\n"


def page():
    return "\n".join([INTRODUCTION, *(section(*pair) for pair in public())])


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
