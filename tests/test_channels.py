"""Histories and each channel's features, compared with loops and dense float64 NumPy."""

from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from recbole_kgil.data.ids import IdMap
from recbole_kgil.data.interactions import Interactions
from recbole_kgil.data.knowledge import Knowledge
from recbole_kgil.data.snapshot import Snapshot
from recbole_kgil.scoring.channel import CHANNELS
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker

N_ITEMS, N_ENTITIES, N_RELATIONS = 14, 22, 4
UNTRUNCATED = {"neighbours": 99, "max_events": 999}
generators = st.integers(0, 2**31).map(np.random.default_rng)


def build_random_log(random, order="time", n_users=9, repeatable=False):
    """Return a log with repeats, non-positive events, withdrawals and equal timestamps.

    The last item has no events. Items 1 and 2 share an entity, item 3 has none, and some triplets
    join two items.
    """
    events = Interactions(
        random.integers(1, n_users, size=70),
        random.integers(1, N_ITEMS - 1, size=70),
        np.sort(random.integers(40, size=70)).astype(float),
        random.choice(np.float32([1, 1, 1, 3, 0, -1]), 70),
    )
    links = np.array([0, 1, 1, 0, *range(4, N_ITEMS)])
    triplets = np.unique(random.integers(1, [N_ITEMS, N_RELATIONS, N_ENTITIES], (40, 3)), axis=0)
    users, *maps = (IdMap(map(str, range(n))) for n in (n_users, N_ITEMS, N_ENTITIES, N_RELATIONS))
    data = Snapshot.from_events(users, Knowledge(*maps, links, triplets), events)
    relevance = np.float32(0.1 + random.random(len(triplets)))
    return InteractionLog(data, order, repeatable, horizon=8.0, relevance=relevance, min_users=1)


def list_positives(events, user):
    """Return the (item, time, weight) of a user's positive events, oldest first."""
    positives = []
    for row in np.flatnonzero(events.user == user):
        if events.weight[row] > 0:
            positives.append((events.item[row], events.time[row], events.weight[row]))
        elif events.weight[row] < 0:
            positives = [event for event in positives if event[0] != events.item[row]]
    return positives


@given(random=generators, repeatable=st.booleans(), cut=st.integers(1, 70))
def test_histories_of_stored_and_fresh_events(random, repeatable, cut):
    log = build_random_log(random, repeatable=repeatable)
    events, users = log.data.events, np.arange(9)
    earlier = log.replace_snapshot(replace(log.data, events=events[:cut]))
    for source, histories in (
        (log, log.all_user_histories),
        (earlier, earlier.build_histories(users, events[cut:])),
    ):
        for user in users:
            positives, own = list_positives(events, user), histories.select_rows(np.array([user]))
            items, times, weights = np.array(positives).reshape(-1, 3).T
            assert_array_equal([own.events.col, own.events.weight], [items, weights])
            assert_array_equal(own.age, np.maximum(source.now - times, 0))
            assert own.positives.col.tolist() == sorted(set(items))
            interacted = set(events.item[events.user == user])
            assert own.excluded.col.tolist() == sorted(
                interacted - set(items) if repeatable else interacted
            )
    assert len(events.select_positives()) == sum(
        len(list_positives(events, user)) for user in users
    )


