"""A study's perturbations, groups, summary and tables."""

from collections import Counter
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from helpers import build_untrained_model
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import stats

from recbole_kgil.data.task import RANDOM_SPLIT, TEMPORAL_SPLIT
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.experiments.study import tables
from recbole_kgil.experiments.study.findings import Study
from recbole_kgil.experiments.study.measure import assign_groups, evaluate_groups
from recbole_kgil.experiments.study.perturbations import apply_perturbation
from recbole_kgil.experiments.study.plan import Perturbation
from recbole_kgil.experiments.study.published import find_published_scores
from recbole_kgil.experiments.study.summary import summarize_runs
from recbole_kgil.options.data import DataOptions

SEEDS = st.integers(0, 2**32 - 1)


@pytest.fixture(scope="module")
def holdout(planted):
    _, config, _, splits = build_untrained_model(planted)
    return Holdout(config, splits, "test")


@pytest.fixture(scope="module")
def splits(holdout):
    return holdout.splits


def to_row_set(array):
    return set(map(tuple, array.tolist()))


def get_triplets(splits, columns=slice(None)):
    return to_row_set(splits.knowledge.triplets[:, columns])


def perturb_at_rates(splits, kind, rates, seed):
    return [apply_perturbation(splits, Perturbation(kind, rate), seed) for rate in rates]


@settings(max_examples=5)
@given(seed=SEEDS)
def test_replaced_tails_keep_their_relation(splits, seed):
    low, high = perturb_at_rates(splits, "tails", (0.1, 0.3), seed)
    true = get_triplets(splits)
    false = get_triplets(high) - true
    assert 0.2 < len(false) / len(true) <= 0.3  # a hub tail often draws itself
    assert get_triplets(low) - true < false and high.train is splits.train
    assert get_triplets(high, [1, 2]) <= get_triplets(splits, [1, 2])


@settings(max_examples=3)
@given(seed=SEEDS)
def test_as_many_false_triplets_as_true_can_be_added(splits, seed):
    low, high = perturb_at_rates(splits, "triplets", (0.3, 1), seed)
    assert get_triplets(splits) < get_triplets(low) < get_triplets(high)
    assert len(high.knowledge.triplets) == len(get_triplets(high))
    assert 1.99 < len(get_triplets(high)) / len(get_triplets(splits)) <= 2
    for columns in [0, 1], [1, 2]:
        assert get_triplets(high, columns) == get_triplets(splits, columns)


@settings(max_examples=5)
@given(seed=SEEDS)
def test_added_interactions_are_new_and_never_held_out(splits, seed):
    (noisy,) = perturb_at_rates(splits, "interactions", [0.2], seed)
    added = to_row_set(noisy.train.pairs) - to_row_set(splits.train.pairs)
    assert 0.18 < len(added) / len(splits.train) <= 0.2
    assert len(noisy.train) == len(splits.train) + len(added)
    assert not added & (to_row_set(splits.valid.pairs) | to_row_set(splits.test.pairs))
    assert noisy.test is splits.test and noisy.valid is splits.valid


def test_added_interactions_preserve_the_true_times_and_weights(splits):
    index = np.arange(len(splits.train))
    dated = replace(splits.train, time=10.0 * index, weight=(index % 3).astype(np.float32))
    noisy = perturb_at_rates(replace(splits, train=dated), "interactions", [0.5], 0)[0].train
    is_true = np.isin(noisy.pair_keys, dated.pair_keys)
    assert np.array_equal(noisy.time[is_true], dated.time) and (np.diff(noisy.time) >= 0).all()
    assert np.array_equal(noisy.weight[is_true], dated.weight)
    assert set(noisy.weight[~is_true]) == {1}
    assert np.array_equal(dated.user[(noisy.time[~is_true] / 10).astype(int)], noisy.user[~is_true])


def test_a_shuffled_kg_gives_each_item_the_triplets_of_another(splits):
    def list_attributes(data):
        triplets = data.training_knowledge.nodes.triplets
        items = range(len(data.items))
        return [frozenset(to_row_set(triplets[triplets[:, 0] == item, 1:])) for item in items]

    true = list_attributes(splits)
    shuffled = list_attributes(apply_perturbation(splits, Perturbation("shuffle"), 0))
    assert Counter(true) == Counter(shuffled) and not shuffled[0]
    assert np.mean([a == b for a, b in zip(true, shuffled, strict=True)]) < 0.05


def test_groups_are_equal_in_members_or_in_pairs():
    degree = np.array([10, 1, 1, 1, 1, 1, 5, 5, 5, 10, 10])
    assert assign_groups(degree[1:], by_pairs=False).tolist() == [0, 0, 1, 1, 2, 2, 3, 3, 4, 4]
    assert assign_groups(degree, by_pairs=True).tolist() == [2, 0, 0, 0, 0, 0, 0, 1, 1, 3, 4]


