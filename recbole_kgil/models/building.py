"""Model construction, shared by training and loading."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from recbole.model.abstract_recommender import AbstractRecommender

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.errors import OptionError, RunError, translate_memory_errors
from recbole_kgil.models.baselines.recipe_adapter import RecipeAdapter
from recbole_kgil.models.protocols import SupportsPretraining
from recbole_kgil.options.baselines import CustomTableOptions
from recbole_kgil.recbole import compat
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.registry import get_model_class
from recbole_kgil.resources import get_available_memory


def check_available_memory(config: KGILConfig, splits: SplitDataset) -> None:
    """Raise `OptionError` if the model's items x items matrices exceed the available memory."""
    n_items = splits.n_items
    required = config.options.BYTES_PER_ITEM_PAIR * n_items**2
    if required > (available := get_available_memory()):
        raise OptionError(
            f"{config['model']} needs about {required / 2**30:.0f} GB for {n_items - 1:,} items"
            f" squared, and {available / 2**30:.0f} GB are available. Use ItemKNN, or fewer items."
        )


def build_model(config: KGILConfig, train: KGDataset) -> AbstractRecommender:
    """Build the model that `config` names, on the training pairs `train`.

    The generators are seeded, so what a constructor samples is the same when the run is loaded.
    """
    options, model_class = config.options, get_model_class(config.options.model)
    if isinstance(options, CustomTableOptions) and options.loss == "softmax":
        model_class = RecipeAdapter
    with compat.seed_generators(options.seed), compat.patch_removed_attributes():
        model = model_class(config, train).to(config["device"])
        if isinstance(model, SupportsPretraining) and not config.restoring:
            model.pretrain()
    return model


def convert_to_tensors(state: Any) -> Any:
    """Return `state` with its arrays, in nested dictionaries too, copied into tensors."""
    if isinstance(state, dict):
        return {key: convert_to_tensors(inner) for key, inner in state.items()}
    return torch.from_numpy(state.copy()) if isinstance(state, np.ndarray) else state


def load_weights(model: AbstractRecommender, weights: dict[str, Any]) -> None:
    """Load `weights` into `model`, or raise `RunError` if they do not match it."""
    # Format 1 stored KGILPlus's reranker under "paths.", which is not part of the module.
    state = {name: value for name, value in weights.items() if not name.startswith("paths.")}
    try:
        model.load_state_dict(convert_to_tensors(state))
    except (RuntimeError, TypeError) as error:
        cause = " ".join(str(error).split())[:300]
        raise RunError(f"The stored weights do not match the model: {cause}") from None


def restore_model(
    config: KGILConfig, splits: SplitDataset, weights: dict[str, Any]
) -> AbstractRecommender:
    """Build the model on `splits` with stored `weights`, in evaluation mode."""
    config.restoring = True
    model = build_model(config, KGDataset(config, splits))
    load_weights(model, weights)
    return model.eval().requires_grad_(False)


@contextmanager
def translate_recbole_errors(config: KGILConfig) -> Iterator[None]:
    """Raise `OptionError` for a failure in RecBole's own models, which do not check their input."""
    try:
        with translate_memory_errors():
            yield
    except (ValueError, TypeError, IndexError, KeyError, AssertionError, RuntimeError) as error:
        if not config.model_class.__module__.startswith("recbole."):
            raise
        raise OptionError(
            f"RecBole's {config['model']} cannot run with these options on this data: {error}."
            " --debug shows where it stopped."
        ) from error
