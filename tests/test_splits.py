"""Filters and random splits, duplicatesst stock RecBole."""

import sys
from collections import Counter
from copy import deepcopy
from importlib import import_module

import numpy as np
import pandas as pd
import pytest
from helpers import PAIRS, build_untrained_model, write_dataset
from hypothesis import given
from hypothesis import strategies as st
from recbole.config import Config
from recbole.data.dataset import Dataset, KnowledgeBasedDataset
from recbole.utils import init_seed

import recbole_kgil
from recbole_kgil.api.keywords import resolve_run_options
from recbole_kgil.data.split import sample_holdout_rows
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.options.resolve import find_recbole_directory
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.registry import BUILT_IN_MODELS, resolve_options


def load_split_pairs(settings):
    splits = load_data(resolve_options((), {"topk": [1]} | settings)).splits
    parts = splits.train.pairs, splits.valid.pairs, splits.test.pairs
    return [{(splits.users[u], splits.items[i]) for u, i in part} for part in parts]


@pytest.fixture(scope="module")
def stock_data(tmp_path_factory):
    """Atomic files with a long tail of users, items, entities and relations."""
    random = np.random.default_rng(0)
    rows = [(u, i) for u in range(60) for i in random.permutation(90)[: u % 30 + 1]]
    inter = pd.DataFrame(
        {
            "user_id:token": [f"u{user}" for user, _ in rows],
            "item_id:token": [f"i{item}" for _, item in rows],
            "rating:float": random.integers(1, 6, len(rows)),
            "device:token": random.choice(["web", "app", "tv"], len(rows)),
            "timestamp:float": random.permutation(len(rows)),
        }
    )
    duplicates = inter.sample(200, random_state=0)
    duplicates = duplicates.assign(
        **{"rating:float": 5, "timestamp:float": np.arange(200) * 5 + 0.5}
    )
    triplets = {
        "head_id:token": [f"e{n}" for n in random.integers(85, size=400)],
        "relation_id:token": [f"r{n}" for n in random.geometric(0.4, 400)],
        "tail_id:token": [f"e{n}" for n in 70 + random.geometric(0.04, 400)],
    }
    tables = {
        "kg": pd.DataFrame(triplets).drop_duplicates(),
        "link": pd.DataFrame(
            [(f"i{n}", f"e{n}") for n in range(3, 95)], columns=["item_id:token", "entity_id:token"]
        ),
        "item": pd.DataFrame(
            [(f"i{n}", 1990 + n % 20) for n in range(80)], columns=["item_id:token", "year:float"]
        ),
        "user": pd.DataFrame(
            [(f"u{n}", "abc"[n % 3]) for n in range(55)], columns=["user_id:token", "job:token"]
        ),
    }
    root = tmp_path_factory.mktemp("stock")
    for name, events in ("shop", inter), ("duplicates", pd.concat([inter, duplicates])):
        (root / name).mkdir()
        for suffix, table in (tables | {"inter": events}).items():
            table.to_csv(root / name / f"{name}.{suffix}", sep="\t", index=False)
    return root


