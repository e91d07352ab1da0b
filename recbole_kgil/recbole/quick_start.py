"""RecBole's `quick_start` on current Ray, and our models in `get_model` and `get_trainer`."""

import os
import pickle
import sys
from collections.abc import Callable, Iterator
from contextlib import chdir, suppress
from functools import partial
from importlib.machinery import ModuleSpec
from pathlib import Path
from types import ModuleType
from typing import Any

import recbole.quick_start
import recbole.trainer
from ray import cloudpickle
from ray.tune.trainable.trainable_fn_utils import _in_tune_session
from recbole.quick_start import quick_start

from recbole_kgil.errors import OptionError
from recbole_kgil.options.kgil import KGILOptions
from recbole_kgil.recbole.patches import Patch
from recbole_kgil.registry import (
    ModelEntry,
    add_entry,
    find_model,
    get_model_class,
    list_user_entries,
)

original_objective_function = quick_start.objective_function
original_load_data_and_model = quick_start.load_data_and_model


class _WorkerSetup:
    """Calls `plug_in`, and registers the user's models, in any process that unpickles it.

    It also replaces `ray.tune` in RecBole's objective, which would report test scores to the
    search. An objective that was imported before `plug_in` carries it to a worker that way.
    """

    def __init__(self, plug_in: Callable[[], None]) -> None:
        self.plug_in = plug_in

    def report(self, **test_result: float) -> None:
        """Ignore the test scores."""

    def __reduce__(self) -> tuple[Any, ...]:
        entries = []
        for entry in list_user_entries():
            with suppress(pickle.PicklingError, TypeError):  # the search may not use it
                entries.append(cloudpickle.dumps(entry))
        return _set_up_worker, (self.plug_in, entries)


def _set_up_worker(plug_in: Callable[[], None], entries: list[bytes]) -> _WorkerSetup:
    plug_in()
    for entry in entries:
        with suppress(ImportError):  # a trial that needs it reports an unknown model
            add_entry(cloudpickle.loads(entry))
    return _WorkerSetup(plug_in)


def _run_trial(
    setup: _WorkerSetup,
    config_dict: dict[str, Any] | None = None,
    config_file_list: list[str] | None = None,
    saved: bool = True,
) -> dict[str, Any]:
    """Call RecBole's `objective_function`.

    Under Ray Tune, relative paths resolve as in the driver, each trial saves in its own directory,
    and a metric's plain name is its validation score.
    """
    if not _in_tune_session():
        return original_objective_function(config_dict, config_file_list, saved)
    settings = {"checkpoint_dir": str(Path("saved").resolve())} | (config_dict or {})
    with chdir(os.environ.get("TUNE_ORIG_WORKING_DIR", ".")):
        result = original_objective_function(settings, config_file_list, saved)
    return result | dict(result["best_valid_result"] or {})


def _find_plugin_entry(name: str) -> ModelEntry | None:
    """Return the entry of KGIL or of a subclass of it, or None for any other name."""
    with suppress(OptionError):
        if issubclass((entry := find_model(name)).declared_options, KGILOptions):
            return entry
    return None


def _get_model_attribute(name: str) -> type:
    if name.startswith("_") or not _find_plugin_entry(name):
        raise AttributeError(name)
    return get_model_class(name)


def _get_trainer_attribute(name: str) -> type:
    """Resolve `recbole.trainer.<model>Trainer`, where `get_trainer` looks for a model's trainer."""
    if name.endswith("Trainer") and (entry := _find_plugin_entry(name.removesuffix("Trainer"))):
        return entry.trainer_class
    raise AttributeError(f"module 'recbole.trainer' has no attribute {name!r}")


class _ModelFinder:
    """An import hook for `get_model`, which imports a module that is named after the model."""

    @classmethod
    def find_spec(cls, name: str, *search_locations: Any) -> ModuleSpec | None:
        package, _, model = name.rpartition(".")
        if package == "recbole.model.knowledge_aware_recommender" and _find_plugin_entry(model):
            return ModuleSpec(name, cls)  # type: ignore[arg-type]
        return None

    @staticmethod
    def create_module(spec: ModuleSpec) -> None:
        return None

    @staticmethod
    def exec_module(module: ModuleType) -> None:
        vars(module)["__getattr__"] = _get_model_attribute


def install_model_finder() -> None:
    """Make RecBole's `get_model` find KGIL and its subclasses, including later ones."""
    if _ModelFinder not in sys.meta_path:
        sys.meta_path.append(_ModelFinder)


def iterate_patches(plug_in: Callable[[], None], load: Callable[..., Any]) -> Iterator[Patch]:
    """Yield the patches of `recbole.quick_start` and of the trainer lookup.

    Args:
        plug_in: The function that applies all patches, for worker processes.
        load: The replacement of `load_data_and_model`.
    """
    setup = _WorkerSetup(plug_in)
    objective = partial(_run_trial, setup)
    vars(objective)["__name__"] = "objective_function"
    yield Patch(quick_start, "tune", setup)
    for module in quick_start, recbole.quick_start:
        yield Patch(module, "objective_function", objective)
        yield Patch(module, "load_data_and_model", load)
    yield Patch(recbole.trainer, "__getattr__", _get_trainer_attribute)