class ChannelCase:
    """A channel with untruncated tables on a random log, and that log in dense form."""

    def __init__(self, name, random, **kind):
        self.log = log = build_random_log(random, **kind)
        self.vectors = np.float32(random.normal(size=(N_ITEMS, 16)) / 4)
        settings = CHANNELS[name].settings_for(log, True)
        self.settings = {key: UNTRUNCATED.get(key, value) for key, value in settings.items()}
        embedding = VectorRanker(self.vectors, self.vectors, np.zeros(N_ITEMS, np.float32))
        self.channel = CHANNELS[name].build(log, embedding, self.settings)
        self.positives = [
            list_positives(log.data.events, user) for user in range(len(log.data.users))
        ]
        self.x = self.sum_events(lambda *_: 1) > 0

    def sum_events(self, value):
        """Return (users, items): the sum of value(time, weight, steps, last time)."""
        table = np.zeros((len(self.positives), N_ITEMS))
        for user, positives in enumerate(self.positives):
            for steps, (item, time, weight) in enumerate(reversed(positives)):
                table[user, item] += value(time, weight, steps, positives[-1][1])
        return table

    def compute_decayed_pairs(self, half_life):
        """Return (users, items): the decay of each pair's first event."""
        table = np.zeros(self.x.shape)
        for user, positives in enumerate(self.positives):
            for item, time, _ in reversed(positives):
                table[user, item] = self.compute_decay(time, half_life)
        return table

    def compute_decay(self, time, half_life):
        return 0.5 ** (np.maximum(self.log.now - time, 0) / (half_life * self.log.horizon))

    def weight_histories(self):
        """Return the histories under each recency weighting."""
        rules = [
            lambda time, weight, _, last, half_life=half_life: (
                0.5 ** ((last - time) / (half_life * self.log.horizon)) * np.log2(1 + weight) ** 0.5
            )
            for half_life in self.settings["half_lives"]
        ]
        rules += [
            lambda t, w, steps, _, decay=decay: decay**steps
            for decay in self.settings["step_decays"]
        ]
        rules += [
            lambda t, w, steps, _, step=step: steps == step
            for step in self.settings["single_steps"]
        ]
        return [
            self.sum_events(lambda *event, rule=rule: rule(*event) * (rule(*event) >= 1e-4))
            for rule in rules
        ]

    def sum_matches(self, histories):
        """(features, users, items), by the settings' powers and factors."""
        nodes, powers = self.log.data.knowledge.nodes, np.float64(self.settings["powers"][:5])
        edges = []
        for (head, relation, tail), origin in zip(nodes.triplets, nodes.origin, strict=True):
            weight = self.log.relevance[origin]
            edges += [(head, 0, relation, tail, weight), (tail, 1, relation, head, weight)]
        attributes, degree = np.eye(N_ITEMS, len(nodes.entity)), np.zeros(len(nodes.entity))
        for start, _, _, end, weight in edges:
            degree[start] += 1
            if start < N_ITEMS:
                attributes[start, end] += weight
        sizes = 1 + np.stack([self.x.any(0) @ attributes, self.x.sum(0) @ attributes, degree])
        reached, factors = histories @ attributes, self.settings["factors"]
        sums = np.zeros((powers.shape[1], *histories.shape))
        for item, inverse, relation, node, weight in edges:
            for user in np.flatnonzero(reached[:, node]) if item < N_ITEMS else ():
                bases = np.array([reached[user, node], *sizes[:, node], weight])[:, None]
                factor = factors[inverse, min(relation, factors.shape[1] - 1)]
                sums[:, user, item] += factor * (bases**powers).prod(0)
        return sums

    def assert_features(self, expected, columns=slice(None)):
        """`expected` has a table (users, items) or (items,) for each feature."""
        all_pairs = Csr.from_pairs(*np.indices(self.x.shape).reshape(2, -1), self.x.shape)
        features = self.channel.features(
            self.channel.profile(self.log.all_user_histories), all_pairs
        )
        expected = [np.broadcast_to(each, self.x.shape).ravel() for each in expected]
        assert_allclose(features.T[columns], expected, rtol=1e-3, atol=2e-5)


def zero_diagonal(table):
    return table * (1 - np.eye(len(table)))


def compute_norms(x, shrink):
    return (x.sum(1) + shrink) ** -0.5, (x.sum(0) + shrink) ** -0.5


seeds = pytest.mark.parametrize("random", range(3), indirect=True)


@pytest.fixture
def random(request):
    return np.random.default_rng(request.param)


@seeds
def test_similar_items(random):
    case = ChannelCase("similar_items", random, order="random")
    x, (user_norm, item_norm) = case.x, compute_norms(case.x, case.settings["shrink"])
    shared = zero_diagonal(x.T * user_norm @ x)
    cosine = shared * np.outer(item_norm, item_norm)
    case.assert_features(
        [x @ cosine, x * item_norm**2 @ shared, x @ cosine**2, (x @ cosine * ~x) @ cosine]
    )


