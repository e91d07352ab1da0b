"""The attributes that `plug_in` replaces in RecBole and its libraries."""

import os
from collections.abc import Callable
from functools import wraps
from typing import Any, NamedTuple

import numpy as np
import recbole.trainer.hyper_tuning
import recbole.trainer.trainer
import torch
from recbole.config import Config
from recbole.data.dataloader import KnowledgeBasedDataLoader

from recbole_kgil.recbole import compat
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.stock_config import drop_null_defaults, initialize_config, is_plugin_model


class Patch(NamedTuple):
    """The arguments of one `setattr` call."""

    owner: Any
    name: str
    value: Any


class _TorchCheckpointProxy:
    """Replaces `torch` in RecBole's trainer module.

    RecBole's checkpoints are pickles, which `torch.load` rejects. This loads the ones that the
    same process wrote, and no others.
    """

    written_paths: set[str] = set()

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)

    def save(self, state: Any, path: str, **keywords: Any) -> None:
        torch.save(state, path, **keywords)
        self.written_paths.add(os.path.realpath(path))

    def load(self, path: str, **keywords: Any) -> Any:
        if os.path.realpath(path) in self.written_paths:
            keywords["weights_only"] = False
        return torch.load(path, **keywords)


def _needs_our_defaults(config: Config) -> bool:
    return not isinstance(config, KGILConfig) and is_plugin_model(config.model_class)


def _wrap_config_init(original: Callable[..., None]) -> Callable[..., None]:
    @wraps(original)
    def initialize(config: Config, *args: Any, **keywords: Any) -> None:
        original(config, *args, **keywords)
        if _needs_our_defaults(config):
            initialize_config(config)

    return initialize


def _wrap_config_merge(original: Callable[[Config], dict]) -> Callable[[Config], dict]:
    @wraps(original)
    def merge_config_dicts(config: Config) -> dict:
        if _needs_our_defaults(config):
            drop_null_defaults(config)
        return original(config)

    return merge_config_dicts


def _delegate_to_general_loader(name: str) -> Patch:
    """Give the KG loader an attribute of the other loaders, as `save_dataloaders` expects."""
    attribute = property(
        lambda loader: getattr(loader.general_dataloader, name),
        lambda loader, value: setattr(loader.general_dataloader, name, value),
    )
    return Patch(KnowledgeBasedDataLoader, name, attribute)


def _suggest_untried_point(
    new_ids: list[int], domain: Any, trials: Any, seed: int, nbMaxSucessiveFailures: int = 1000
) -> list[dict[str, Any]]:
    """Replace RecBole's exhaustive search, whose random generator hyperopt no longer accepts."""
    from hyperopt import rand

    tried = [trial["misc"]["vals"] for trial in trials.trials]
    for attempt in range(nbMaxSucessiveFailures):
        proposed = rand.suggest(new_ids, domain, trials, seed + attempt)
        if proposed[0]["misc"]["vals"] not in tried:
            return proposed
    return []


PATCHES = (
    *(Patch(each.owner, each.name, each.value) for each in (compat.NUMPY_FLOAT, compat.DOK_UPDATE)),
    Patch(np, "str", str),
    Patch(Config, "compatibility_settings", lambda config: None),  # it reads removed NumPy names
    Patch(Config, "__init__", _wrap_config_init(Config.__init__)),
    Patch(Config, "_get_final_config_dict", _wrap_config_merge(Config._get_final_config_dict)),
    Patch(KnowledgeBasedDataLoader, "dataset", property(lambda loader: loader._dataset)),
    *map(_delegate_to_general_loader, ("config", "generator", "sampler")),
    Patch(recbole.trainer.trainer, "torch", _TorchCheckpointProxy()),
    Patch(recbole.trainer.hyper_tuning, "exhaustive_search", _suggest_untried_point),
)
