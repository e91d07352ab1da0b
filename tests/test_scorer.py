"""Invariants of KGILPlus's scorer under every task, whichever channels it uses."""

from dataclasses import replace

import numpy as np
import pytest
from helpers import compute_all_scores, to_dense
from numpy.testing import assert_allclose, assert_array_equal

from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import NON_POSITIVE_WEIGHT, WITHDRAWAL_WEIGHT, Interactions
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.scoring import scorer as scorers
from recbole_kgil.scoring.rankers.counts import CountRanker
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.store import tensors
from recbole_kgil.store.scorers import load_scorer, save_scorer

USERS = np.array([0, 1, 2, 30, 2, 77])


def build_history(scorer, user, items=(), weight=1.0):
    """Return one user's history, with fresh events."""
    items = np.array(items, np.int64)
    fresh = Interactions(items * 0, items, None, np.full(len(items), weight, np.float32))
    return scorer.build_histories(np.array([user]), fresh)


def get_extractors(scorer):
    return scorer.pipeline.get_extractors(scorer.pipeline.heads["default"])


def append_events(data, user, items, weight=1.0):
    """Return the snapshot with the fresh events of `build_history` appended."""
    ones, events = np.ones(len(items), np.int64), data.events
    time = None if events.time is None else events.time.max() * ones
    more = Interactions(user * ones, np.array(items), time, np.float32(weight * ones))
    return replace(data, events=Interactions.concatenate([events, more]))


def test_explanations_add_up_to_the_score_and_give_a_reason(plus_run):
    scorer, parts = plus_run.load_serving_scorer(), set()
    histories = [build_history(scorer, user) for user in (0, 1, 2, 30)]
    for history in *histories, build_history(scorer, 0, [5]), build_history(scorer, 3, [9, 9, 40]):
        scores, top = compute_all_scores(scorer, history)[0], scorer.top_k(history, 36)[1][:, ::6]
        for item in *top[0].tolist(), *history.positives.col[:1].tolist(), len(scores) - 1:
            explanation = scorer.explain_score(history, item)
            assert explanation.exact and explanation.score == pytest.approx(scores[item], abs=1e-4)
            assert sum(path.value for path in explanation.paths) == pytest.approx(
                explanation.score, abs=1e-4
            )
            assert {path.part for path in explanation.paths} <= set(explanation.descriptions)
            assert {path.had for path in explanation.paths} <= {
                None,
                *history.positives.col.tolist(),
            }
            assert explanation.reason[0].isupper()
            assert scorer.format_reasons(history, np.array([[item]])) == [[explanation.reason]]
            parts |= {path.part for path in explanation.paths if path.value}
    assert parts >= {channel.part for channel in get_extractors(scorer)} - {"popular_items"}


def rank_densely(scorer, histories, k, allowed=True, keep_seen=False):
    scores = np.where(allowed & scorer.data.offered, compute_all_scores(scorer, histories), -np.inf)
    if not keep_seen:
        scores[to_dense(histories.excluded) > 0] = -np.inf
    order = np.argsort(-scores, 1, kind="stable")[:, :k]
    best = np.take_along_axis(scores, order, 1)
    return best, order * (best > -np.inf)


@pytest.mark.parametrize("k", [1, 40])
def test_top_k_is_exact_when_the_candidates_run_out(plus_run, k):
    scorer = plus_run.load_serving_scorer()
    histories = scorer.log.all_user_histories
    top = scorer.top_k(histories, 30)[1]
    for each in histories, histories.exclude_items(np.arange(len(top)).repeat(30), top.ravel()):
        assert_array_equal(scorer.top_k(each, k), rank_densely(scorer, each, k))


@pytest.mark.parametrize("own_half_life", [None, 1e6])
def test_the_search_of_the_count_and_vector_rankers_is_exact(plus_runs, own_half_life):
    scorer = plus_runs("repeats").load_serving_scorer().without_pipeline()
    counts = replace(scorer, ranker=CountRanker.from_log(scorer.log, 1e6, own_half_life))
    for each in scorer, counts:
        histories = each.log.all_user_histories
        assert_array_equal(each.top_k(histories, 7), rank_densely(each, histories, 7))


def test_every_non_zero_feature_has_terms_and_a_name(plus_run):
    scorer = plus_run.load_serving_scorer()
    for history in build_history(scorer, 1), build_history(scorer, 0, [5, 8]):
        _, (pairs, _, _, features), profiles, counts = scorer.pipeline.extract_features(history)
        assert np.isfinite(features).all()
        by_channel = np.split(features, np.cumsum(counts)[:-1], 1)
        for channel, values in zip(get_extractors(scorer), by_channel, strict=True):
            assert len(set(channel.feature_names)) == values.shape[1]
            for index in np.flatnonzero(values.any(1))[::5]:
                terms = channel.explain(profiles[channel.name], int(pairs.col[index]))
                assert terms.values.sum(0)[values[index] != 0].all(), channel.name


