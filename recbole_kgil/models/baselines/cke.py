"""CKE (Zhang et al., 2016), its structural part: an item is its own vector plus its entity's."""

from recbole.data.dataset import KnowledgeBasedDataset
from recbole.data.interaction import Interaction
from recbole.model.knowledge_aware_recommender import cke
from torch import Tensor

from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.tables import EmbeddingTables, TableModel, TripleBatch
from recbole_kgil.models.graphs import build_directed_edges
from recbole_kgil.options.baselines import CKEOptions
from recbole_kgil.recbole.config import KGILConfig


class CKE(TableModel, cke.CKE):
    options: CKEOptions

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        self.edges = build_directed_edges(dataset, self.device)

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        return [(self.user_embedding.weight, self.item_embedding.weight)]

    def compute_tables(self) -> EmbeddingTables:
        entities = self.entity_embedding.weight[: self.n_items]
        return EmbeddingTables(self.user_embedding.weight, self.item_embedding.weight + entities)

    def compute_auxiliary_losses(
        self, tables: EmbeddingTables, batch: TripleBatch
    ) -> dict[str, Tensor]:
        triplets = next(layers.sample_triplet_batches(self.edges, 1))
        if self.options.reg_weights is not None:
            return super().compute_auxiliary_losses(tables, batch) | self._compute_recbole_losses(
                tables, batch, triplets
            )
        projections = self.trans_w.weight.unflatten(1, (self.embedding_size, -1))
        entities, relations = self.entity_embedding.weight, self.relation_embedding.weight
        kg = layers.compute_translation_loss(triplets, entities, relations, projections)
        return super().compute_auxiliary_losses(tables, batch) | {"kg": kg}

    def _compute_recbole_losses(
        self, tables: EmbeddingTables, batch: TripleBatch, triplets: Interaction
    ) -> dict[str, Tensor]:
        """Return RecBole's TransR loss on unit vectors, and its penalty on unsquared norms."""
        indices = (triplets[name] for name in ("head", "relation", "tail", "other"))
        unit_vectors = self._get_kg_embedding(*indices)[:4]
        norms = self.reg_weights[0] * self.reg_loss(*batch.select_rows(tables.users, tables.items))
        norms = norms + self.reg_weights[1] * self.reg_loss(*unit_vectors)
        return {"kg": self._get_kg_loss(*unit_vectors), "norms": norms.sum()}
