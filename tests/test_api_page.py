"""docs/api.md matches the docstrings."""

import inspect
import runpy

from helpers import ROOT

import recbole_kgil


def test_the_api_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs" / "write_api.py"))
    stored = script["PAGE"].read_text("utf-8")
    assert stored == script["render_page"](), "Run python docs/write_api.py"


def test_every_public_name_has_a_docstring_and_every_function_an_example():
    public = {name: getattr(recbole_kgil, name) for name in recbole_kgil.__all__}
    assert [name for name, member in public.items() if not member.__doc__] == []
    generated = [name for name, member in public.items() if member.__doc__.startswith(f"{name}(")]
    assert generated == []  # a dataclass without one gets its signature
    functions = {name: member for name, member in public.items() if inspect.isfunction(member)}
    assert [name for name, member in functions.items() if ">>>" not in member.__doc__] == []


def test_every_public_function_documents_its_parameters_result_and_errors():
    incomplete = []
    for name in recbole_kgil.__all__:
        if inspect.isfunction(function := getattr(recbole_kgil, name)):
            signature = inspect.signature(function)
            sections = ["Args:"] * bool(signature.parameters) + ["Raises:"] * (name != "plug_in")
            sections += ["Returns:"] * (signature.return_annotation not in (None, "None"))
            incomplete += [(name, each) for each in sections if each not in function.__doc__]
    assert incomplete == []