@seeds
@pytest.mark.parametrize("name", ["similar_users", "recent_users"])
def test_similar_users(random, name):
    case = ChannelCase(name, random)
    x, (user_norm, item_norm) = case.x, compute_norms(case.x, case.settings["shrink"])
    cosine, neighbour_items = (
        zero_diagonal(x * item_norm**0.5 @ x.T) * np.outer(user_norm, user_norm),
        x,
    )
    if half_life := case.settings.get("half_life"):
        neighbour_items = case.compute_decayed_pairs(half_life)
        neighbour_items *= neighbour_items > 1 / 32
    case.assert_features([cosine @ neighbour_items, cosine**3 @ neighbour_items])


@seeds
@pytest.mark.parametrize("n_users", [6, 30])
def test_ease_is_a_ridge_regression_of_each_item_on_the_others(random, n_users):
    case = ChannelCase("ease", random, order="random", n_users=n_users)
    x, fits = case.x.astype(float), []
    penalty = case.settings["penalty"] * x.sum() / x.any(0).sum() * np.eye(N_ITEMS)
    for item in range(N_ITEMS):
        others = x * (np.arange(N_ITEMS) != item)
        fits.append(np.linalg.solve(others.T @ others + penalty, others.T @ x[:, item]))
    case.assert_features([np.maximum(x @ np.transpose(fits), 0)])


@seeds
def test_attributes(random):
    case = ChannelCase("attributes", random, order="random")
    of_size = (1 + case.x.sum(1)) ** case.settings["powers"][5][:, None]
    case.assert_features(case.sum_matches(case.x) * of_size[:, :, None])


@seeds
@pytest.mark.parametrize("order", ["time", "sequence"])
def test_recent_attributes(random, order):
    case = ChannelCase("recent_attributes", random, order=order)
    case.assert_features(
        np.concatenate([case.sum_matches(weighting) for weighting in case.weight_histories()])
    )


@seeds
def test_recent_items(random):
    case = ChannelCase("recent_items", random, order="sequence")
    x, (user_norm, item_norm) = case.x, compute_norms(case.x, case.settings["shrink"])
    cosine = zero_diagonal(x.T * user_norm @ x) * np.outer(item_norm, item_norm)
    case.assert_features([weighting @ cosine for weighting in case.weight_histories()])


@seeds
def test_recent_taste(random):
    case = ChannelCase("recent_taste", random, order="sequence")
    mean_vectors = np.array(case.weight_histories()) @ case.vectors
    mean_vectors /= np.maximum(np.linalg.norm(mean_vectors, axis=2, keepdims=True), 1e-12)
    case.assert_features(
        np.expm1(case.settings["sharpness"] * np.maximum(mean_vectors @ case.vectors.T, 0))
    )


@seeds
@pytest.mark.parametrize("order", ["time", "sequence"])
def test_transitions(random, order):
    case = ChannelCase("transitions", random, order=order)
    shrink, half_life = case.settings["shrink"], case.settings["half_life"] or np.inf

    def count_successors(window):
        counts, totals = np.zeros((N_ITEMS, N_ITEMS)), np.full((2, N_ITEMS), shrink)
        for positives in case.positives:
            items = np.array([item for item, _, _ in positives], int)
            decay = np.array([case.compute_decay(time, half_life) for _, time, _ in positives])
            weight = decay / np.maximum(np.bincount(items, decay), 1)[items]
            items, weight = items[decay > 1 / 32], weight[decay > 1 / 32]
            for start, stop in zip(*np.triu_indices(len(items), 1), strict=True):
                if (gap := stop - start) <= window:
                    counts[items[start], items[stop]] += min(weight[start], weight[stop]) / gap
                    totals[0, items[start]] += weight[start] / gap
                    totals[1, items[stop]] += weight[stop] / gap
        return zero_diagonal(counts * np.outer(*totals**-0.5))

    after = count_successors(case.settings["window"])
    tables = {"after": after, "before": after.T, "next": count_successors(1)}
    tables["two_moves"] = zero_diagonal(after @ after)
    case.assert_features(
        [
            weighting @ tables[name]
            for name in case.channel.tables
            for weighting in case.weight_histories()
        ]
    )


