"""Measure how well triplet relevance detects each kind of KG error, and its false positive rate.

Each row corrupts a share of the KG in one way. It gives the AUC of corrupted against original
triplets, and the share of each that the audit marks as doubtful. Takes the data options of
`recbole-kgil`.
"""

import json
import sys
import time

import numpy as np
import torch
from sklearn.metrics import roc_auc_score

from recbole_kgil.cli.parsing import CommandParser
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.graph import InteractionGraph, KnowledgeGraph
from recbole_kgil.nn.spectral import compute_spectral_vectors
from recbole_kgil.registry import resolve_options
from recbole_kgil.relevance import compute_triplet_relevance
from recbole_kgil.serving.auditing import LOW_RELEVANCE_THRESHOLD

CANDIDATE_COUNT = 200  # sampled triplets of one relation; a swap takes the most similar item's tail


def sample_same_relation(triplets, rows, random, size=None):
    """Return random triplet indices with the same relation as each of `rows`."""
    relation = triplets[:, 1]
    counts = np.bincount(relation)
    of_rows = relation[rows, None]
    offsets = random.integers(counts[of_rows], size=(len(rows), size or 1))
    source_rows = np.argsort(relation, kind="stable")[(counts.cumsum() - counts)[of_rows] + offsets]
    return source_rows if size else source_rows[:, 0]


def sample_random_tails(triplets, rows, items, random):
    return 2, triplets[sample_same_relation(triplets, rows, random), 2]


def sample_similar_tails(triplets, rows, items, random):
    source_rows = sample_same_relation(triplets, rows, random, CANDIDATE_COUNT)
    vectors = np.zeros((triplets.max() + len(items), items.shape[1]), np.float32)
    vectors[: len(items)] = torch.nn.functional.normalize(items)
    own = vectors[triplets[rows, 0]]
    similarity = np.stack([(vectors[triplets[each, 0]] * own).sum(1) for each in source_rows.T], 1)
    similarity[(triplets[source_rows, ::2] == triplets[rows, None, ::2]).any(2)] = -2
    return 2, triplets[source_rows[np.arange(len(rows)), similarity.argmax(1)], 2]


def sample_wrong_relations(triplets, rows, items, random):
    return 1, random.choice(np.unique(triplets[:, 1]), len(rows))


def sample_random_heads(triplets, rows, items, random):
    return 0, random.integers(1, len(items), len(rows))


ERRORS = {
    "random tail (trained on)": sample_random_tails,
    "a similar item's tail": sample_similar_tails,
    "wrong relation": sample_wrong_relations,
    "random head": sample_random_heads,
}


def corrupt_triplets(triplets, error, rate, items, random):
    """Return the triplets with a share `rate` of those of items corrupted, and their mask."""
    of_items = np.flatnonzero(triplets[:, 0] < len(items))
    rows = random.permutation(of_items)[: round(rate * len(of_items))]
    column, values = error(triplets, rows, items, random)
    changed = triplets.copy()
    changed[rows, column] = values
    changed = np.unique(changed, axis=0)
    sizes = (max(triplets.max(), len(items)) + 1,) * 3
    keys, original_keys = (
        np.ravel_multi_index(tuple(each.T), sizes) for each in (changed, triplets)
    )
    return changed, ~np.isin(keys, original_keys)


def main():
    parser = CommandParser("", __doc__)
    parser.add_config_files()
    parser.add_argument("--rate", type=float, default=0.05)
    args, settings = parser.parse_with_options(sys.argv[1:])
    options = resolve_options(args.config_files, settings)
    splits = load_data(options).splits
    nodes, random = splits.training_knowledge.nodes, np.random.default_rng(options.seed)
    pairs = torch.from_numpy(splits.train.pairs).long().T.contiguous()
    graph = InteractionGraph(*pairs, splits.n_users, splits.n_items)
    _, items = compute_spectral_vectors(graph, options.embedding_size, options.seed)

    def compute_relevance(triplets):
        sizes = len(nodes.entity), len(splits.training_knowledge.relations) + 1, splits.n_items
        kg = KnowledgeGraph(torch.from_numpy(triplets).long(), *sizes)
        return compute_triplet_relevance(kg, items, graph.item_degree, options).numpy()

    started = time.process_time()
    doubtful = compute_relevance(nodes.triplets) < LOW_RELEVANCE_THRESHOLD
    row = {"error": "none", "triplets": len(doubtful), "doubtful": int(doubtful.sum())}
    print(json.dumps(row | {"cpu_seconds": round(time.process_time() - started, 2)}), flush=True)
    for name, error in ERRORS.items():
        triplets, is_false = corrupt_triplets(nodes.triplets, error, args.rate, items, random)
        if not is_false.any():
            continue
        relevance = compute_relevance(triplets)
        doubtful = relevance < LOW_RELEVANCE_THRESHOLD
        metrics = {
            "auc": roc_auc_score(is_false, -relevance),
            "true_positive_rate": doubtful[is_false].mean(),
            "false_positive_rate": doubtful[~is_false].mean(),
        }
        rounded = {key: round(float(value), 4) for key, value in metrics.items()}
        print(json.dumps({"error": name} | rounded), flush=True)


if __name__ == "__main__":
    main()
