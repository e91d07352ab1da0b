"""Rankers that call a PyTorch module, for models that cannot be reduced to arrays."""

import threading
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np
import torch
from numpy import ndarray
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender
from torch import Tensor

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.models.building import restore_model
from recbole_kgil.options.run import RunOptions
from recbole_kgil.recbole import compat
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.protocols import Ranker
from recbole_kgil.scoring.stored import stored_as
from recbole_kgil.store.inputs import resolve_stored_options

_SCORING_LOCK = threading.RLock()  # models cache vectors, and share PyTorch's generator


def compute_all_scores(model: AbstractRecommender, users: Tensor, n_items: int) -> Tensor:
    """Return scores (users, items). A model without `full_sort_predict` scores pair by pair."""
    try:
        scores = model.full_sort_predict(Interaction({model.USER_ID: users}))
    except NotImplementedError:
        user, item = torch.cartesian_prod(users, torch.arange(n_items, device=users.device)).T
        scores = model.predict(Interaction({model.USER_ID: user, model.ITEM_ID: item}))
    return scores.reshape(len(users), n_items)


@dataclass(frozen=True, eq=False)
class ModuleRanker(Ranker):
    """Scores by user index. Loading it rebuilds the model on the log's positive interactions."""

    kind: ClassVar[str] = "module"

    log: InteractionLog
    options: dict[str, Any] = stored_as("options")
    weights: dict[str, Any] = stored_as("weights")
    n_users: int = stored_as("n_users")
    n_items: int = stored_as("n_items")

    @classmethod
    def from_model(
        cls, model: AbstractRecommender, options: RunOptions, log: InteractionLog
    ) -> "ModuleRanker":
        """Return the ranker of `model`, which was built on the rows of `log`."""
        compat.clear_cached_vectors(model)
        ranker = cls(log, options.dump_settings(), model.state_dict(), model.n_users, model.n_items)
        vars(ranker)["module"] = model.eval()
        return ranker

    @cached_property
    def module(self) -> AbstractRecommender:
        """The model, built on first use."""
        data, empty = self.log.data, self.log.data.events[:0]
        splits = SplitDataset(
            data.users,
            data.knowledge,
            data.events,
            empty,
            empty,
            self.n_users,
            self.n_items,
            order=self.log.task.key,
            repeatable=self.log.repeatable,
        )
        return restore_model(KGILConfig(resolve_stored_options(self.options)), splits, self.weights)

    @property
    def scores_per_block(self) -> int:
        return self.options["eval_batch_size"]

    def compute_module_scores(self, histories: Histories, users: ndarray) -> Tensor:
        """Return scores (rows, items). `users` has index 0 for users newer than the model."""
        indices = torch.from_numpy(users).to(self.module.device)
        return compute_all_scores(self.module, indices, self.n_items)

    def compute_scores(self, histories: Histories) -> ndarray:
        users = np.where(histories.user < self.n_users, histories.user, 0)
        with _SCORING_LOCK, torch.no_grad(), torch.random.fork_rng([]):
            torch.default_generator.manual_seed(0)  # ADMMSLIM breaks ties at random
            scores = self.compute_module_scores(histories, users)
        return np.array(scores.cpu().numpy(), np.float32, order="C")


@dataclass(frozen=True, eq=False)
class SequenceRanker(ModuleRanker):
    """Scores from each user's latest events, with a `SequentialAdapter`."""

    kind: ClassVar[str] = "sequence"

    @property
    def supports_incremental_update(self) -> bool:
        return True

    def compute_module_scores(self, histories: Histories, users: ndarray) -> Tensor:
        return self.module.score_next_items(histories.events, users)
