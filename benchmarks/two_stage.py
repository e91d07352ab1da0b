"""A peer: candidate generation by counts and item kNN, then a LightGBM ranker.

It gets the splits, event types, basket ids, item attributes and item vectors that KGILPlus gets.
Its objective, tree size and number of trees are selected on the validation split.
"""

import time
from itertools import product
from typing import NamedTuple

import lightgbm
import numpy as np
import pandas as pd
from implicit.nearest_neighbours import ItemItemRecommender, tfidf_weight
from scipy import sparse
from sklearn.preprocessing import normalize

NEIGHBOUR_COUNT = 100
CANDIDATES_PER_SOURCE = 100
FOLD_COUNT = 3
MAX_FOLD_USERS = 4000
MAX_LEAVE_ONE_OUT_USERS = 20_000
USERS_PER_BLOCK = 256
HALF_LIVES = (0.03, 0.12, 0.5, 2, 8, np.inf)  # in units of the last eighth of the log
OBJECTIVES = ("lambdarank", "rank_xendcg", "binary")
LEAF_COUNTS = (15, 63)
TREE_COUNTS = (50, 100, 200, 400)
FIXED_PARAMETERS = {"learning_rate": 0.05, "min_data_in_leaf": 100, "lambda_l2": 10}
FIXED_PARAMETERS |= {"feature_fraction": 0.6, "max_bin": 127, "verbose": -1}


class Window(NamedTuple):
    """One prediction problem. Each frame has the columns of `to_frame`."""

    counted: pd.DataFrame  # the events behind every item statistic
    history: pd.DataFrame  # the events that describe the users
    future: pd.DataFrame


class Examples(NamedTuple):
    """The candidates of some users, ordered by user."""

    row: np.ndarray
    features: np.ndarray
    is_target: np.ndarray
    target_counts: np.ndarray  # (users,), with the targets that are no candidates


def to_frame(events):
    """Return `Interactions` as a frame. `kind` is 0 if positive, -1 if non-positive."""
    event_type = 0 if events.event_type is None else events.event_type
    kind = np.where((event_type == 0) & (events.weights <= 0), -1, event_type)
    basket = events.time.astype(np.int64) if events.basket is None else events.basket
    columns = {"user": events.user, "item": events.item, "time": events.time}
    return pd.DataFrame(columns | {"kind": kind, "basket": basket})


def find_neighbours(matrix):
    """Return the top cosine similarities between the columns of `matrix`."""
    model = ItemItemRecommender(NEIGHBOUR_COUNT)
    columns = normalize(sparse.csc_matrix(matrix, dtype=np.float64), axis=0)
    model.fit(sparse.csr_matrix(columns), show_progress=False)
    return sparse.csr_array(model.similarity, dtype=np.float32)


def build_folds(events, is_leave_one_out):
    """Return training windows that imitate the split, the latest first."""
    if is_leave_one_out:
        by_user = events.groupby("user")
        is_last = (by_user.cumcount(ascending=False) == 0) & (by_user.cumcount() > 0)
        return [Window(events[~is_last], events[~is_last], events[is_last])]
    cutoffs = events["time"][events["kind"] == 0].quantile(1 - np.arange(1, FOLD_COUNT + 1) / 9)
    folds = []
    for cutoff in cutoffs:
        past = events[events["time"] < cutoff]
        folds.append(Window(past, past, events[events["time"] >= cutoff]))
        events = past
    return folds


