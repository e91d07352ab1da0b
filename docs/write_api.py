"""Write api.md, beside this file, from the docstrings of the package's public names."""

import ast
import inspect
import re
import textwrap
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Any

import recbole_kgil

PAGE = Path(__file__).with_name("api.md")
INTRODUCTION = """# API reference

Every name here is in `recbole_kgil`. `python docs/write_api.py` writes this page from their
docstrings."""

_LIST_HEADINGS = ("Args:", "Attributes:", "Raises:")


def _render_entries(body: str) -> str:
    entries = re.split(r"\n(?=\S)", body)
    described = (" ".join(entry.split()).partition(": ") for entry in entries)
    return "\n".join(f"- `{name}`: {description}" for name, _, description in described)


def _render_example(text: str) -> str:
    language = "pycon" if text.startswith(">>>") else "python"
    return f"```{language}\n{text}\n```"


def _render_docstring(docstring: str) -> Iterator[str]:
    """Yield a docstring's paragraphs as Markdown. An indented one is a list or code."""
    for paragraph in re.split(r"\n\n(?=\S)", inspect.cleandoc(docstring)):
        first_line, *rest = re.split(r"\n+(?=    |>>>)", paragraph, maxsplit=1)
        body = textwrap.dedent("".join(rest))
        if paragraph.startswith(">>>"):
            yield _render_example(paragraph)
        elif first_line in _LIST_HEADINGS:
            if first_line == "Raises:":
                yield first_line
            yield _render_entries(body)
        elif first_line in ("Returns:", "Yields:"):
            yield f"{first_line} {' '.join(body.split())}"
        else:
            if first_line not in ("Example:", "Examples:"):
                yield first_line
            if body:
                yield _render_example(body)


def _render_signature(function: Any) -> str:
    """Return the signature as in the source, so that types keep their short names."""
    source = textwrap.dedent(inspect.getsource(function))
    definition = ast.parse(source).body[0]
    assert isinstance(definition, ast.FunctionDef)
    lines = source.splitlines()[definition.lineno - 1 : definition.body[0].lineno - 1]
    text = re.sub(r"(?<=\()(\s*)self(,\s*)?", r"\1", "\n".join(lines))
    if "**parameters: Any" in text:  # spell out what `declare_parameters` added
        explicit = {argument.arg for argument in definition.args.args + definition.args.kwonlyargs}
        parameters = inspect.signature(function).parameters
        added = [str(each) for name, each in parameters.items() if name not in explicit]
        declared = ast.unparse(definition.args).removeprefix("self, ").rpartition(", **")[0]
        items = [declared, *["*"] * (not definition.args.kwonlyargs), *added]
        body = textwrap.fill(", ".join(items), 96, initial_indent="    ", subsequent_indent="    ")
        text = f"{definition.name}(\n{body}\n) -> {ast.unparse(definition.returns)}"
    return f"```text\n{text.removeprefix('def ').removesuffix(':')}\n```"


def _render_members(class_: type) -> Iterator[str]:
    """Yield the sections of a class's documented properties, and of its methods with examples."""
    for name, member in vars(class_).items():
        if name.startswith("_") or not member.__doc__:
            continue
        if isinstance(member, property | cached_property):
            yield f"#### {class_.__name__}.{name}"
            yield from _render_docstring(member.__doc__)
        elif inspect.isfunction(member) and ">>>" in member.__doc__:
            yield f"#### {class_.__name__}.{name}"
            yield _render_signature(member)
            yield from _render_docstring(member.__doc__)


def _extends_recbole(class_: type) -> bool:
    return any(base.__module__.startswith("recbole.") for base in class_.__mro__)


def _render_section(name: str, member: Any) -> Iterator[str]:
    yield f"### {name}"
    if not inspect.isclass(member):
        yield _render_signature(member)
    if member.__doc__:
        yield from _render_docstring(member.__doc__)
    # The methods of a model or a trainer are RecBole's interface, and the method's equations.
    if inspect.isclass(member) and not _extends_recbole(member):
        yield from _render_members(member)


def _get_heading(member: Any) -> str:
    if not inspect.isclass(member):
        return "Functions"
    return "Errors" if issubclass(member, Exception) else "Classes"


def _build_anchors(public: dict[str, Any]) -> dict[str, str]:
    """Return each name's anchor. The function study comes first, so the class Study is study-1."""
    return {
        name: name.lower() + ("-1" if name != name.lower() and name.lower() in public else "")
        for name in public
    }


def render_page() -> str:
    public = {name: getattr(recbole_kgil, name) for name in sorted(recbole_kgil.__all__)}
    anchors = _build_anchors(public)
    contents = []
    sections = []
    for heading in "Functions", "Classes", "Errors":
        names = [name for name, member in public.items() if _get_heading(member) == heading]
        contents.append(
            f"- {heading}: " + ", ".join(f"[{name}](#{anchors[name]})" for name in names)
        )
        sections.append(f"## {heading}")
        for name in names:
            sections += _render_section(name, public[name])
    return "\n\n".join([INTRODUCTION, "\n".join(contents), *sections]) + "\n"


if __name__ == "__main__":
    PAGE.write_text(render_page(), encoding="utf-8")
