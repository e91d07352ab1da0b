"""RecBole's KGIN (Wang et al., 2021) on our operations."""

from recbole.model.knowledge_aware_recommender import kgin
from torch import Tensor

from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.relational import RelationalModel
from recbole_kgil.models.baselines.tables import EmbeddingTables, TripleBatch


class KGIN(RelationalModel, kgin.KGIN):
    DEFAULT_TEMPERATURE = 0.2

    def compute_tables(self) -> EmbeddingTables:
        kept, history_weights = self.sample_dropout_masks()
        mean = layers.compute_mean_weights(self.edges, kept)
        relations = self.gcn.relation_embedding.weight
        intents = self.gcn.disen_weight_att.softmax(1) @ relations
        all_users = users = self.user_embedding.weight
        entities = self.entity_embedding.weight
        all_items = items = entities[: self.n_items]
        for hop in range(1, self.context_hops + 1):
            interest = (users @ self.latent_embedding.weight.T).softmax(1) @ intents
            users = self.normalize_rows(
                (interest + 1)
                * layers.aggregate_neighbors(self.graph.by_user, history_weights, items)
            )
            edges = self.item_edges if hop == self.context_hops else self.edges
            entities = self.normalize_rows(
                layers.aggregate_neighbors(edges, mean[: edges.n_edges], entities, relations)
            )
            items = entities[: self.n_items]
            all_users, all_items = all_users + users, all_items + items
        return EmbeddingTables(all_users, all_items)

    def compute_auxiliary_losses(
        self, tables: EmbeddingTables, batch: TripleBatch
    ) -> dict[str, Tensor]:
        dependence = self.gcn.calculate_cor_loss(self.gcn.disen_weight_att)
        dependence = dependence + tables.users.new_zeros(
            1
        )  # RecBole returns the int 0 for one intent
        return super().compute_auxiliary_losses(tables, batch) | {
            "intents": self.sim_decay * dependence.sum()
        }
