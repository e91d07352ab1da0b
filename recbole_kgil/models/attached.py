"""Base class of models whose training has stages beyond gradient descent on one loss."""

from typing import Any

import numpy as np
import torch
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_kgil.errors import OptionError
from recbole_kgil.models.vectors import VectorRecommender
from recbole_kgil.scoring.scorer import Scorer


class ScorerBackedModel(VectorRecommender):
    """Predicts with the scorer that its trainer attaches, until the weights change.

    Without a scorer it uses its vectors: RecBole calls `predict` on a new model, to count FLOPs.
    """

    TRAINER_NAME: str  # the trainer that runs all of its stages
    _scorer: Scorer | None = None

    def attach_scorer(self, scorer: Scorer) -> None:
        """Make `predict` and `full_sort_predict` use `scorer`."""
        self._scorer = scorer

    def create_trainer_error(self) -> OptionError:
        """Return the error for a trainer that would skip some of the model's stages."""
        return OptionError(
            f"Train {type(self).__name__} with recbole_kgil.{self.TRAINER_NAME}: any other trainer"
            " would skip its generators or its later stages. To change the loss, extend"
            " named_losses, not calculate_loss."
        )

    def calculate_loss(self, interaction: Interaction) -> Tensor:
        """Raise `OptionError`. Only RecBole's own trainers call this."""
        raise self.create_trainer_error()

    def unpack_batch(self, interaction: Interaction) -> tuple[Tensor, ...]:
        """Return the batch's tensors, and detach the scorer, which this step makes stale."""
        self._scorer = None
        return super().unpack_batch(interaction)

    def _load_from_state_dict(self, *args: Any) -> None:
        self._scorer = None
        super()._load_from_state_dict(*args)

    def predict(self, interaction: Interaction) -> Tensor:
        if self._scorer is None:
            return super().predict(interaction)
        users, rows = np.unique(interaction[self.USER_ID].cpu().numpy(), return_inverse=True)
        items = interaction[self.ITEM_ID].cpu().numpy()
        scores = self._scorer.score_pairs(self._scorer.build_histories(users), rows, items)
        return torch.from_numpy(scores).to(self.device)

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        if self._scorer is None:
            return super().full_sort_predict(interaction)
        histories = self._scorer.build_histories(interaction[self.USER_ID].cpu().numpy())
        scores = self._scorer.compute_scores(histories)[:, : self.n_items]
        return torch.from_numpy(scores.reshape(-1)).to(self.device)
