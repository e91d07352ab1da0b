"""Helpers for tests that use RecBole's own config, data and trainers."""

import logging
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

from recbole.config import Config
from recbole.data import create_dataset, data_preparation

import recbole_kgil
from recbole_kgil import registry
from recbole_kgil.api.plugin import list_patches
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.options.derived import derive_options
from recbole_kgil.recbole import compat


@contextmanager
def plug_in_temporarily():
    """Apply `plug_in` within the block only, so that no other test depends on a patch."""
    with ExitStack() as stack:
        for owner, name, value in list_patches():
            stack.enter_context(mock.patch.object(owner, name, value, create=True))
        stack.enter_context(mock.patch.object(sys, "argv", ["script.py"]))
        stack.enter_context(mock.patch.object(sys, "meta_path", list(sys.meta_path)))
        stack.enter_context(mock.patch.dict("os.environ"))
        stack.enter_context(mock.patch.object(logging.root, "handlers", []))
        stack.enter_context(mock.patch("recbole.utils.logger.init"))  # colorama wraps stdout
        stack.enter_context(mock.patch("psutil.cpu_percent", return_value=0))  # it sleeps for 1 s
        stack.callback(logging.root.setLevel, logging.root.level)
        recbole_kgil.plug_in()
        yield


def override_kgil_defaults(monkeypatch, **defaults):
    """Give KGIL and its subclasses cheaper defaults, for examples that must run as written."""
    entry = registry.find_model("KGIL")
    cheaper = replace(entry, declared_options=derive_options("KGIL", entry.options, defaults))
    monkeypatch.setattr(registry, "_entries", registry._entries | {"kgil": cheaper})
    monkeypatch.setattr(registry, "BUILT_IN_MODELS", (*registry.BUILT_IN_MODELS, cheaper))


def create_small_settings(root):
    """Write a small data set, and return options that train KGIL briefly on it."""
    synthesize("small", root, users=70, items=80, items_per_user=14, items_per_attribute=8)
    return {
        "dataset": "small",
        "data_path": str(root),
        "embedding_size": 16,
        "epochs": 4,
        "eval_step": 2,
        "generator_interval": 2,
        "n_envs": 3,
        "n_negatives": 16,
        "inv_sample_size": 16,
        "temperature": 0.2,
        "popularity": 0.3,
        "use_gpu": False,
        "show_progress": False,
        "state": "error",
    }


def prepare_script(model, settings, config_files=None, model_class=None, **changes):
    """Return the config, the loaders and the untrained model, as a RecBole script builds them."""
    config = Config(model=model, config_file_list=config_files, config_dict=settings | changes)
    with compat.seed_generators(config["seed"]):
        train, valid, test = data_preparation(config, create_dataset(config))
        built = (model_class or config.model_class)(config, train.dataset)
    return SimpleNamespace(config=config, model=built, train=train, valid=valid, test=test)