def test_attribute_transitions_follow_the_direction_of_time():
    """All users go from each item to the next index. Each item has a unique attribute."""
    log, item = build_random_log(np.random.default_rng(0)), np.tile(np.arange(4, 9), 8)
    triplets = np.array([[number, 1, number + 10] for number in range(4, 9)])
    knowledge = replace(log.data.knowledge, triplets=triplets)
    events = Interactions(np.arange(1, 9).repeat(5), item, np.arange(40.0))
    log = InteractionLog(Snapshot.from_events(log.data.users, knowledge, events), "sequence")
    kind = CHANNELS["attribute_transitions"]
    channel = kind.build(log, None, kind.settings_for(log, True))
    history = log.build_histories(np.array([0]), Interactions(np.array([0]), np.array([6])))
    pairs = Csr.from_pairs(np.zeros(5, int), np.arange(4, 9), (1, N_ITEMS))
    features = channel.features(channel.profile(history), pairs)
    assert not features[:3].any() and (features[3] > features[4]).all()


@seeds
def test_trends(random):
    case = ChannelCase("trends", random)
    tables = [case.compute_decayed_pairs(half_life) for half_life in case.settings["half_lives"]]
    counts = [table.sum(0) - table.max(0) for table in tables]
    case.assert_features([each / max(each.sum(), 1) for each in counts], slice(len(counts)))
    expected = counts[2] * counts[1].sum() / counts[2].sum()
    column = case.channel.feature_names.index(f"growth_{case.settings['half_lives'][1]:g}")
    case.assert_features([np.log((counts[1] + 2) / (expected + 2))], slice(column, column + 1))


@seeds
def test_novelty(random):
    case = ChannelCase("novelty", random)
    first = np.full(N_ITEMS, np.inf)
    np.minimum.at(first, case.log.data.events.item, case.log.data.events.time)
    decays = [case.compute_decay(first, each) for each in case.settings["half_lives"]]
    case.assert_features([each * (each > 1 / 16) for each in decays])


@seeds
def test_repeats(random):
    case = ChannelCase("repeats", random, repeatable=True)
    counts = [
        case.sum_events(lambda time, *_, half_life=half_life: case.compute_decay(time, half_life))
        for half_life in case.settings["half_lives"]
    ]
    case.assert_features([each * (each > 1e-3) for each in counts], slice(len(counts)))


@pytest.mark.parametrize(
    ("days_ago", "expected"),
    [
        ([21, 14, 7, 0], "You choose this about weekly"),
        ([3, 2, 1, 0], "You choose this about daily"),
        ([366.1, 366, 365.1, 365], "You have chosen this before"),
        ([321, 314, 307, 300], "You have chosen this before"),
        ([200, 30, 1, 0], "You have chosen this before"),
    ],
)
def test_a_frequency_is_named_only_for_a_regular_and_current_habit(days_ago, expected):
    log, time = (
        build_random_log(np.random.default_rng(0)),
        1.7e9 - 86_400 * np.array([*days_ago, 0]),
    )
    events = Interactions(np.array([1, 1, 1, 1, 2]), np.array([5, 5, 5, 5, 6]), time)
    log = InteractionLog(replace(log.data, events=events), "time", True, 7 * 86_400.0)
    channel = CHANNELS["repeats"].build(log, None, CHANNELS["repeats"].settings_for(log, True))
    assert channel.reason(log.build_histories(np.array([1])), None, 5) == expected


def test_only_an_item_that_first_appeared_recently_is_a_recent_arrival():
    """Item 5 had only a non-positive event, long ago. Item 6 is new, and item 7 has no event."""
    log, weight = build_random_log(np.random.default_rng(0)), np.float32([0, 1, 1])
    events = Interactions(np.array([1, 2, 3]), np.array([5, 4, 6]), np.array([0.0, 1, 90]), weight)
    log = replace(log, data=replace(log.data, events=events))
    channel = CHANNELS["novelty"].build(log, None, CHANNELS["novelty"].settings_for(log, True))
    reasons = [channel.reason(None, None, item) for item in (4, 5, 6, 7)]
    assert reasons == [None, None, "A recent arrival", None]
