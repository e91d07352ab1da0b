"""Options classes that are derived from defaults: RecBole's YAML files, or a user's keywords."""

import inspect
import re
from collections.abc import Mapping
from functools import cache
from typing import Annotated, Any, ClassVar, Literal, get_args

from pydantic import BeforeValidator, NonNegativeFloat, NonNegativeInt, create_model

from recbole_kgil.options.baselines import (
    BaselineOptions,
    CustomTableOptions,
    KnowledgeOptions,
    TableOptions,
)
from recbole_kgil.options.kgil import RecipeOptions
from recbole_kgil.options.resolve import find_recbole_directory
from recbole_kgil.options.run import RunOptions
from recbole_kgil.options.stock import FIXED_OPTION_HELP, SequentialOptions, require_value
from recbole_kgil.options.types import ListOption, define_option, override_default
from recbole_kgil.options.yaml_files import parse_value, read_options_file

# `transform` is part of a model; the others name files that RecBole would unpickle.
_FIXED_KEYS = re.compile("pretrain|pre_model_path|train_method|^transform$")
_FLOAT_KEYS = re.compile("weight|drop|shrink|margin|lambda|alpha|beta")  # despite integer defaults
_INTEGER_KEYS = re.compile(r"^(n|num)_|(^|_)(size|dim|num|layers?|hops?|heads|length|k)$")
_CHOICES: dict[str, Any] = {"accum": Literal["stack", "sum"]}


def _infer_recbole_type(key: str, default: Any) -> Any:
    """Return an option's type, from the text of its default in RecBole's file."""
    if default in get_args(_CHOICES.get(key)):
        return _CHOICES[key]
    if isinstance(default, list):
        return ListOption[_infer_recbole_type(key, default[0])] if default else list  # type: ignore[misc]
    text = str(default).lower()
    if text in ("true", "false"):
        return bool
    if re.fullmatch(r"0\d+", text):  # a code, such as DMF's 01
        return str
    if text.isdigit() and (key.endswith("size") or not _FLOAT_KEYS.search(key)):
        return NonNegativeInt
    if re.fullmatch(r"(\d+\.?\d*|\.\d+)(e-?\d+)?", text):
        return NonNegativeFloat
    return str if isinstance(default, str) else Any


@cache
def build_recbole_options(name: str, base: type[RunOptions]) -> type[RunOptions]:
    """Return `base`, extended by the other keys of RecBole's YAML file for the model `name`."""
    path = find_recbole_directory() / "properties" / "model" / f"{name}.yaml"
    defaults = read_options_file(path) if path.exists() else {}
    fields: dict[str, Any] = {}
    for key, default in defaults.items():
        if _FIXED_KEYS.search(key):
            field = define_option(parse_value(default), FIXED_OPTION_HELP)
            fields[key] = Annotated[Any, require_value(default)], field
        elif key not in base.model_fields:
            field = define_option(default, f"an option of {name}")
            fields[key] = _infer_recbole_type(key, default), field
    return create_model(f"{name}Options", __base__=base, **fields)


def _infer_python_type(key: str, default: Any) -> Any:
    """Return an option's type, from a Python default. tau=1 still accepts fractions."""
    if isinstance(default, bool | float | str):
        return type(default)
    if isinstance(default, int):
        return int if _INTEGER_KEYS.search(key) else int | float
    if isinstance(default, list | tuple) and default:
        return ListOption[_infer_python_type(key, default[0])]  # type: ignore[misc]
    return Annotated[Any, BeforeValidator(parse_value)]


def derive_options(
    name: str, base: type[RunOptions], defaults: Mapping[str, Any]
) -> type[RunOptions]:
    """Return a subclass of `base` with `defaults`. A key that `base` lacks becomes an option."""
    recipe_keys = RecipeOptions.model_fields.keys() - RunOptions.model_fields.keys()
    shared = recipe_keys & defaults.keys() if issubclass(base, CustomTableOptions) else set()
    fields: dict[str, Any] = {}
    for key, default in defaults.items():
        if key in base.model_fields.keys() - shared:
            fields[key] = base.model_fields[key].annotation, override_default(base, key, default)
        else:
            field = define_option(default, f"an option of {name}")
            fields[key] = _infer_python_type(key, default), field
    if shared:
        inherited = getattr(base, "SHARED_RECIPE_OPTIONS", ())
        fields["SHARED_RECIPE_OPTIONS"] = ClassVar[tuple[str, ...]], (*inherited, *shared)
    return create_model(f"{name}Options", __base__=base, **fields)


def select_base_options(model: Any, defaults: Mapping[str, Any]) -> type[RunOptions]:
    """Return the options of a user's model that has no registered ancestor.

    A model whose `forward()` returns two embedding tables may be trained by KGIL's recipe. A
    subclass of one of RecBole's models has the keys of that model's YAML file.
    """
    ancestors = {ancestor.__name__ for ancestor in model.__mro__}
    base: type[RunOptions] = BaselineOptions
    if "SequentialRecommender" in ancestors:
        base = SequentialOptions
    elif "TableModel" in ancestors:
        base = TableOptions
    elif len(inspect.signature(model.forward).parameters) == 1 and "loss" not in defaults:
        base = CustomTableOptions
    if "KnowledgeRecommender" in ancestors:
        bases = (KnowledgeOptions,) if base is BaselineOptions else (base, KnowledgeOptions)
        base = create_model(base.__name__, __base__=bases)
    stock = (each for each in model.__mro__ if re.match(r"recbole\.model\.\w+\.", each.__module__))
    parent = next(stock, None)
    return build_recbole_options(parent.__name__, base) if parent else base
