"""KGILPlus: KGIL's embedding score, plus a retrieval and reranking pipeline."""

from dataclasses import replace

import numpy as np
import torch
from recbole.config import Config
from recbole.data.dataset import KnowledgeBasedDataset
from torch import Tensor

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.models.kgil import KGIL
from recbole_kgil.options.kgilplus import KGILPlusOptions
from recbole_kgil.recbole.config import get_options
from recbole_kgil.recbole.dataset import KGDataset, to_kg_dataset
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import build_training_log


def sample_embedding_users(splits: SplitDataset, options: KGILPlusOptions) -> SplitDataset | None:
    """Return the train and validation rows of a seeded sample of users, who are renumbered.

    Returns:
        About `max_embedding_events` training events, or None if there are no more than that.
    """
    limit = options.max_embedding_events
    if limit is None or len(splits.train) <= limit:
        return None
    share, random = limit / len(splits.train), np.random.default_rng(options.seed)
    is_sampled = np.zeros(len(splits.users), bool)
    is_sampled[: splits.n_users] = random.random(splits.n_users) < share
    is_sampled[[0, splits.train.user[0]]] = True
    new_index = is_sampled.cumsum() - 1

    def select_events(events: Interactions) -> Interactions:
        events = events[is_sampled[events.user]]
        return replace(events, user=new_index[events.user])

    return replace(
        splits,
        users=splits.users.select(np.flatnonzero(is_sampled)),
        train=select_events(splits.train),
        valid=select_events(splits.valid),
        test=splits.test[:0],
        n_users=int(is_sampled.sum()),
        user_attributes=None,
    )


class KGILPlus(KGIL):
    """KGIL's embedding with retrieval channels and a reranker. `KGILPlusTrainer` trains it.

    The PyTorch module is the embedding. The trainer fits the pipeline, and attaches the scorer that
    holds both. A score is the exact sum of the parts that `score_parts` returns.

    Example:
        >>> model = KGILPlus(config, train.dataset).to(config["device"])
        >>> KGILPlusTrainer(config, model).fit(train, valid)
    """

    options: KGILPlusOptions
    KEEPS_UNTRAINED_ITEMS = False
    TRAINER_NAME = "KGILPlusTrainer"

    def __init__(self, config: Config, dataset: KnowledgeBasedDataset) -> None:
        options, dataset = get_options(config), to_kg_dataset(config, dataset)
        assert isinstance(options, KGILPlusOptions)
        sample = sample_embedding_users(dataset.splits, options)
        super().__init__(config, dataset if sample is None else KGDataset(config, sample))
        self.user_sample = sample

    def build_ranker(self, log: InteractionLog) -> VectorRanker:
        """Return the embedding's ranker. If it was trained on a sample, every user is folded in."""
        if self.user_sample is None:
            return super().build_ranker(log)
        ranker = super().build_ranker(build_training_log(self.user_sample, log.repeatable))
        ranker = replace(ranker, users=ranker.users[:1] * 0, trained_on=np.zeros(1, np.int64))
        return ranker.update_from_log(log)

    @property
    def scorer(self) -> Scorer:
        if self._scorer is None:
            raise self.create_trainer_error()
        return self._scorer

    def score_parts(self, user: Tensor, item: Tensor) -> dict[str, Tensor]:
        """Return the named parts of each pair's score.

        Args:
            user: (n,) user indices.
            item: (n,) item indices.

        Returns:
            An (n,) tensor for each part. They add up to `predict`.

        Raises:
            OptionError: The model has not been trained by `KGILPlusTrainer`.
        """
        parts: dict[str, Tensor] = {}
        for user_index in user.unique().tolist():
            is_user, history = (
                user == user_index,
                self.scorer.build_histories(np.array([user_index])),
            )
            for name, values in self.scorer.score_parts(
                history, item[is_user].cpu().numpy()
            ).items():
                part = parts.setdefault(name, torch.zeros(len(user), device=user.device))
                part[is_user] = torch.from_numpy(values).to(part)
        return parts