def test_a_stored_scorer_gives_identical_scores(plus_run, tmp_path, monkeypatch):
    monkeypatch.setattr("recbole_kgil.store.scorers.MIN_INDEXED_EVENTS", 0)
    original = (
        plus_run.load_test_scorer()
        .update_from_snapshot(plus_run.load_serving_scorer().data)
        .with_new_item_offset(0.5)
    )
    save_scorer(tmp_path / "scorer", original)
    stored = load_scorer(tmp_path / "scorer")
    assert_array_equal(compute_all_scores(stored), compute_all_scores(original))
    first, second = (
        each.explain_score(build_history(each, 1, [7]), 9) for each in (original, stored)
    )
    assert first == second


@pytest.mark.parametrize("keep_seen", [False, True])
@pytest.mark.parametrize("share", [0.05, 0.5, 1])
def test_a_filtered_list_is_the_true_top_k(plus_run, share, keep_seen):
    scorer = plus_run.load_serving_scorer()
    histories = scorer.build_histories(USERS)
    allowed = np.random.default_rng(0).random(len(scorer.data.items)) < share
    actual = scorer.top_k(histories, 20, allowed=allowed, keep_seen=keep_seen)
    assert_array_equal(actual, rank_densely(scorer, histories, 20, allowed, keep_seen))


def test_scores_do_not_depend_on_threads_or_blocks(plus_run, monkeypatch):
    scorer = plus_run.load_serving_scorer()
    histories = scorer.build_histories(np.arange(len(scorer.data.users)))
    expected = scorer.top_k(histories, 10, threads=1)
    rows = np.random.default_rng(0).permutation(len(histories))
    for size, threads in (1, 1), (7, 3):
        monkeypatch.setattr(scorers, "USERS_PER_BLOCK", (size, size))
        other = replace(scorer)
        assert_array_equal(other.top_k(histories, 10, threads=threads), expected)
        assert_array_equal(
            other.score_pairs(histories, rows, expected[1][rows, 3]), expected[0][rows, 3]
        )


def test_fresh_events_change_only_their_own_row(plus_run):
    scorer = plus_run.load_serving_scorer()
    fresh = Interactions(np.array([3, 3]), np.array([11, 12]))
    before, after = (
        compute_all_scores(scorer, scorer.build_histories(USERS, each)) for each in (None, fresh)
    )
    assert (before != after).any(1).tolist() == [False, False, False, True, False, False]
    assert_array_equal(after[3], compute_all_scores(scorer, build_history(scorer, 30, [11, 12]))[0])


def test_a_view_hides_its_item_and_changes_no_score(plus_runs):
    scorer = plus_runs("random").load_test_scorer()
    scores, items = scorer.top_k(build_history(scorer, 1), 6)
    after = scorer.top_k(build_history(scorer, 1, items[0, :1], NON_POSITIVE_WEIGHT), 5)
    assert_array_equal(after, (scores[:, 1:], items[:, 1:]))


def test_incremental_updates_equal_one_and_do_not_modify_their_source(plus_run, tmp_path):
    scorer, full_snapshot = plus_run.load_validation_scorer(), plus_run.load_serving_scorer().data
    save_scorer(tmp_path / "before", scorer)
    stepped, events = scorer, full_snapshot.events
    for count in np.linspace(len(scorer.data.events), len(events), 4).astype(int)[1:]:
        stepped = stepped.update_from_snapshot(replace(full_snapshot, events=events[:count]))
    assert_array_equal(
        compute_all_scores(stepped), compute_all_scores(scorer.update_from_snapshot(full_snapshot))
    )
    assert_array_equal(
        compute_all_scores(stepped), compute_all_scores(plus_run.load_serving_scorer())
    )
    scorer.update_from_snapshot(append_events(scorer.data, 1, range(1, len(scorer.data.items))))
    save_scorer(tmp_path / "after", scorer)
    np.testing.assert_equal(
        tensors.load_tensors(tmp_path / "after"), tensors.load_tensors(tmp_path / "before")
    )


def test_restoring_withdrawn_interactions_restores_the_user_vector(plus_runs):
    scorer = plus_runs("random").load_test_scorer()
    own = build_history(scorer, 1).positives.col
    without = append_events(scorer.data, 1, own, WITHDRAWAL_WEIGHT)
    stepped = scorer.update_from_snapshot(without).update_from_snapshot(
        append_events(without, 1, own)
    )
    assert_array_equal(stepped.get_vectors()[0][1], scorer.get_vectors()[0][1])


