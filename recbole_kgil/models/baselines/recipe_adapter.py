"""KGIL's recipe for a registered model whose `forward()` returns two embedding tables."""

from recbole.data.dataset import Dataset
from recbole.model.abstract_recommender import GeneralRecommender
from torch import Tensor, nn

from recbole_kgil.errors import OptionError
from recbole_kgil.models.baselines.tables import EmbeddingTables, TableModel, TripleBatch
from recbole_kgil.recbole.config import KGILConfig


class RecipeAdapter(TableModel, GeneralRecommender):
    """Uses the model as an encoder only, without its own loss and score."""

    def __init__(self, config: KGILConfig, dataset: Dataset) -> None:
        super().__init__(config, dataset)
        self.encoder = config.model_class(config, dataset)

    def get_embedding_tables(self) -> list[tuple[Tensor, Tensor]]:
        """Return the tables with RecBole's usual names. Others keep their initialization."""
        modules = self.encoder.named_children()
        tables = {name: each.weight for name, each in modules if isinstance(each, nn.Embedding)}
        users = tables.get("user_embedding")
        items = tables.get("item_embedding", tables.get("entity_embedding"))
        if users is None or items is None or users.shape != (self.n_users, items.shape[1]):
            return []
        return [(users, items)]

    def compute_tables(self) -> EmbeddingTables:
        match self.encoder():
            case (Tensor() as users, Tensor() as items, *_) if (
                users.dim() == items.dim() == 2
                and users.shape == (self.n_users, items.shape[1])
                and len(items) >= self.n_items
            ):
                return EmbeddingTables(users, items)
        raise OptionError(
            f"loss=softmax needs {self.options.model}.forward() to return a table of users and a"
            " table of items, of equal dimension."
        )

    def compute_auxiliary_losses(
        self, tables: EmbeddingTables, batch: TripleBatch
    ) -> dict[str, Tensor]:
        return {}
