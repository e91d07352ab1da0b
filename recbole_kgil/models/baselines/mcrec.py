"""MCRec (Hu et al., 2018): co-attention between a pair and its meta-path context."""

from collections.abc import Iterator

import torch
from recbole.data.dataset import KnowledgeBasedDataset
from torch import Tensor, nn
from torch.nn.functional import embedding, normalize, pad

from recbole_kgil.graph import Adjacency, InteractionGraph
from recbole_kgil.models.baselines.pairs import PairModel
from recbole_kgil.models.baselines.tables import TripleBatch, create_embedding_table
from recbole_kgil.models.graphs import build_knowledge_graph
from recbole_kgil.nn.mlp import build_mlp
from recbole_kgil.nn.spectral import impute_zero_rows
from recbole_kgil.options.baselines import MCRecOptions
from recbole_kgil.recbole.config import KGILConfig


class MetaPath:
    """Instances of user - item - middle - item. Each item keeps its `size` rarest middle nodes
    that it shares with another item, which replaces the paper's priority sampling.
    """

    def __init__(self, links: Adjacency, history: Adjacency, size: int) -> None:
        item_counts = links.transpose.degree[links.col]
        order = (links.row.long() * (links.n_rows + 1) + item_counts).argsort(stable=True)
        order = order[item_counts[order] > 1]
        item = links.row[order]
        rank = torch.arange(len(item), device=item.device) - torch.searchsorted(item, item)
        self.middles = item.new_zeros(links.n_rows, size, dtype=torch.long)  # 0: none
        self.middles[item[rank < size], rank[rank < size]] = links.col[order][rank < size].long()
        self.n_nodes, reached = links.n_cols, self.middles[history.col]
        keys = (history.row.long()[:, None] * self.n_nodes + reached)[reached > 0]
        keys, order = keys.sort(stable=True)
        through = history.col[:, None].expand_as(reached)[reached > 0][order].long()
        self.keys = torch.cat([keys, keys.new_full((2,), history.n_rows * self.n_nodes)])
        self.through = torch.cat([through, through.new_zeros(2)])

    def find_instances(self, user: Tensor, item: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return each instance's pair, first item and middle node. No path repeats `item`."""
        pair, rank = self.middles[item].nonzero().unbind(1)
        middle = self.middles[item[pair], rank]
        query_keys = user[pair] * self.n_nodes + middle
        index = torch.searchsorted(self.keys, query_keys)
        index += (self.keys[index] == query_keys) & (self.through[index] == item[pair])
        found = self.keys[index] == query_keys
        return pair[found], self.through[index[found]], middle[found]


def build_meta_paths(
    graph: InteractionGraph, attributes: Adjacency, options: MCRecOptions
) -> Iterator[MetaPath]:
    """Yield the meta-path through users, and those through the most frequent relations."""
    assert attributes.rel is not None
    n_items, n_entities = attributes.n_rows, attributes.n_cols
    links = [(graph.items, graph.users + n_entities)]
    counts = attributes.rel.bincount()
    for relation in counts.argsort(descending=True, stable=True)[: options.n_meta_paths]:
        if counts[relation]:
            links.append(
                (
                    attributes.row[attributes.rel == relation],
                    attributes.col[attributes.rel == relation],
                )
            )
    for item, middle in links:
        through = Adjacency.from_edges(item, middle, (n_items, n_entities + graph.by_user.n_rows))
        yield MetaPath(through, graph.by_user, options.n_paths)


class MCRec(PairModel):
    """Nodes are entities first and users after them. As in the authors' code, a path is read
    from pretrained vectors that stay frozen, by one convolution for each meta-path.
    """

    options: MCRecOptions
    path_nodes: Tensor

    def __init__(self, config: KGILConfig, dataset: KnowledgeBasedDataset) -> None:
        super().__init__(config, dataset)
        options, width = self.options, self.options.embedding_size
        self.kg = build_knowledge_graph(dataset, self.device)
        self.meta_paths = [*build_meta_paths(self.graph, self.kg.item_edges, options)]
        self.nodes = create_embedding_table(self.n_entities + self.n_users, width)
        if options.path_nodes == "pretrained":
            self.register_buffer("path_nodes", torch.zeros(self.nodes.shape))
            self.convolutions = nn.ModuleList(nn.Linear(4 * width, width) for _ in self.meta_paths)
        else:
            self.convolution = nn.Linear(2 * width, width)  # a window of two nodes
        self.dropout = nn.Dropout(options.dropout_prob)
        self.of_pair = nn.Linear(2 * width, width)
        self.of_context = nn.Linear(width, width, bias=False)
        self.path_score = nn.Linear(width, 1)
        self.user_gate = nn.Linear(2 * width, width)
        self.item_gate = nn.Linear(2 * width, width)
        self.network = build_mlp(3 * width, 2 * width, width, 1)

    @torch.no_grad()
    def pretrain(self) -> None:
        if self.options.path_nodes == "pretrained":
            users, items = self.compute_spectral_vectors()
            entities = impute_zero_rows(
                self.kg.edges, pad(items, (0, 0, 0, self.n_entities - self.n_items))
            )
            self.path_nodes[:] = self.nodes[:] = torch.cat([normalize(entities), users])

    def _encode_paths(self, path_index: int, paths: Tensor) -> Tensor:
        """Encode instances of one meta-path: (n, 4) -> (n, d)"""
        if self.options.path_nodes == "pretrained":
            return self.convolutions[path_index](
                embedding(paths, self.path_nodes).flatten(1)
            ).relu()
        nodes = embedding(paths, self.nodes)
        return self.convolution(torch.cat([nodes[:, :-1], nodes[:, 1:]], 2)).relu().amax(1)

    def _compute_context(self, path_index: int, user: Tensor, item: Tensor) -> Tensor:
        """Return the maximum over each pair's instances of one meta-path."""
        pair, first, middle = self.meta_paths[path_index].find_instances(user, item)
        paths = torch.stack([user[pair] + self.n_entities, first, middle, item[pair]], 1)
        is_other = paths[:, 0] != middle
        encoded = self.dropout(self._encode_paths(path_index, paths[is_other]))
        rows = pair[is_other, None].expand_as(encoded)
        empty = encoded.new_zeros(len(user), encoded.shape[1])
        return empty.scatter_reduce(0, rows, encoded, "amax")

    def _apply_gate(self, gate: nn.Linear, endpoint: Tensor, context: Tensor) -> Tensor:
        weights = gate(torch.cat([endpoint, context], 1)).relu()
        if self.options.gate == "softmax":
            weights = weights.softmax(1) * weights.shape[1]  # 1 on average
        return weights * endpoint

    def score_pairs(self, shared: tuple[Tensor, ...], user: Tensor, item: Tensor) -> Tensor:
        endpoints = [self.nodes.index_select(0, node) for node in (user + self.n_entities, item)]
        path_indices = range(len(self.meta_paths))
        contexts = torch.stack(
            [self._compute_context(path_index, user, item) for path_index in path_indices], 1
        )
        hidden = (self.of_pair(torch.cat(endpoints, 1))[:, None] + self.of_context(contexts)).relu()
        context = (self.path_score(hidden).softmax(1) * contexts).sum(1)
        gated_user = self._apply_gate(self.user_gate, endpoints[0], context)
        gated_item = self._apply_gate(self.item_gate, endpoints[1], context)
        return self.network(torch.cat([gated_user, context, gated_item], 1))[:, 0]

    def get_regularized_rows(self, batch: TripleBatch) -> list[Tensor]:
        return batch._replace(user=batch.user + self.n_entities).select_rows(self.nodes, self.nodes)