COLUMNS = {
    "inter": ["user_id", "item_id", "rating", "device", "timestamp"],
    "kg": ["head_id", "relation_id", "tail_id"],
    "link": ["item_id", "entity_id"],
}
CORES = {"user_inter_num_interval": "[4,inf)", "item_inter_num_interval": "(3,30]"}
KG_CORES = {"entity_kg_num_interval": "[3,inf)", "relation_kg_num_interval": "[9,inf)"}
RATING_FILTER = {"val_interval": {"rating": "[2,inf)"}, "unused_col": {"inter": ["rating"]}}
SIDE_FILES = {"load_col": COLUMNS | {"item": ["item_id", "year"], "user": ["user_id", "job"]}}
STOCK_CASES = {
    "default": {},
    "ungrouped": {"eval_args": {"split": {"RS": [6, 3, 1]}, "group_by": "none"}},
    "by_time": {"eval_args": {"order": "TO"}},
    "global_cut": {"eval_args": {"order": "TO", "group_by": "none"}},
    "next_item": {"eval_args": {"split": {"LS": "valid_and_test"}, "order": "TO"}},
    "test_only": {"eval_args": {"split": {"LS": "test_only"}}},
    "valid_only": {"eval_args": {"split": {"LS": "valid_only"}, "order": "TO"}},
    "no_test": {"eval_args": {"split": {"RS": [9, 1, 0]}}},
    "no_validation": {"eval_args": {"split": {"RS": [9, 0, 1]}}},
    "unused_time": {"eval_args": {"order": "TO"}, "unused_col": {"inter": ["timestamp"]}},
    "cores": CORES,
    "tokens": {"val_interval": {"device": ["web", "tv"], "rating": "(1,3);[4,5]"}},
    "first": {"dataset": "duplicates", "rm_dup_inter": "first"} | RATING_FILTER,
    "last": {"dataset": "duplicates", "rm_dup_inter": "last"} | RATING_FILTER | CORES,
    "repeatable": {"dataset": "duplicates", "repeatable": True},
    "side_files": {"val_interval": {"year": "[1993,inf)", "job": ["a", "b"]}} | SIDE_FILES | CORES,
    "kg": {"model": "CKE"},
    "kg_benchmark": {"model": "CKE", "kg_reverse_r": True} | RATING_FILTER | CORES | KG_CORES,
    "kg_relations": {"model": "CKE", "val_interval": {"relation_id": ["r2", "r3"]}},
}


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
@pytest.mark.parametrize("settings", STOCK_CASES.values(), ids=STOCK_CASES)
def test_the_counts_and_the_split_are_stock_recboles(stock_data, monkeypatch, settings):
    given = {"model": "BPR", "dataset": "shop", "data_path": str(stock_data), "load_col": COLUMNS}
    given |= settings
    monkeypatch.setattr(sys, "argv", ["stock"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setattr(Config, "compatibility_settings", lambda _: None)
    monkeypatch.setattr(np, "float", float, raising=False)
    with_kg = given["model"] == "CKE"
    config = Config(config_dict=deepcopy(given))
    stock = KnowledgeBasedDataset(config) if with_kg else Dataset(config)
    init_seed(2020, True)
    parts = []
    for part in stock.build():
        users, items = (part.id2token(f, part.inter_feat[f].numpy()) for f in COLUMNS["inter"][:2])
        parts.append(set(zip(users, items, strict=True)))

    given["drop_unlinked_items"] = with_kg
    assert load_split_pairs(given) == parts
    if with_kg:
        _, _, ours, _ = build_untrained_model(given, topk=[1])
        for count in "user_num", "item_num", "entity_num", "relation_num":
            assert getattr(ours, count) == getattr(stock, count)
        assert len(ours.kg_feat) == len(stock.kg_feat)


def test_rows_below_the_threshold_are_non_positive(stock_data):
    rows = pd.read_csv(stock_data / "shop" / "shop.inter", sep="\t")
    positive = {tuple(row[:2]) for row in rows[rows["rating:float"] >= 4].to_numpy()}
    data = {"dataset": "shop", "data_path": stock_data, "threshold": {"rating": 4}}
    assert set.union(*load_split_pairs(data)) == positive
    assert recbole_kgil.check(**data).seen_only == len(rows) - len(positive)


def test_an_interval_without_its_quotes_is_not_read_as_two_tokens(stock_data):
    with pytest.raises(OptionError, match="takes an interval in quotes"):
        recbole_kgil.check("shop", data_path=stock_data, val_interval="{rating: [3,5]}")
    with pytest.raises(DataError, match="needs a column named ratng"):
        recbole_kgil.check("shop", data_path=stock_data, val_interval={"ratng": "[3,5]"})


KG_MODELS = [entry for entry in BUILT_IN_MODELS if entry.options.model_construct().needs_kg]


@pytest.mark.parametrize("entry", KG_MODELS, ids=lambda entry: entry.name)
def test_a_model_gets_inverse_triplets_once(stock_data, entry):
    module = import_module(entry.model.partition(":")[0])
    builds_inverses = "build_knowledge_graph" in vars(module) or entry.name.startswith("KGIL")
    options = resolve_options((), {"model": entry.name, "dataset": "shop", "data_path": stock_data})
    splits = load_data(options).splits
    config = KGILConfig(options.model_copy(update={"kg_reverse_r": True}))
    copies = len(KGDataset(config, splits).kg_feat) / len(splits.training_knowledge.nodes.triplets)
    assert copies == (1 if builds_inverses else 2)


@pytest.mark.parametrize("model", ["KGIL", "KGILPlus", "BPR", "EASE", "KGAT"])
def test_recboles_own_default_files_are_accepted(model):
    names = "overall", "dataset/sample", "dataset/ml-100k", "quick_start_config/knowledge_base"
    files = [find_recbole_directory() / "properties" / f"{name}.yaml" for name in names]
    options = resolve_run_options(files, {"model": model})
    assert (options.selection_metric, options.topk, options.epochs) == ("mrr@10", [10], 300)


def test_ml_100k_keeps_all_its_rows():
    report = recbole_kgil.check("ml-100k")
    assert (report.users, report.items, report.interactions) == (943, 1682, 100_000)
    assert (report.triplets, report.linked_items) == (91_631, 1598)


def test_protocols_differ_only_in_what_train_keeps(tmp_path):
    valid, test = [PAIRS[0], ("u0", "i2")], [PAIRS[1], PAIRS[2], ("u0", "i4")]
    data = write_dataset(tmp_path, train=PAIRS, valid=valid, test=test)
    assert load_split_pairs(data) == [set(PAIRS[3:]), set(valid), set(test)]
    assert load_split_pairs(data | {"protocol": "published"}) == [set(PAIRS), set(valid), set(test)]
    assert "test pairs that are also in train: 2" in str(recbole_kgil.check(**data))


@pytest.mark.parametrize("holdout", ["pairs", "items"])
def test_validation_is_held_out_identically_for_every_model(tmp_path, holdout):
    data = write_dataset(tmp_path, train=PAIRS, test=[("u0", "i4")])
    data |= {"valid_ratio": 0.2, "valid_holdout": holdout}
    train, valid, _ = load_split_pairs(data)
    assert train | valid == set(PAIRS) and not train & valid and 8 <= len(valid) <= 15
    assert bool({i for _, i in train} & {i for _, i in valid}) == (holdout == "pairs")
    assert load_split_pairs(data | {"model": "KGILPlus", "use_kg": False})[1] == valid
    assert load_split_pairs(data | {"seed": 1})[1] != valid


@given(
    users=st.lists(st.integers(0, 20), min_size=1),
    ratio=st.floats(0.01, 0.5),
    seed=st.integers(0, 99),
)
def test_no_user_loses_every_pair(users, ratio, seed):
    users = np.array(users)
    is_held_out = sample_holdout_rows(users, ratio, seed)
    assert set(users[~is_held_out]) == set(users)
    assert is_held_out.any() == (len(set(users)) < len(users))


def test_unsplit_and_pre_split_files_side_by_side_are_ambiguous(tmp_path):
    write_dataset(tmp_path)
    data = write_dataset(tmp_path, train=PAIRS[1:], test=PAIRS[:1])
    with pytest.raises(DataError, match="has both"):
        load_split_pairs(data)
    assert load_split_pairs(data | {"benchmark_filename": "train,test"})[2] == {PAIRS[0]}


@pytest.mark.parametrize("size", [2, 3, 4])
def test_users_with_few_items_take_turns_at_being_held_out(tmp_path, size):
    pairs = [(f"u{user}", f"i{(user + n) % 17}") for user in range(100) for n in range(size)]
    parts = load_split_pairs(write_dataset(tmp_path, pairs=pairs))
    assert [len(part) for part in parts] == [80 * size, 10 * size, 10 * size]
    assert max(Counter(user for user, _ in parts[1] | parts[2]).values()) == 1


def test_one_account_does_not_take_the_whole_validation_split():
    users = np.concatenate([np.arange(10_000) % 1000, np.full(100_000, 1000)])
    for seed in range(5):
        assert 490 <= sample_holdout_rows(users, 0.05, seed)[:10_000].sum() <= 510
