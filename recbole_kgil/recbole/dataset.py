"""The RecBole dataset class of every model."""

import numpy as np
import pandas as pd
import torch
from recbole.config import Config
from recbole.data.dataset import Dataset, KnowledgeBasedDataset
from recbole.data.interaction import Interaction
from recbole.utils import FeatureSource, FeatureType

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.data.ids import PAD
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.recbole.config import get_options
from recbole_kgil.recbole.splits import extract_splits


def _build_interaction(fields: list[str], rows: np.ndarray) -> Interaction:
    columns = torch.from_numpy(rows).long().T.contiguous()
    return Interaction(dict(zip(fields, columns, strict=True)))


class KGDataset(KnowledgeBasedDataset):
    """RecBole's view of a `SplitDataset`.

    It holds the distinct positive training pairs, each with its latest timestamp. The events
    themselves are in `splits.train`.
    """

    def __init__(self, config: Config, splits: SplitDataset) -> None:
        self.splits = splits
        super().__init__(config)

    def _load_data(self, token: str, dataset_path: str) -> None:
        splits, knowledge = self.splits, self.splits.training_knowledge
        self.user_feat = self.item_feat = None
        self.inter_feat = self._build_pair_table(splits.train)
        kg_fields = [self.head_entity_field, self.relation_field, self.tail_entity_field]
        triplets, relations = knowledge.nodes.triplets, knowledge.relations.ids
        if get_options(self.config).ADDS_INVERSE_TRIPLETS:
            self.kg_reverse_r = False
        if self.kg_reverse_r:
            triplets = np.concatenate([triplets, triplets[:, ::-1] + [0, len(relations) - 1, 0]])
            relations = [*relations, *(f"{relation}_r" for relation in relations[1:])]
        self.kg_feat = _build_interaction(kg_fields, triplets)
        entities = [
            PAD,
            *np.array(["", *knowledge.entities.ids[1:]], object)[knowledge.nodes.entity[1:]],
        ]
        links = zip(knowledge.items.ids[1:], entities[1:], strict=False)
        self.item2entity = {item: entity for item, entity in links if entity}
        self.entity2item = {entity: item for item, entity in self.item2entity.items()}
        entity_fields = [self.entity_field, self.head_entity_field, self.tail_entity_field]
        self._set_field_tokens(
            [self.uid_field], FeatureSource.USER_ID, splits.users.ids[: splits.n_users]
        )
        self._set_field_tokens([self.iid_field], FeatureSource.ITEM_ID, knowledge.items.ids)
        self._set_field_tokens(entity_fields, FeatureSource.KG, entities)
        self._set_field_tokens(
            [self.relation_field], FeatureSource.KG, [*relations, "[UI-Relation]"]
        )

    def _set_field_tokens(
        self, fields: list[str], source: FeatureSource, tokens: list[str]
    ) -> None:
        by_id, by_token = (
            np.array(tokens, object),
            {token: index for index, token in enumerate(tokens)},
        )
        for field in fields:
            self.set_field_property(field, FeatureType.TOKEN, source, 1)
            self.field2id_token[field], self.field2token_id[field] = by_id, by_token

    def _build_pair_table(self, events: Interactions) -> Interaction:
        columns = _build_interaction([self.uid_field, self.iid_field], events.pairs)
        positives = events.select_positives()
        if positives.time is not None and self.time_field:
            latest = pd.Series(positives.time).groupby(positives.pair_keys, sort=False).max()
            columns[self.time_field] = torch.tensor(latest.to_numpy())
            self.set_field_property(
                self.time_field, FeatureType.FLOAT, FeatureSource.INTERACTION, 1
            )
        return columns

    def _data_processing(self) -> None:
        self.feat_name_list = self._build_feat_name_list()

    def merge_splits(self) -> "KGDataset":
        """Return a copy with the pairs of all three splits, as `create_dataset` does."""
        splits = self.splits
        events = Interactions.concatenate([splits.train, splits.valid, splits.test])
        return self.copy(self._build_pair_table(events))

    def build(self) -> list["KGDataset"]:
        """Return the train, validation and test splits."""
        splits = self.splits
        return [
            self.copy(self._build_pair_table(part))
            for part in (splits.train, splits.valid, splits.test)
        ]


def to_kg_dataset(config: Config, train: Dataset) -> KGDataset:
    """Return a RecBole dataset of training pairs as a `KGDataset`, with the same indices."""
    return train if isinstance(train, KGDataset) else KGDataset(config, extract_splits(train))
