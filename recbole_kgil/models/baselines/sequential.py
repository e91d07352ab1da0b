"""The adapter that trains and serves RecBole's sequential models on our splits."""

from collections.abc import Iterator
from functools import cache, cached_property
from typing import Any, cast

import numpy as np
import torch
from numpy import ndarray
from recbole.data.interaction import Interaction
from recbole.data.transform import MaskItemSequence, construct_transform
from recbole.model.abstract_recommender import SequentialRecommender
from recbole.utils import InputType, ModelType
from torch import Tensor

from recbole_kgil.models.baselines.closed_form import check_has_timestamps
from recbole_kgil.models.module_ranker import ModuleRanker, SequenceRanker
from recbole_kgil.options.stock import SequentialOptions
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.split_views import build_training_log

SEQUENCES_PER_BLOCK = 512  # encoded at once when scoring


def pad_sequences(
    values: ndarray, start: ndarray, stop: ndarray, width: int | None = None
) -> Tensor:
    """Return the slices `values[start:stop]` as rows, padded at the end with zeros to `width`."""
    indices = start[:, None] + np.arange(width or (stop - start).max(initial=1))
    is_inside = indices < stop[:, None]
    rows = np.zeros(indices.shape, np.int64)
    rows[is_inside] = values[indices[is_inside]]
    return torch.from_numpy(rows)


def sample_targets(events: Csr) -> ndarray:
    """Return the indices of one epoch's target events, in random order.

    A user's first event has no input, and is no target. Of a user's other events on one item, one
    is drawn, so that repeating an item does not increase that user's influence on it.
    """
    user = events.row
    candidates = np.random.permutation(np.flatnonzero(np.diff(user, prepend=-1) == 0))
    first = np.unique((user << 32 | events.col)[candidates], return_index=True)[1]
    return candidates[np.sort(first)]


class SequentialAdapter(SequentialRecommender):
    """A mixin that builds a sequential model's input from the events of a `KGDataset`.

    As in RecBole, each prefix of a user's sequence is one example for the model's own loss.
    """

    input_type = InputType.POINTWISE
    type = ModelType.GENERAL  # with the sequential type, RecBole would make its own split

    def __init__(self, config: KGILConfig, dataset: KGDataset) -> None:
        check_has_timestamps(dataset, config["model"])
        sequence_field = config["ITEM_ID_FIELD"] + config["LIST_SUFFIX"]
        dataset.field2seqlen[sequence_field] = config["MAX_ITEM_LIST_LENGTH"]
        transform = construct_transform(config)  # it adds its field names to the config
        super().__init__(config, dataset)
        self.options = cast(SequentialOptions, config.options)
        self.dataset, self.n_users, self.batch_transform = dataset, dataset.user_num, transform

    @cached_property
    def training_events(self) -> Csr:
        """Each user's positive training events, oldest first."""
        log = build_training_log(self.dataset.splits, self.dataset.splits.repeatable)
        return log.all_user_histories.events

    def _build_input(
        self, events: Csr, rows: ndarray, stop: ndarray, users: ndarray
    ) -> Interaction:
        """Return RecBole's fields for the events of `rows` that precede the indices `stop`."""
        start = np.maximum(events.ptr[rows], stop - self.max_seq_length)
        fields = {
            self.USER_ID: torch.from_numpy(users).long(),
            self.ITEM_SEQ: pad_sequences(events.col, start, stop, self.max_seq_length),
            self.ITEM_SEQ_LEN: torch.from_numpy(stop - start).clamp(min=1),
        }
        return Interaction(fields)

    def _iterate_batches(self) -> Iterator[Interaction]:
        events = self.training_events
        targets, user, items = sample_targets(events), events.row, np.unique(events.col)
        size = self.options.train_batch_size or len(events.col)
        for start in range(0, len(targets), size):
            target = targets[start : start + size]
            batch = self._build_input(events, user[target], target, user[target])
            positive = events.col[target]
            offset = np.random.randint(1, max(len(items), 2), len(target))  # so never the positive
            negative = items[(np.searchsorted(items, positive) + offset) % len(items)]
            batch[self.POS_ITEM_ID] = torch.from_numpy(positive).long()
            batch[self.NEG_ITEM_ID] = torch.from_numpy(negative).long()
            yield self.batch_transform(self.dataset, batch)

    def named_losses(self, batch: Interaction) -> dict[str, Tensor]:
        """Return the model's own loss."""
        loss = self.calculate_loss(batch)
        return {"ranking": torch.stack([*loss]).sum() if isinstance(loss, tuple) else loss.sum()}

    def iterate_phases(self, train_data: Any) -> Iterator[tuple[Any, Any]]:
        """Yield the only phase of an epoch. RecBole's loader of pairs is not used."""
        yield self._iterate_batches(), self.named_losses

    def score_sequences(self, batch: Interaction) -> Tensor:
        """Return the scores (rows, items) of the item that follows each sequence of `batch`."""
        if not isinstance(self.batch_transform, MaskItemSequence):  # masks are for training only
            batch = self.batch_transform(self.dataset, batch)
        batch = batch.to(self.device)
        try:
            return super().full_sort_predict(batch).reshape(len(batch), -1)
        except NotImplementedError:
            columns = []
            for item in range(self.n_items):
                batch[self.ITEM_ID] = torch.full_like(batch[self.USER_ID], item)
                columns.append(super().predict(batch))
            return torch.stack(columns, 1)

    def score_next_items(self, events: Csr, users: ndarray) -> Tensor:
        """Return the scores (rows, items) of the item that follows each row of `events`.

        Args:
            events: The input sequences. Items that are newer than the model are skipped.
            users: Each row's user index, for models that have user embeddings.
        """
        events, scores = events.filter_entries(events.col < self.n_items), []
        for start in range(0, events.n_rows, SEQUENCES_PER_BLOCK):
            rows = np.arange(start, min(start + SEQUENCES_PER_BLOCK, events.n_rows))
            batch = self._build_input(events, rows, events.ptr[rows + 1], users[rows])
            scores.append(self.score_sequences(batch))
        return torch.cat(scores) if scores else torch.empty(0, self.n_items)

    def full_sort_predict(self, interaction: Interaction) -> Tensor:
        """Score all items, after RecBole's sequence fields or else the users' training events."""
        if self.ITEM_SEQ in interaction:
            return super().full_sort_predict(interaction)
        users = interaction[self.USER_ID].cpu().numpy()
        return self.score_next_items(self.training_events.select_rows(users), users)

    def predict(self, interaction: Interaction) -> Tensor:
        """Score the given items, after the same input as `full_sort_predict`."""
        if self.ITEM_SEQ in interaction:
            return super().predict(interaction)
        users, row = interaction[self.USER_ID].unique(return_inverse=True)
        scores = self.full_sort_predict(Interaction({self.USER_ID: users}))
        return scores[row, interaction[self.ITEM_ID]]

    def build_ranker(self, log: InteractionLog) -> ModuleRanker:
        """Return a ranker that reads each user's latest events."""
        return SequenceRanker.from_model(self, self.options, log)


@cache
def adapt_sequential_model(model: type) -> type:
    """Return a subclass of the sequential `model`, of the same name, that runs on our splits."""
    if issubclass(model, SequentialAdapter):
        return model
    return type(model.__name__, (SequentialAdapter, model), {"__module__": model.__module__})