def test_an_erased_user_has_no_learned_parameters(plus_run):
    scorer = plus_run.load_test_scorer()
    data, ids = scorer.data, [*scorer.data.users]
    ids[1] = ""
    later = scorer.update_from_snapshot(
        replace(data, users=IdMap(ids), events=data.events[data.events.user != 1])
    )
    assert not later.ranker.users[1].any() and not later.ranker.trained_on[1]
    assert_array_equal(*compute_all_scores(later)[:2])


def test_a_log_without_events_still_answers(plus_run):
    scorer = plus_run.load_test_scorer()
    emptied = scorer.update_from_snapshot(replace(scorer.data, events=scorer.data.events[:0]))
    for history in build_history(emptied, 0), build_history(emptied, 0, [3]):
        scores, items = emptied.top_k(history, 3)
        assert (
            np.isfinite(scores).all()
            and items.all()
            and all(emptied.format_reasons(history, items)[0])
        )


def test_new_users_items_and_relations_are_used_after_an_update(plus_run):
    """The new item has the attributes of item 5, and one of a new relation."""
    scorer = plus_run.load_serving_scorer()
    old, user, item = scorer.data.knowledge, len(scorer.data.users), len(scorer.data.items)
    triplets = old.triplets[old.triplets[:, 0] == old.item_entity[5]]
    triplets = np.vstack([triplets, [0, len(old.relations), triplets[0, 2]]])
    triplets[:, 0] = len(old.entities)
    knowledge = replace(
        old,
        items=old.items.append_ids(["novelty"]),
        entities=old.entities.append_ids(["novelty"]),
        relations=old.relations.append_ids(["mood"]),
        item_entity=np.append(old.item_entity, len(old.entities)),
        triplets=np.vstack([old.triplets, triplets]),
    )
    data = Snapshot.from_events(
        scorer.data.users.append_ids(["newcomer"]), knowledge, scorer.data.events
    )
    later = scorer.update_from_snapshot(append_events(data, user, [5]))
    assert (
        later.top_k(build_history(later, user), 1, allowed=np.arange(item + 1) == item)[1] == item
    )
    explanation = later.explain_score(build_history(later, user), item)
    assert sum(path.value for path in explanation.paths if path.had == 5 and path.entity) > 0
    assert item in later.find_similar_items(np.array([5]), 20)[1]


def test_a_removed_item_is_never_offered(plus_run):
    scorer = plus_run.load_serving_scorer()
    removed = scorer.top_k(scorer.build_histories(USERS), 2)[1].ravel()
    offered = scorer.data.offered & ~np.isin(np.arange(len(scorer.data.items)), removed)
    later = scorer.update_from_snapshot(replace(scorer.data, offered=offered))
    assert not np.isin(later.top_k(later.build_histories(USERS), 200)[1], removed).any()
    assert not np.isin(later.find_similar_items(USERS + 1, 200)[1], removed).any()


def test_similar_items_are_those_of_the_highest_cosine(plus_runs):
    scorer, queries = plus_runs("random").load_serving_scorer(), np.array([4, 9, 4])
    items = scorer.ranker.query_items.astype(np.float64)[1:]
    items /= np.linalg.norm(items, axis=1, keepdims=True)
    cosines = items[queries - 1] @ items.T
    cosines[np.arange(3), queries - 1] = -np.inf
    best, ids = scorer.find_similar_items(queries, 5)
    assert_allclose(best, -np.sort(-cosines)[:, :5], atol=1e-5)
    assert_allclose(best, np.take_along_axis(cosines, ids - 1, 1), atol=1e-5)


def test_an_item_that_came_after_a_models_vectors_has_no_score(plus_runs):
    log = plus_runs("random").load_serving_scorer().log
    ranker = VectorRanker(np.ones((9, 2), np.float32), -np.ones((5, 2), np.float32), np.zeros(5))
    scorer = scorers.Scorer("BPR", log, ranker, 0)
    scores = scorer.score_pairs(
        build_history(scorer, 1), np.zeros(3, np.int64), np.array([4, 5, 100])
    )
    assert scores.tolist() == [-2, -np.inf, -np.inf]


def test_a_fresh_event_from_long_ago_is_sorted_into_the_history(plus_run):
    scorer = plus_run.load_serving_scorer()
    history = scorer.build_histories(
        np.array([1]), Interactions(*np.array([[0], [9]]), np.zeros(1))
    )
    assert history.events.col[0] == 9 and np.isfinite(compute_all_scores(scorer, history)).all()
