"""Base class of the baselines that score by the inner product of two embedding tables."""

from typing import Any, NamedTuple, cast

import torch
from recbole.data.dataset import Dataset
from recbole.data.interaction import Interaction
from recbole.utils import InputType
from torch import Tensor, nn

from recbole_kgil.models.graphs import build_interaction_graph
from recbole_kgil.models.recipe import SampledSoftmax
from recbole_kgil.models.vectors import VectorRecommender
from recbole_kgil.nn import losses
from recbole_kgil.nn.spectral import compute_spectral_vectors
from recbole_kgil.nn.vectors import Vectors
from recbole_kgil.options.baselines import TableOptions
from recbole_kgil.recbole.config import KGILConfig

AUXILIARY_BATCH_SIZE = 512  # pairs in the auxiliary losses, when the ranking loss uses all


class EmbeddingTables(NamedTuple):
    users: Tensor  # (U, d)
    items: Tensor  # (I or more, d)
    extra: Any = None  # other inputs of the model's auxiliary losses


class TripleBatch(NamedTuple):
    user: Tensor
    positive: Tensor
    negative: Tensor

    def select_rows(self, users: Tensor, items: Tensor) -> list[Tensor]:
        sides = zip((users, items, items), self, strict=True)
        return [table.index_select(0, ids) for table, ids in sides]

    def compute_scores(self, users: Tensor, items: Tensor) -> tuple[Tensor, Tensor]:
        """Return the inner products of the positive pairs, and of the negative ones."""
        user, positive, negative = self.select_rows(users, items)
        return (user * positive).sum(1), (user * negative).sum(1)


class TableModel(VectorRecommender):
    """A subclass implements `compute_tables`, and may override `compute_auxiliary_losses`.

    With loss=softmax, KGIL's recipe replaces its ranking loss, initialization and score.
    """

    input_type = InputType.PAIRWISE
    options: TableOptions

    def __init__(self, config: KGILConfig, dataset: Dataset) -> None:
        self.options = cast(TableOptions, config.options)
        super().__init__(self.get_recbole_settings(config), dataset)
        self.graph = build_interaction_graph(dataset, self.device)
        self.recipe: SampledSoftmax | None = None
        if self.options.loss == "softmax":
            self.recipe = SampledSoftmax(self.graph, self.options)

    def get_recbole_settings(self, config: KGILConfig) -> Any:
        """Return the config that RecBole's constructor reads."""
        return config

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        """Return the (user, item or entity) tables that the recipe initializes spectrally."""
        return []

    @torch.no_grad()
    def pretrain(self) -> None:
        if self.recipe is None or not (embeddings := self.get_embedding_tables()):
            return
        initial = compute_spectral_vectors(self.graph, embeddings[0][0].shape[1], self.options.seed)
        for users, items in embeddings:
            users.copy_(initial[0])
            items[: self.n_items] = initial[1]

    def compute_tables(self) -> EmbeddingTables:
        """Return the final user and item embeddings."""
        raise NotImplementedError

    def compute_ranking_loss(self, tables: EmbeddingTables, batch: TripleBatch) -> Tensor:
        rows = [side[:, None] for side in batch.select_rows(tables.users, tables.items)]
        return losses.compute_bpr_loss(*rows)[0] / len(batch.user)

    def compute_auxiliary_losses(
        self, tables: EmbeddingTables, batch: TripleBatch
    ) -> dict[str, Tensor]:
        return {"l2": self.compute_l2_penalty(*batch.select_rows(tables.users, tables.items))}

    def compute_l2_penalty(self, *rows: Tensor) -> Tensor:
        return self.options.reg_weight * losses.compute_l2_penalty(*rows)

    def named_losses(self, interaction: Interaction) -> dict[str, Tensor]:
        tables, batch = self.compute_tables(), TripleBatch(*self.unpack_batch(interaction))
        if self.recipe is None:
            ranking = self.compute_ranking_loss(tables, batch)
            return {"ranking": ranking} | self.compute_auxiliary_losses(tables, batch)
        ranking = self.recipe(*self._add_environment_axis(tables), batch)[0]
        sides = batch.user, batch.positive, batch.negative.flatten()
        pair, negative = (torch.randint(len(side), (AUXILIARY_BATCH_SIZE,)) for side in sides[1:])
        sample = TripleBatch(sides[0][pair], sides[1][pair], sides[2][negative])
        return {"ranking": ranking} | self.compute_auxiliary_losses(tables, sample)

    def _add_environment_axis(self, tables: EmbeddingTables) -> tuple[Tensor, Tensor]:
        return tables.users[:, None], tables.items[: self.n_items, None]

    def compute_vectors(self) -> Vectors:
        tables = self.compute_tables()
        if self.recipe is not None:
            return self.recipe.compute_vectors(*self._add_environment_axis(tables))
        items = tables.items[: self.n_items].detach()
        return Vectors(tables.users.detach(), items, items.new_zeros(len(items)))


def create_embedding_table(rows: int, width: int) -> Tensor:
    """Return a Xavier-initialized parameter (rows, width)."""
    return nn.Parameter(nn.init.xavier_uniform_(torch.empty(rows, width)))
