"""Model lookup by name. Classes are imported on use, so options are validated without PyTorch."""

import importlib
import os
import re
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import replace
from importlib.metadata import entry_points
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from recbole_kgil.errors import OptionError, suggest_name
from recbole_kgil.options import derived, stock
from recbole_kgil.options.resolve import (
    ConfigFiles,
    merge_config_files,
    validate_options,
)
from recbole_kgil.options.run import RunOptions
from recbole_kgil.registry.entries import (
    BASELINE_TRAINER,
    BUILT_IN_MODELS,
    OPTIONS_BY_FAMILY,
    SEQUENTIAL_ADAPTER,
    STOCK_OPTIONS,
    UNSUPPORTED_MODELS,
    ModelEntry,
    define_stock,
    find_recbole_model,
    is_user_class,
    list_recbole_models,
    normalize_model_name,
    resolve_class,
)

IMPORT_VARIABLE = "RECBOLE_KGIL_IMPORT"  # passes `--import` on to child processes

_entries = {normalize_model_name(entry.name): entry for entry in BUILT_IN_MODELS}


def _find_entry_of_class(model: type) -> ModelEntry | None:
    entry = _entries.get(normalize_model_name(model.__name__))
    references = model, f"{model.__module__}:{model.__name__}"
    return entry if entry and entry.model in references else None


def _find_parent_entry(model: type) -> ModelEntry | None:
    """Return the entry of the nearest ancestor that is built in or registered."""
    return next(filter(None, map(_find_entry_of_class, model.__mro__[1:])), None)


def _build_entry(
    model: type,
    options: type[RunOptions] | None = None,
    trainer: type | None = None,
    defaults: Mapping[str, Any] = {},
) -> ModelEntry:
    name, parent = model.__name__, _find_parent_entry(model)
    if _entries.get(normalize_model_name(name)) in BUILT_IN_MODELS:
        raise OptionError(f"{name} is a built-in model. Give your class another name.")
    if options and parent and not issubclass(options, parent.declared_options):
        required = parent.declared_options.__name__
        raise OptionError(f"options={options.__name__} must subclass {required}, as {name} does.")
    inherited_trainer = parent.trainer if parent else BASELINE_TRAINER
    if trainer and not issubclass(trainer, required_trainer := resolve_class(inherited_trainer)):
        raise OptionError(f"trainer={trainer.__name__} must subclass {required_trainer.__name__}.")
    options = options or (
        parent.options if parent else derived.select_base_options(model, defaults)
    )
    if defaults:
        options = derived.derive_options(name, options, defaults)
    validate_options(options, {"model": name})
    return ModelEntry(name, model, options, trainer or inherited_trainer)


def register(
    model: type,
    options: type[RunOptions] | None = None,
    trainer: type | None = None,
    **defaults: Any,
) -> type:
    """Make a model class available by its name, to every command.

    A subclass of KGIL, or of any other model here, inherits its parent's options, trainer,
    ablations and search space. It needs this call only to add to them.

    Args:
        model: A RecBole general, knowledge or sequential model class.
        options: An options class, for limits, descriptions, a search space or ablations.
        trainer: A subclass of the trainer that the model would otherwise have.
        defaults: New options with their defaults, and new defaults for inherited options.

    Returns:
        `model`, so that `register` also works as a class decorator.

    Raises:
        OptionError: The name is that of a built-in model, a class has the wrong parent, or a
            default is invalid.

    Example:
        >>> register(MyModel, embedding_size=64, tau=1, learning_rate=0.01)  # doctest: +SKIP
    """
    families = "GeneralRecommender", "KnowledgeRecommender", "SequentialRecommender"
    if not any(base.__name__ in families for base in model.__mro__):
        raise OptionError(f"{model.__name__} must subclass one of {', '.join(families)}.")
    add_entry(_build_entry(model, options, trainer, defaults))
    return model


@contextmanager
def register_temporarily(model: str | type) -> Iterator[str]:
    """Yield a model's name. A class that is not registered is, until the block ends."""
    if isinstance(model, str):
        yield model
        return
    before = dict(_entries)
    if _find_entry_of_class(model) is None:
        register(model)
    try:
        yield model.__name__
    finally:
        _entries.clear()
        _entries.update(before)


def register_implicitly(model: type, defaults: Mapping[str, Any] = {}) -> ModelEntry:
    """Return the entry of a class, adding one if it is not registered.

    Args:
        model: A built-in model class, or a subclass of one.
        defaults: Options to add to a user's class, with their defaults.

    Raises:
        OptionError: The class has the name of another model.
    """
    entry = _find_entry_of_class(model)
    if entry is None:
        if find_recbole_model(normalize_model_name(model.__name__)):
            raise OptionError(f"{model.__name__} is a RecBole model. Give your class another name.")
        entry = replace(_build_entry(model), is_implicit=True)
    if defaults:
        options = derived.derive_options(entry.name, entry.options, defaults)
        entry = replace(entry, declared_options=options)
    add_entry(entry)
    return entry


def add_entry(entry: ModelEntry) -> None:
    """Add a user's entry to this process's registry, as on a Ray worker."""
    if not isinstance(entry.model, str):
        _entries[normalize_model_name(entry.name)] = entry


def _list_imported_subclasses() -> list[type]:
    """Return the user's module-level subclasses of built-in or registered models."""
    module = sys.modules.get("recbole.model.abstract_recommender")
    classes: list[Any] = [module.AbstractRecommender] if module else []
    for model in classes:
        classes += model.__subclasses__()
    return [
        model
        for model in dict.fromkeys(classes)
        if is_user_class(model) and _is_module_level(model) and _find_parent_entry(model)
    ]


