"""The shop-data channels against direct computations, and their privacy and influence bounds."""

from collections import defaultdict
from dataclasses import replace
from itertools import permutations

import numpy as np
import pytest
from helpers import to_dense
from hypothesis import given
from hypothesis import strategies as st
from sklearn.linear_model import Ridge

from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.data.user_attributes import UserAttributes
from recbole_kgil.scoring import cooccurrence
from recbole_kgil.scoring.channel import Path
from recbole_kgil.scoring.channels import item_vectors
from recbole_kgil.scoring.channels.baskets import BoughtTogether, OwnBaskets
from recbole_kgil.scoring.channels.event_types import EventTypes, OwnEvents
from recbole_kgil.scoring.channels.item_vectors import ItemVectors
from recbole_kgil.scoring.channels.user_attributes import AttributeRegression
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.training.basket_folds import MAX_SPLITS_PER_BASKET, build_basket_folds
from recbole_kgil.training.folds import build_folds

USER_COUNT, ITEM_COUNT = 61, 16  # with the padding
VIEW, CART = 1, 2
CHANNELS = OwnEvents, EventTypes, BoughtTogether, OwnBaskets, ItemVectors, AttributeRegression


def build_ids(prefix, count):
    return IdMap().append_ids(f"{prefix}{index}" for index in range(1, count))


def build_log(rows, order="time", vectors=None, attribute_pairs=None, repeatable=True):
    """Build a log from rows of (user, item, time, event type, basket id)."""
    user, item, time, event_type, basket = np.array(sorted(rows, key=lambda row: row[2])).T
    weight = (event_type == 0).astype(np.float32)
    events = Interactions(user, item, time * 1.0, weight, event_type.astype(np.int16), basket)
    items = build_ids("i", ITEM_COUNT)
    knowledge = Knowledge(
        items=items,
        entities=items,
        relations=IdMap(),
        item_entity=np.arange(ITEM_COUNT),
        triplets=np.empty((0, 3), np.int64),
        item_vectors=vectors,
    )
    attributes = attribute_pairs and UserAttributes(build_ids("job=", 6), np.array(attribute_pairs))
    users, offered = build_ids("u", USER_COUNT), np.arange(ITEM_COUNT) > 0
    data = Snapshot(users, knowledge, events, offered, ("view", "cart"), attributes)
    return InteractionLog(data, order, repeatable, horizon=10.0)


def sample_rows(seed, item_count=ITEM_COUNT - 3):
    """Return three baskets and some auxiliary events for each user but the last five."""
    random, rows = np.random.default_rng(seed), []
    for basket, user in enumerate(np.arange(1, USER_COUNT - 5).repeat(3), 1):
        time, items = random.integers(80), random.permutation(np.arange(1, item_count))
        rows += [(user, item, time, 0, basket) for item in items[:3]]
        rows += [(user, item, time, random.choice([VIEW, CART]), 0) for item in items[2:5]]
    return rows


def build_channel(channel, log, **settings):
    return channel.fit(log, None, channel.settings_for(log, True) | settings)


def compute_all_features(channel, histories):
    """Return the features of every item for one history, by name."""
    items = Csr.from_arrays(np.array([0, ITEM_COUNT]), np.arange(ITEM_COUNT), None, ITEM_COUNT)
    features = channel.features(channel.profile(histories), items)
    return dict(zip(channel.feature_names, features.T, strict=True))


@pytest.mark.parametrize("channel", CHANNELS)
def test_a_channel_does_not_apply_without_its_data(channel):
    log = build_log([(user, item, time, 0, 0) for user, item, time, _, _ in sample_rows(0)])
    assert channel.settings_for(log, True) is None