class TwoStagePeer:
    """Builds examples from windows of one `SplitDataset`, and fits rankers on them."""

    def __init__(self, splits, repeatable, k, seed):
        self.repeatable, self.k, self.seed = repeatable, k, seed
        self.is_leave_one_out = splits.task.predicts_next_item
        self.shape = len(splits.users), len(splits.items)
        self.type_count = len(splits.event_types) + 1
        nodes = splits.knowledge.nodes
        head, _, tail = nodes.triplets[nodes.triplets[:, 0] < self.shape[1]].T
        shape = self.shape[1], len(nodes.entity)
        attributes = sparse.csr_matrix((np.ones(len(head)), (head, tail)), shape)
        self.content = []
        if attributes.nnz:
            self.content.append(normalize(tfidf_weight(attributes).tocsr()).astype(np.float32))
        if (vectors := splits.knowledge.item_vectors) is not None:
            self.content.append(normalize(vectors - vectors.mean(0)))

    def _build_matrix(self, events, weights):
        weights = np.broadcast_to(weights, len(events)).astype(np.float32)
        return sparse.csr_array((weights, (events["user"], events["item"])), self.shape)

    def _build_item_tables(self, events, decay):
        """Return the item features (items, n), the trend, and the item-item matrices."""
        columns, positives = [], events[events["kind"] == 0]
        for kind in range(self.type_count):
            own = events[events["kind"] == kind]
            counts = [self._build_matrix(own, decay(own, h)).minimum(1).sum(0) for h in HALF_LIVES]
            shares = np.stack(counts, 1) / np.maximum(np.sum(counts, 1), 1e-9)
            columns += [shares, (shares[:, :-2] + 1e-6) / (shares[:, 2:] + 1e-6)]
        columns.append(columns[0][:, -1] / (sum(each[:, -1] for each in columns[::2]) + 1e-6))
        ages = positives.assign(age=-np.log2(decay(positives, 8))).groupby("item")["age"]
        columns.append(ages.agg(["min", "max"]).reindex(range(self.shape[1])))
        counts = self._build_matrix(positives, 1)
        columns.append((counts > 1).sum(0) / ((counts > 0).sum(0) + 5))

        basket = positives.groupby(["user", "basket"]).ngroup().to_numpy()
        basket_weights = decay(positives, 4) / np.sqrt(np.bincount(basket)[basket])
        shape = basket.max() + 1, self.shape[1]
        sources = [
            self._build_matrix(events[events["kind"] >= 0], 1).minimum(1),
            self._build_matrix(positives, decay(positives, 2)).minimum(1),
            sparse.csr_array((basket_weights, (basket, positives["item"])), shape),
        ]
        transitions = sparse.csr_array((self.shape[1],) * 2, dtype=np.float32)
        for gap in range(1, 6):
            later = positives.groupby("user")["item"].shift(-gap).dropna().astype(int)
            pairs = positives["item"][later.index], later
            transitions += sparse.csr_array(
                (np.full(len(later), 1 / gap), pairs), transitions.shape
            )
        scale = sparse.diags_array((counts.sum(0) + 4) ** -0.5)
        similarities = [*map(find_neighbours, sources), (scale @ transitions @ scale).tocsr()]
        trend = columns[0][:, -1] if self.is_leave_one_out else columns[0][:, 1:3].sum(1)
        return np.column_stack(columns).astype(np.float32), trend, similarities

    def _build_user_tables(self, history, decay):
        """Return the user features (users, n), the history profiles, and the own counts."""
        interest = history[history["kind"] >= 0]
        later_count = interest.groupby("user").cumcount(ascending=False).to_numpy()
        profiles = [self._build_matrix(interest, rate**later_count) for rate in (0.98, 0.7, 0.1)]
        by_kind = [history[history["kind"] == kind] for kind in range(self.type_count)]
        own_counts = [
            self._build_matrix(events, decay(events, half_life))
            for events in by_kind[0 if self.repeatable else 1 :]
            for half_life in HALF_LIVES[1:]
        ]
        recency = interest.assign(recency=decay(interest, 1)).groupby("user")["recency"]
        summary = recency.agg(["size", "nunique", "sum", "min", "max"])
        return summary.reindex(range(self.shape[0])).to_numpy(np.float32), profiles, own_counts

    def build_examples(self, window, max_users=None):
        """Return the candidates and features of the users with a target in `window`."""
        times = window.counted["time"]
        now, unit = times.max(), times.max() - times.quantile(7 / 8)

        def decay(events, half_life):
            ages = np.maximum(now - events["time"].to_numpy(), 0) / unit
            return np.exp2(-np.minimum(ages / half_life, 60))

        item_features, trend, similarities = self._build_item_tables(window.counted, decay)
        user_features, profiles, own_counts = self._build_user_tables(window.history, decay)
        hidden_kinds = [-1] if self.repeatable else [-1, 0]
        hidden = self._build_matrix(window.history[window.history["kind"].isin(hidden_kinds)], 1)
        if self.repeatable:
            hidden = hidden > self._build_matrix(window.history.query("kind == 0"), 1e6)
        targets = self._build_matrix(window.future[window.future["kind"] == 0], 1) > 0
        if not self.repeatable:
            targets = targets > (hidden > 0)
        users = np.flatnonzero(targets.sum(1))
        users = np.random.default_rng(self.seed).permutation(users)[:max_users]
        is_known = np.bincount(window.counted["item"], minlength=self.shape[1]) > 0
        rows, features, labels = [], [], []
        for start in range(0, len(users), USERS_PER_BLOCK):
            block = users[start : start + USERS_PER_BLOCK]
            allowed = is_known & (hidden[block].toarray() == 0)
            weights = [profile[block] for profile in profiles]
            scores = [(w @ matrix).toarray() for matrix in similarities for w in weights]
            for content, profile in product(self.content, weights):
                similarity = normalize(profile @ content) @ content.T
                scores.append(similarity.toarray() if sparse.issparse(similarity) else similarity)
            own = [counts[block] for counts in own_counts]
            sources = [trend[None, :] + 1e-12, scores[0] * trend**0.3, *scores[1::3]]
            sources += [sum(own).toarray()] if own else []
            row, item = self._select_candidates(sources, allowed)
            columns = [item_features[item], user_features[block[row]]]
            for score in scores:
                best = (score * allowed).max(1)
                columns += [score[row, item], score[row, item] / (best[row] + 1e-9)]
            for counts in own:
                columns += [counts[row, item], counts[row, item] / (counts.sum(1)[row] + 0.1)]
            rows.append(start + row)
            features.append(np.column_stack(columns).astype(np.float32))
            labels.append(targets[block].toarray()[row, item])
        return Examples(*map(np.concatenate, (rows, features, labels)), targets[users].sum(1))

    @staticmethod
    def _select_candidates(sources, allowed):
        is_candidate = np.zeros_like(allowed)
        rows, count = np.arange(len(allowed))[:, None], min(CANDIDATES_PER_SOURCE, allowed.shape[1])
        for source in sources:
            scores = source * allowed
            best = np.argpartition(-scores, count - 1, 1)[:, :count]
            is_candidate[rows, best] |= scores[rows, best] > 0
        return is_candidate.nonzero()

    def build_training_set(self, events):
        """Return a LightGBM data set from folds of `events`, with the users who have a hit."""
        max_users = MAX_LEAVE_ONE_OUT_USERS if self.is_leave_one_out else MAX_FOLD_USERS
        features, labels, sizes = [], [], []
        for fold in build_folds(events, self.is_leave_one_out):
            examples = self.build_examples(fold, max_users)
            has_hit = np.bincount(examples.row, examples.is_target)[examples.row] > 0
            features.append(examples.features[has_hit])
            labels.append(examples.is_target[has_hit])
            sizes.append(np.unique(examples.row[has_hit], return_counts=True)[1])
        features, labels, sizes = map(np.concatenate, (features, labels, sizes))
        return lightgbm.Dataset(features, labels.astype(int), group=sizes, params=FIXED_PARAMETERS)

    def fit_ranker(self, training_set, objective, leaf_count, tree_count):
        parameters = {"objective": objective, "num_leaves": leaf_count, "seed": self.seed}
        return lightgbm.train(FIXED_PARAMETERS | parameters, training_set, tree_count)

    def compute_recall(self, examples, scores):
        """Return the mean Recall@k of ranking each user's candidates by `scores`."""
        order = np.lexsort((-scores, examples.row))
        rank = np.arange(len(order)) - np.searchsorted(examples.row, examples.row)
        is_hit = examples.is_target[order] & (rank < self.k)
        return float((1 / examples.target_counts[examples.row[is_hit]]).sum()) / len(
            examples.target_counts
        )

    def select_hyperparameters(self, train, valid):
        """Return the best validation recall, and its objective, leaf count and tree count."""
        training_set = self.build_training_set(train)
        examples, trials = self.build_examples(Window(train, train, valid), MAX_FOLD_USERS), []
        for objective, leaf_count in product(OBJECTIVES, LEAF_COUNTS):
            ranker, scores = (
                self.fit_ranker(training_set, objective, leaf_count, TREE_COUNTS[-1]),
                0,
            )
            for start, stop in zip((0, *TREE_COUNTS), TREE_COUNTS, strict=False):
                trees = {"start_iteration": start, "num_iteration": stop - start}
                scores = scores + ranker.predict(examples.features, raw_score=True, **trees)
                trials.append(
                    (self.compute_recall(examples, scores), (objective, leaf_count, stop))
                )
        return max(trials)


def evaluate_peer(splits, repeatable, k, seed):
    """Tune the peer on validation, and return its scores and times.

    Under a global temporal split, the tested ranker is refitted with the validation events. Under
    leave-one-out they are input only. `seconds` covers that fit and the test, without the tuning.
    """
    start = time.perf_counter()
    peer = TwoStagePeer(splits, repeatable, k, seed)
    train, valid, test = map(to_frame, (splits.train, splits.valid, splits.test))
    valid_recall, hyperparameters = peer.select_hyperparameters(train, valid)
    tuned = time.perf_counter()
    history = pd.concat([train, valid], ignore_index=True)
    counted = train if peer.is_leave_one_out else history
    ranker = peer.fit_ranker(peer.build_training_set(counted), *hyperparameters)
    examples = peer.build_examples(Window(counted, history, test))
    return {
        "valid": valid_recall,
        "test": peer.compute_recall(examples, ranker.predict(examples.features)),
        "hyperparameters": hyperparameters,
        "seconds": time.perf_counter() - tuned,
        "tuning_seconds": tuned - start,
    }
