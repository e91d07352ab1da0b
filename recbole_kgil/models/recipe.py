"""Ranking losses, and the scores that they define on tables of user and item vectors."""

from functools import cached_property
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import normalize

from recbole_kgil import ops
from recbole_kgil.graph import Adjacency, InteractionGraph, NegativeSets
from recbole_kgil.nn import losses
from recbole_kgil.nn.negatives import HardNegativeSampler, count_negative_sets
from recbole_kgil.nn.spectral import compute_spectral_vectors
from recbole_kgil.nn.vectors import Vectors
from recbole_kgil.options.kgil import RecipeOptions
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import UNSEEN_DEGREE, compute_trend

INITIAL_TEMPERATURE = 0.14  # used unless the options or validation give another
DEFAULT_WIDTH = 64  # for a registered model without the option `embedding_size`


class ScoringSettings(NamedTuple):
    """The options that change the score but not the training loss, with their initial values."""

    popularity: float = 0.6
    trend: float = 0.0
    trend_half_life: float = 1.0
    recency_power: float = 0.0


class BPRLoss(nn.Module):
    """Eq. 14. The score is the inner product of the environments' mean vectors."""

    settings = ScoringSettings(popularity=0.0)

    def forward(self, users: Tensor, items: Tensor, batch: tuple[Tensor, ...]) -> Tensor:
        """Return the loss (M,) of a batch of users, positives and negatives."""
        # The backward pass of index_select is deterministic, unlike that of table[ids].
        sides = zip((users, items, items), batch, strict=True)
        return losses.compute_bpr_loss(*(table.index_select(0, ids) for table, ids in sides))

    def compute_vectors(self, users: Tensor, items: Tensor) -> Vectors:
        """Return the scoring vectors of the tables (U, M, d) and (I, M, d)."""
        return Vectors(users.mean(1), items.mean(1), items.new_zeros(len(items)))


class SampledSoftmax(nn.Module):
    """A sampled softmax on cosines: score = cosine / temperature + popularity * log(item degree).

    Negatives are drawn by popularity, so the vectors learn only what popularity does not explain,
    and the bias adds it back. The temperature and the `ScoringSettings` are buffers, so that they
    are stored with the weights.

    Args:
        graph: The training pairs.
        options: A hyperparameter that is None starts at its initial value.
    """

    temperature: Tensor
    popularity: Tensor

    def __init__(self, graph: InteractionGraph, options: RecipeOptions) -> None:
        super().__init__()
        self.graph, self.options = graph, options
        self._full_batch: tuple[Tensor, ...] = graph.users, graph.items
        initial = {"temperature": INITIAL_TEMPERATURE} | ScoringSettings()._asdict()
        for name, default in initial.items():
            value = dict(options).get(name)
            value = default if value is None else value
            self.register_buffer(name, torch.tensor(value, dtype=torch.float64))

    def _load_from_state_dict(self, state: dict[str, Tensor], prefix: str, *args: Any) -> None:
        for name, default in ScoringSettings()._asdict().items():  # formats 1 and 2 lack some
            if name != "popularity":
                state.setdefault(prefix + name, torch.tensor(default, dtype=torch.float64))
        super()._load_from_state_dict(state, prefix, *args)

    @property
    def settings(self) -> ScoringSettings:
        """The current values. Reading them synchronizes a GPU."""
        buffers = [self.get_buffer(name) for name in ScoringSettings._fields]
        return ScoringSettings(*torch.stack(buffers).tolist())

    def set_hyperparameters(self, **values: float) -> None:
        """Set `temperature` or fields of `ScoringSettings`."""
        for name, value in values.items():
            self.get_buffer(name).fill_(value)

    @cached_property
    def spectral_vectors(self) -> tuple[Tensor, Tensor]:
        """`compute_spectral_vectors` of the graph, cached until the first training step."""
        width = dict(self.options).get("embedding_size", DEFAULT_WIDTH)
        return compute_spectral_vectors(self.graph, width, self.options.seed)

    @cached_property
    def _sampler(self) -> HardNegativeSampler | None:
        sampler, options = None, self.options
        if options.hard_negative_share and count_negative_sets(len(self.graph.active_users)) > 1:
            users = self.spectral_vectors[0]
            sampler = HardNegativeSampler(self.graph, users, options.negative_power)
        self.__dict__.pop("spectral_vectors", None)
        return sampler

    def _get_pairs(self, user: Tensor, positive: Tensor) -> Adjacency:
        """Return the batch's adjacency. The full batch is compared by value only once."""
        if user is not self._full_batch[0] or positive is not self._full_batch[1]:
            graph = self.graph
            if not (torch.equal(user, graph.users) and torch.equal(positive, graph.items)):
                shape = graph.by_user.n_rows, graph.by_user.n_cols
                return Adjacency.from_edges(user, positive, shape)
            self._full_batch = user, positive
        return self.graph.by_user

    def build_negative_sets(self, negatives: Tensor) -> NegativeSets:
        """Assign the loader's `negatives` (G, K) to users, and mix in hard negatives."""
        if self._sampler and len(negatives) == self._sampler.set_count:
            return self._sampler.resample_negatives(negatives, self.options.hard_negative_share)
        weights = torch.ones_like(negatives, dtype=torch.float32)
        return NegativeSets(self.graph.active_users, negatives, weights)

    def forward(self, users: Tensor, items: Tensor, batch: tuple[Tensor, ...]) -> Tensor:
        """Return the loss (M,) of a batch of users, positives and sets of negatives (G, K).

        A pair has weight 1 / sqrt(user degree), because metrics weight users equally.
        """
        user, positive, negatives = batch
        pairs = self._get_pairs(user, positive)
        weight = self.graph.user_degree.clamp(min=1).rsqrt()
        weight /= (weight * pairs.degree).sum()
        sets = self.build_negative_sets(torch.atleast_2d(negatives))
        scale = self.temperature.reciprocal().float()
        return ops.compute_sampled_softmax(pairs, weight, users, items, sets, scale)

    def compute_vectors(self, users: Tensor, items: Tensor) -> Vectors:
        """Return the scoring vectors of the tables (U, M, d) and (I, M, d), without the trend."""
        log_degree = self.graph.item_degree.clamp(min=UNSEEN_DEGREE).log()
        return Vectors(
            normalize(users.mean(1)) / self.temperature,
            normalize(items.mean(1)),
            log_degree * self.popularity,
        )

    def add_trend(self, vectors: Vectors, log: InteractionLog) -> Vectors:
        """Return `vectors` with the trend of `log` added to the bias."""
        settings = self.settings
        if not settings.trend:
            return vectors
        trend = torch.from_numpy(compute_trend(log, settings.trend_half_life)).to(vectors.bias)
        return vectors._replace(bias=vectors.bias + settings.trend * trend)


def build_recipe(options: RecipeOptions, graph: InteractionGraph) -> BPRLoss | SampledSoftmax:
    """Return the ranking loss that `options.loss` names."""
    return BPRLoss() if options.loss == "bpr" else SampledSoftmax(graph, options)