@given(st.lists(st.tuples(st.integers(1, 6), st.sets(st.integers(1, 6), min_size=1)), min_size=1))
def test_cooccurrences_are_the_weighted_sums_of_pairs_with_three_users(groups):
    groups = sorted(groups, key=lambda group: group[0])
    pairs = np.array([(index, item) for index, (_, items) in enumerate(groups) for item in items])
    matrix = Csr.from_pairs(*pairs.T, (len(groups), ITEM_COUNT))
    weights, norms = 1 + np.arange(len(groups)), np.arange(1.0, ITEM_COUNT + 1)
    expected, users = np.zeros((ITEM_COUNT, ITEM_COUNT)), defaultdict(set)
    for (user, items), weight in zip(groups, weights, strict=True):
        for first, second in permutations(items, 2):
            expected[first, second] += weight * norms[first] / norms[second]
            users[first, second].add(user)
    for pair, pair_users in users.items():
        expected[pair] *= len(pair_users) >= 3
    table = cooccurrence.find_cooccurrences(
        build_log([(1, 1, 0, 0, 0)]),
        matrix.with_weights(weights[matrix.row]),
        matrix,
        np.array([user for user, _ in groups]),
        (norms, 1 / norms),
        k=8,
    )
    np.testing.assert_allclose(to_dense(table), expected, rtol=1e-5)


