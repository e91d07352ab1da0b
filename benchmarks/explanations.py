"""Measure the faithfulness of explanations, and the recall of folded-in users."""

import argparse
import json
import sys
from dataclasses import replace
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import recbole_kgil  # isort: skip  (first, since it configures OpenMP)

import numpy as np

from recbole_kgil.data.interactions import Interactions
from recbole_kgil.loading.runs import open_run

PAIR_COUNT = 200  # explained pairs
K = 20


def measure_fold_in(stored):
    """Return the test users' recall as trained, and as anonymous users with the same history."""
    scorer, targets = stored.load_test_scorer(), stored.splits.test.pairs
    users, row = np.unique(targets[:, 0], return_inverse=True)
    known = stored.build_test_histories(users)
    events = Interactions(known.positives.row, known.positives.col.astype(np.int64))
    anonymous = scorer.build_histories(np.zeros_like(users), events)
    variants = {
        "trained": known,
        "folded_in": anonymous.exclude_items(known.excluded.row, known.excluded.col),
    }
    recalls = {}
    for name, histories in variants.items():
        hits = (scorer.top_k(histories, K)[1][row] == targets[:, 1:]).any(1)
        recalls[name] = float((np.bincount(row, hits) / np.bincount(row)).mean())
    return recalls


def score_without_triplets(scorer, removed, users, items):
    data = scorer.data
    knowledge = replace(data.knowledge, triplets=np.delete(data.knowledge.triplets, removed, 0))
    scorer = scorer.update_from_snapshot(replace(data, knowledge=knowledge))
    return scorer.score_pairs(scorer.build_histories(users), np.arange(len(users)), items)


def measure_faithfulness(run):
    """Return the drop in a top item's score without its 3 most important triplets, or 3 others.

    Items need at least six triplets. The triplets of all sampled items are removed together.
    """
    scorer = run.get_handler().scorer
    data, knowledge = scorer.data, scorer.data.knowledge
    random = np.random.default_rng(0)
    head, relation, tail = knowledge.triplets.T
    warm = random.permutation(np.unique(data.events.user))[: 8 * PAIR_COUNT]
    best = run.recommend(data.users.array[warm], k=1).astype(str).drop_duplicates("item")
    users, items = data.users.to_index(best["user"]), data.items.to_index(best["item"])
    selected, explaining, others = [], [], []
    for index, (user, item) in enumerate(zip(users, items, strict=True)):
        own = np.flatnonzero(head == knowledge.item_entity[item])
        if len(own) >= 6 and len(selected) < PAIR_COUNT:
            paths = run.explain(data.users[user], data.items[item], top=10**6)
            importance = paths.groupby(["relation", "entity"])["value"].sum()
            attributes = [
                (knowledge.relations[relation[n]], knowledge.entities[tail[n]]) for n in own
            ]
            order = own[
                np.argsort(
                    [-importance.get(attribute, 0) for attribute in attributes], kind="stable"
                )
            ]
            selected.append(index)
            explaining += [*order[:3]]
            others += [*random.choice(order[3:], 3, replace=False)]
    before, *after = (
        score_without_triplets(scorer, np.array(removed, int), users[selected], items[selected])
        for removed in ([], explaining, others)
    )
    drops = [float((before - scores).mean()) for scores in after]
    return {"pairs": len(selected), "drop_explaining": drops[0], "drop_others": drops[1]}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", help="a run of KGIL or KGILPlus")
    directory = parser.parse_args().run
    stored = open_run(directory)
    print(json.dumps(measure_fold_in(stored)), flush=True)
    if stored.load_serving_scorer().model == "KGILPlus":
        print(json.dumps(measure_faithfulness(recbole_kgil.load(directory))))


if __name__ == "__main__":
    main()