def test_group_scores_equal_a_direct_count(holdout, splits):
    items = np.tile(np.arange(1, splits.n_items), (len(holdout), 1))
    lists = np.random.default_rng(0).permuted(items, axis=1)[:, :20]
    groups = {(each["grouping"], each["number"]): each for each in evaluate_groups(holdout, lists)}
    assert len(groups) == 15
    for grouping in "users by activity", "users by sparsity level":
        ordered = [groups[grouping, number] for number in range(1, 6)]
        total = sum(group["members"] * group["test"]["recall@20"] for group in ordered)
        assert total / len(holdout) == pytest.approx(holdout.compute_metrics(lists)["recall@20"])
        assert ordered[0]["degrees"][1] <= ordered[1]["degrees"][0] < ordered[4]["degrees"][0]
    degree = np.bincount(splits.train.pairs[:, 1], minlength=splits.n_items)
    popular = np.flatnonzero(assign_groups(degree[1:], True) == 4) + 1
    listed = dict(zip(holdout.users.tolist(), lists.tolist(), strict=True))
    hits = pd.DataFrame(
        [(u, i in listed[u]) for u, i in splits.test.pairs.tolist() if i in popular]
    )
    expected = hits.groupby(0)[1].mean().mean()
    assert groups["items by popularity", 5]["test"]["recall@20"] == pytest.approx(expected)


def test_a_user_counts_once_however_many_seeds_tested_them():
    scores = {
        "new": [{"a": 1.0, "b": 0.5, "c": 0.0}, {"d": 1.0, "a": 0.5}],
        "old": [{"c": 0.25, "b": 0.0, "a": 0.0}, {"d": 0.5, "a": 0.5}],
    }
    runs = pd.DataFrame(
        {"model": model, "part": "", "setting": "", "seed": seed, "reference": ("old", "", "")}
        | {"recall": np.mean(list(by_user.values())), "user_scores": pd.Series(by_user)}
        for model, by_seed in scores.items()
        for seed, by_user in enumerate(by_seed)
    )
    expected = stats.ttest_1samp([0.5, 0.5, -0.25, 0.5], 0).pvalue
    assert summarize_runs(runs, ["recall"], "recall")["p_users"][0] == pytest.approx(expected)


@pytest.mark.parametrize(
    ("without_kg", "verdict"),
    [
        (0.25, "the KG helps M (+25.0% against shuffled KG, +100.0% against no KG)."),
        (0.5, "the KG is not shown to help M"),
        (0.6, "the KG hurts M"),
    ],
)
def test_the_kg_helps_only_if_it_beats_both_controls(without_kg, verdict):
    means = {"true KG": 0.5, "shuffled KG": 0.4, "no KG": without_kg}
    runs = pd.DataFrame(
        {"model": "M", "part": "graph", "setting": name, "reference": ("M", "graph", "true KG")}
        | {"seed": seed, "recall": mean + 0.001 * index * (seed - 1)}
        | {"user_scores": pd.Series(dtype=float)}
        for index, (name, mean) in enumerate(means.items())
        for seed in range(3)
    )
    summary = summarize_runs(runs, ["recall"], "recall")
    study = Study("kg-value", "d", "recall", ["recall"], True, runs, summary, [], None, [], None)
    assert verdict in study.verdict


def test_published_scores_need_the_same_data_and_protocol():
    def find_scores(protocol="published", task=RANDOM_SPLIT, train=1_224_553):
        counts = {"users": 23_566, "train": train, "valid": 64_450, "test": 423_635}
        data = SimpleNamespace(counts=counts, splits=SimpleNamespace(task=task))
        return find_published_scores(DataOptions(dataset="lastfm", protocol=protocol), data)

    assert find_scores().scores["KGIL"] == (0.0942, 0.0817)
    assert find_scores(protocol="clean") is find_scores(task=TEMPORAL_SPLIT) is None
    assert find_scores(train=1_054_771) is None  # the overlap with the test is removed


def test_text_stays_text_in_every_table_format():
    table = tables.TextTable("a_b <i>", pd.DataFrame({"5% & λ": ["<script>|\\x", "007"]}))
    assert "<script>" not in tables.to_html(table) and "<i>" not in tables.to_html(table)
    assert r"| \<script\>\|\\x |" in tables.to_markdown(table) and "007" in tables.to_markdown(
        table
    )
    latex = tables.to_latex(table)
    assert r"5\% \& $\lambda$ \\" in latex and r"\textbackslash{}x" in latex and r"a\_b" in latex


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("[64, 32]", "{[}64, 32{]}"),
        ("*a", "{*}a"),
        ("a|b>c", r"a\textbar{}b\textgreater{}c"),
        ("a---b", "a-{}-{}-b"),
        ("a\n\nb", "a b"),
        ("^^5cinput", r"\textasciicircum{}\textasciicircum{}5cinput"),
    ],
)
def test_latex_special_characters_are_escaped(text, expected):
    assert tables.escape_latex(text) == expected