def test_sampling_the_users_of_a_frequent_item_keeps_its_scale(monkeypatch):
    monkeypatch.setattr(cooccurrence, "MAX_USERS_PER_ITEM", 10)
    matrix = Csr.from_pairs(np.arange(100) // 2, np.arange(100) % 2 + 1, (50, ITEM_COUNT))
    log, norms = build_log([(1, 1, 0, 0, 0)]), (np.ones(ITEM_COUNT),) * 2
    table = cooccurrence.find_cooccurrences(log, matrix, matrix, np.arange(50), norms, k=2)
    assert to_dense(table)[1, 2] == pytest.approx(50)


def test_own_counts_decay_separately_for_each_type():
    clock = [(user, 1, 100, 0, 0) for user in range(2, 20)]
    log = build_log([*clock, (1, 5, 60, VIEW, 0), (1, 5, 80, VIEW, 0), (1, 6, 100, CART, 0)])
    features = compute_all_features(
        build_channel(OwnEvents, log), log.build_histories(np.array([1]))
    )
    assert features["view_count_2"][[5, 6]] == pytest.approx([1 / 4 + 1 / 2, 0])
    assert features["cart_count_2"][[5, 6]] == pytest.approx([0, 1])
    assert features["view_share"][5] == pytest.approx(0.75 / 1.75)


def test_the_conversion_feature_is_signed():
    views = [(user, item, 1, VIEW, 0) for user in range(1, 21) for item in (1, 2)]
    log = build_log(views + [(user, 1, 2, 0, 0) for user in range(1, 21)])
    features = compute_all_features(
        build_channel(EventTypes, log), log.build_histories(np.array([0]))
    )
    assert features["view_conversion"][1] > 0 > features["view_conversion"][2]
    assert features["view_conversion"][3] == 0


def test_repeating_an_event_changes_no_table_of_other_users():
    rows, views = sample_rows(0), [(60, 1, 70, VIEW, 0), (60, 2, 70, CART, 0)]
    once, repeated = (build_channel(EventTypes, build_log(rows + views * n)) for n in (1, 500))
    np.testing.assert_allclose(once.statistics, repeated.statistics, rtol=0.05, atol=1e-3)
    np.testing.assert_array_equal(to_dense(once.to_any), to_dense(repeated.to_any))


def test_repeating_a_basket_counts_as_one_basket():
    def build_table(count):
        baskets = [(u, i, 70, 0, 1000 + u) for u in (57, 58, 59) for i in (13, 14)]
        baskets += [(60, i, 70, 0, 2000 + n) for n in range(count) for i in (13, 14)]
        log = build_log(sample_rows(0) + baskets, order="random")
        return to_dense(build_channel(BoughtTogether, log).cosines["0"])

    assert build_table(1)[13, 14] > 0
    np.testing.assert_allclose(build_table(300), build_table(1), rtol=1e-5)


@pytest.mark.parametrize(("user_count", "is_revealed"), [(1, False), (2, False), (3, True)])
def test_a_pair_is_revealed_only_by_three_users(user_count, is_revealed):
    rows = sample_rows(0)
    for user in range(61 - user_count, 61):
        rows += [(user, item, 75, 0, 100 * user + n) for n in range(9) for item in (13, 14)]
        rows += [(user, 13, 70, VIEW, 0)] * 9
    log = build_log(rows)
    baskets, event_types = build_channel(BoughtTogether, log), build_channel(EventTypes, log)
    for table in *baskets.cosines.values(), event_types.to_any, event_types.to_target["1"]:
        assert cooccurrence.has_entry(table, 13, 14) == is_revealed
    assert event_types.statistics[13].any() == is_revealed
    anonymous = log.build_histories(np.array([0]))
    for channel in baskets, event_types:
        assert (channel.reason(anonymous, Path("", had=13), 14) is not None) == is_revealed
    if is_revealed:  # only two of the three are other people
        member = log.build_histories(np.array([60]))
        assert baskets.reason(member, Path("", had=13), 14).startswith("You have chosen this")
        assert event_types.reason(member, Path("", had=13), 14) is None


def test_an_item_in_every_basket_has_no_lift():
    rows = [row for row in sample_rows(0) if row[4]]
    rows += {(user, 15, time, 0, basket) for user, _, time, _, basket in rows}
    channel = build_channel(BoughtTogether, build_log(rows))
    assert not any((table.col == 15).any() for table in channel.cosines.values())
    assert np.flatnonzero(channel.staple_penalty < 0).tolist() == [15]


@pytest.mark.parametrize("order", ["time", "random", "sequence"])
def test_basket_folds_split_baskets_that_their_log_lacks(order):
    bot = [(60, item, time, 0, 1000 + time) for time in range(80) for item in (13, 14)]
    log = build_log(sample_rows(0) + bot, order)
    folds = build_basket_folds(log, build_folds(log, 0, False, 0), 0)
    assert folds
    for fold in folds:
        held_out = defaultdict(set)
        for basket, item in zip(fold.held_out.basket, fold.held_out.item, strict=True):
            held_out[basket].add(item)
        held_out.pop(0, None)
        assert not held_out.keys() & set(fold.log.data.events.basket)
        is_given, is_target = to_dense(fold.histories.basket) > 0, to_dense(fold.targets) > 0
        assert is_given.any(1).all() and is_target.any(1).all()
        assert not (is_given & is_target).any()
        for query in is_given | is_target:
            assert any(set(np.flatnonzero(query)) <= items for items in held_out.values())
        assert 0 < np.mean(fold.histories.user == 0) < 0.5
        assert np.count_nonzero(is_given[:, 13:15]) <= 4 * MAX_SPLITS_PER_BASKET


def sample_vectors(seed=0):
    vectors = np.random.default_rng(seed).normal(3, [1, 2, 3, 4, 5, 6], (ITEM_COUNT, 6))
    vectors[[0, 15]] = 0
    return vectors.astype(np.float32)


def test_vector_features_are_cosines_after_centring_and_half_whitening():
    raw = sample_vectors()
    unit = raw[1:15] / np.linalg.norm(raw[1:15], axis=1, keepdims=True)
    left, singular_values, _ = np.linalg.svd(unit - unit.mean(0), full_matrices=False)
    expected = left * np.sqrt(singular_values)
    expected /= np.linalg.norm(expected, axis=1, keepdims=True)
    log = build_log(sample_rows(0), "sequence", raw)
    history = log.build_histories(np.array([0]), Interactions(np.array([0]), np.array([4])))
    features = compute_all_features(build_channel(ItemVectors, log), history)["cosine_step_0"]
    np.testing.assert_allclose(np.arcsinh(features[1:15]) / 5, expected @ expected[3], atol=1e-4)
    assert features.min() < 0 and features[15] == 0


@pytest.mark.parametrize("partition_size", [100, 10])
def test_neighbours_are_exact_within_a_partition(monkeypatch, partition_size):
    monkeypatch.setattr(item_vectors, "MAX_PARTITION_SIZE", partition_size)
    vectors = np.random.default_rng(0).random((40, 5), np.float32)
    actual = to_dense(item_vectors.find_nearest_items(vectors, 3, 1))
    partitions = item_vectors.partition_items(vectors, np.arange(40))
    assert max(map(len, partitions)) <= partition_size
    assert sorted(np.concatenate(partitions)) == [*range(40)]
    for items in partitions:
        dots = vectors[items] @ vectors[items].T * (1 - np.eye(len(items)))
        expected = dots * (dots >= np.sort(dots)[:, [-3]])
        np.testing.assert_allclose(actual[np.ix_(items, items)], expected, rtol=1e-5)


def test_an_update_projects_a_new_vector_as_training_did():
    log = build_log(sample_rows(0), vectors=sample_vectors())
    channel, raw = build_channel(ItemVectors, log), sample_vectors()
    raw[15] = raw[3]
    knowledge = replace(log.data.knowledge, item_vectors=raw)
    updated = channel.update(log.replace_snapshot(replace(log.data, knowledge=knowledge)), None)
    np.testing.assert_allclose(updated.vectors, channel.vectors[[*range(15), 3]], atol=1e-6)
    assert to_dense(updated.neighbours)[3].argmax() == 15


def test_identical_vectors_give_no_evidence():
    log = build_log(sample_rows(0), vectors=np.ones((ITEM_COUNT, 4), np.float32))
    channel = build_channel(ItemVectors, log)
    assert not np.any([*compute_all_features(channel, log.build_histories(np.array([1]))).values()])


def test_a_context_vector_does_not_reveal_a_single_buyer():
    logs = [
        build_log(sample_rows(0) + rows, vectors=sample_vectors())
        for rows in ([], [(1, 14, 9, 0, 0)])
    ]
    np.testing.assert_array_equal(*(build_channel(ItemVectors, log).contexts for log in logs))


def test_attribute_shares_match_ridge_regression():
    pairs = [(user, value) for user in range(1, 56) for value in (1 + user % 2, 3 + user // 28)]
    log = build_log(sample_rows(0), "random", attribute_pairs=pairs)
    rows, inputs = to_dense(log.by_user)[1:56], to_dense(log.user_attributes)[1:56]
    expected = Ridge(5.0).fit(inputs, rows / rows.sum(1, keepdims=True)).predict(inputs[:1])[0]
    channel = build_channel(AttributeRegression, log, penalty=5.0)
    features = compute_all_features(channel, log.build_histories(np.array([1])))
    np.testing.assert_allclose(features["share"], expected, atol=1e-6)
    assert not compute_all_features(channel, log.build_histories(np.array([0])))["log_lift"].any()


@pytest.mark.parametrize(("buyer_count", "is_revealed"), [(2, False), (3, True)])
def test_an_attribute_reveals_an_item_only_through_three_other_users(buyer_count, is_revealed):
    rows = sample_rows(0) + [
        (user, 14, 9, 0, 0) for user in [*range(1, buyer_count + 1), 20, 21, 22]
    ]
    shares = []
    for first_value, second_value in (2, 1), (1, 2):  # of the users 1 to 5, and of 6 to 10
        values = [first_value] * 5 + [second_value] * 5 + [3] * 45
        log = build_log(rows, "random", attribute_pairs=[*enumerate(values, 1), (60, 1)])
        channel = build_channel(AttributeRegression, log)
        history = log.build_histories(np.array([60]))
        shares.append(compute_all_features(channel, history)["share"][14])
    assert (shares[1] != pytest.approx(shares[0])) == is_revealed
    assert (channel.reason(history, Path(""), 14) is not None) == is_revealed
    assert channel.reason(log.build_histories(np.array([1])), Path(""), 14) is None
