"""The protocols and the peer that the reported figures rest on."""

import numpy as np
import pandas as pd
import pytest

from recbole_kgil.datasets.loading import load_data
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.registry import resolve_options

pytest.importorskip("lightgbm", reason="needs the benchmarks extra")
pytest.importorskip("implicit", reason="needs the benchmarks extra")

import public_logs
import tasks
import two_stage


def test_recall_averages_over_every_user_with_a_target():
    targets = pd.DataFrame({"user_id": [*"aaab"], "item_id": [*"xxyz"]})
    lists = pd.DataFrame({"user": [*"aac"], "item": [*"xzz"]})
    assert public_logs.compute_recall(lists, targets) == 0.25


def test_the_basket_protocol_splits_the_first_basket_of_four_items():
    sizes = {("a", 1): 3, ("a", 2): 5, ("a", 3): 6, ("b", 4): 14, ("c", 5): 2}
    rows = [(u, f"{b}-{n}", b, b) for (u, b), size in sizes.items() for n in range(size)]
    events = pd.DataFrame(rows, columns=["user_id", "item_id", "basket_id", "timestamp"])
    given, targets = tasks.split_first_baskets(events, 0)
    assert given["user_id"].value_counts().to_dict() == {"a": 2, "b": 5}
    assert sorted([*given["item_id"], *targets["item_id"]]) == sorted(
        events.query("basket_id in (2, 4)")["item_id"]
    )


@pytest.mark.parametrize("kind", ["time", "repeats", "sequence"])
def test_the_peer_has_our_targets_and_its_features_ignore_them(logs, kind):
    options = resolve_options((), logs[kind])
    splits = load_data(options).splits
    peer = two_stage.TwoStagePeer(splits, splits.repeatable, 20, 0)
    train, valid = map(two_stage.to_frame, (splits.train, splits.valid))
    examples = peer.build_examples(two_stage.Window(train, train, valid))
    holdout = Holdout(KGILConfig(options), splits, "valid")
    assert len(examples.target_counts) == len(holdout)
    assert examples.target_counts.sum() == holdout.target_count
    coverage = np.mean(np.bincount(examples.row, examples.is_target) / examples.target_counts)
    assert peer.compute_recall(examples, examples.is_target * 1.0) == pytest.approx(coverage)

    unseen_item = valid.assign(item=0)
    users = valid["user"].isin(holdout.users)
    blind = peer.build_examples(two_stage.Window(train, train, unseen_item[users]))
    np.testing.assert_array_equal(blind.features, examples.features)
