"""Graphs built from a RecBole dataset."""

import torch
from recbole.data.dataset import Dataset, KnowledgeBasedDataset

from recbole_kgil.graph import Adjacency, InteractionGraph, KnowledgeGraph


def build_interaction_graph(dataset: Dataset, device: torch.device) -> InteractionGraph:
    """Return the graph of the dataset's pairs, on `device`."""
    users, items = (
        dataset.inter_feat[f].to(device) for f in (dataset.uid_field, dataset.iid_field)
    )
    return InteractionGraph(users, items, dataset.user_num, dataset.item_num)


def _stack_triplets(dataset: KnowledgeBasedDataset, device: torch.device) -> torch.Tensor:
    fields = dataset.head_entity_field, dataset.relation_field, dataset.tail_entity_field
    return torch.stack([dataset.kg_feat[field] for field in fields], 1).to(device)


def build_knowledge_graph(dataset: KnowledgeBasedDataset, device: torch.device) -> KnowledgeGraph:
    """Return the dataset's triplets and their inverses, on `device`."""
    sizes = dataset.entity_num, dataset.relation_num, dataset.item_num
    return KnowledgeGraph(_stack_triplets(dataset, device), *sizes)


def build_directed_edges(dataset: KnowledgeBasedDataset, device: torch.device) -> Adjacency:
    """Return the edges from heads to tails. Inverses are included only with `kg_reverse_r`."""
    head, relation, tail = _stack_triplets(dataset, device).unbind(1)
    shape = dataset.entity_num, dataset.entity_num
    return Adjacency.from_edges(head, tail, shape, relation, dataset.relation_num)