def _is_module_level(model: type) -> bool:
    return getattr(sys.modules.get(model.__module__), model.__name__, None) is model


def list_user_entries() -> list[ModelEntry]:
    """Return the entries of the registered classes, and of the imported subclasses."""
    names = {*_entries, *(normalize_model_name(m.__name__) for m in _list_imported_subclasses())}
    entries = []
    for name in sorted(names):
        with suppress(OptionError):  # an ambiguous name is reported when it is used
            entries.append(find_model(name))
    return [entry for entry in entries if not isinstance(entry.model, str)]


def _find_subclass_entry(key: str) -> ModelEntry | None:
    entry = _entries.get(key)
    classes = [m for m in _list_imported_subclasses() if normalize_model_name(m.__name__) == key]
    if not classes or (entry and entry.model in classes):
        return entry
    if len(classes) > 1:
        modules = " and ".join(model.__module__ for model in classes)
        raise OptionError(f"{modules} both define {classes[0].__name__}. Register one of them.")
    return replace(_build_entry(classes[0]), is_implicit=True)


def find_model(name: str) -> ModelEntry:
    """Return the entry of a built-in, registered or RecBole model, or of an imported subclass.

    Args:
        name: The model's name, in any letter case.

    Raises:
        OptionError: The name is unknown, or the model cannot run here.
    """
    key = normalize_model_name(name)
    if key not in _entries:
        for plugin in entry_points(group="recbole_kgil.models"):
            if normalize_model_name(plugin.name) == key:
                plugin.load()  # importing its module registers it
    if key in _entries and not _entries[key].is_implicit:
        return _entries[key]
    if found := find_recbole_model(key):
        name, family = found
        if family not in OPTIONS_BY_FAMILY:
            raise OptionError(f"RecBole's {name} cannot run here: it is a context-aware model.")
        if name in UNSUPPORTED_MODELS:
            raise OptionError(f"RecBole's {name} cannot run here: it {UNSUPPORTED_MODELS[name]}.")
        return define_stock(name, family, STOCK_OPTIONS.get(name))
    if entry := _find_subclass_entry(key):
        return entry
    names = [entry.name for entry in _entries.values()]
    others = [other for family in OPTIONS_BY_FAMILY for other in list_recbole_models(family)]
    raise OptionError(
        f"Unknown model {name}.{suggest_name(name, names + others)} Models: {', '.join(names)}, and"
        " RecBole's other general and sequential ones. If it is your own class, import or register"
        " it first; the command takes --import=MODULE."
    )


def get_model_class(name: str) -> type:
    """Return the class of the named model, importing it if necessary."""
    entry = find_model(name)
    model = resolve_class(entry.model)
    if issubclass(entry.declared_options, stock.SequentialOptions):
        return resolve_name(SEQUENTIAL_ADAPTER)(model)
    return model


def get_trainer_class(name: str) -> type:
    """Return the trainer class that `run`, `tune` and `study` use for the named model.

    Raises:
        OptionError: The class overrides `fit`, which only RecBole's scripts call.
    """
    trainer = find_model(name).trainer_class
    if any(is_user_class(base) and "fit" in vars(base) for base in trainer.__mro__):
        raise OptionError(
            f"{trainer.__name__}.fit is only called by RecBole's scripts. Override get_stages."
        )
    return trainer


def resolve_options(
    config_files: ConfigFiles = (), overrides: Mapping[str, Any] = {}
) -> RunOptions:
    """Return validated options: the model's defaults, then the files in order, then `overrides`.

    Raises:
        OptionError: The model or an option is unknown, or a value is invalid.
    """
    values = merge_config_files(config_files, overrides)
    entry = find_model(str(values.get("model", "KGIL")))
    return validate_options(entry.options, values | {"model": entry.name})


_imported_modules: dict[str, ModuleType] = {}


def import_user_module(reference: str) -> None:
    """Import a module that defines models or channels, as `--import` does.

    Args:
        reference: The path of a .py file, or a module name. The working directory is searched too.

    Raises:
        OptionError: There is no such file or module, or another module has the file's name.
    """
    path = Path(reference).resolve() if reference.endswith(".py") else None
    name = path.stem if path else reference
    if (path and not path.is_file()) or not re.fullmatch(r"[\w-]+(\.\w+)*", name):
        raise OptionError(f"--import={reference}: must be an existing .py file or a module name.")
    if (directory := str(path.parent if path else Path.cwd())) not in sys.path:
        sys.path.append(directory)
    importlib.invalidate_caches()
    try:
        module = importlib.import_module(name)
    except ModuleNotFoundError as error:
        raise OptionError(f"--import={reference}: {error}.") from error
    if path and Path(getattr(module, "__file__", None) or "").resolve() != path:
        raise OptionError(f"--import={reference}: another module is named {name}. Rename the file.")
    _imported_modules[str(path or name)] = module
    os.environ[IMPORT_VARIABLE] = os.pathsep.join(_imported_modules)


def import_inherited_modules() -> None:
    """In a child process, import the modules that the parent was given with `--import`."""
    for reference in filter(None, os.environ.get(IMPORT_VARIABLE, "").split(os.pathsep)):
        import_user_module(reference)


def get_imported_modules() -> list[ModuleType]:
    """Return the user's modules that a worker on another machine may be unable to import."""
    classes = (each for entry in list_user_entries() for each in entry.user_classes)
    defining = (sys.modules.get(each.__module__) for each in classes)
    single_files = [module for module in defining if module and not module.__package__]
    return [*dict.fromkeys([*_imported_modules.values(), *single_files])]
