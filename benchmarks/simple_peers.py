"""Peers for basket completion and cold-start users. Each is tuned on a validation problem.

A problem is (known events, request data, targets). A rule takes the known events, the request data
and the user ids, and yields the lists of each hyperparameter setting in a fixed order.
"""

from itertools import islice, product

import numpy as np
import pandas as pd
from public_logs import K, compute_recall, select_positives
from scipy import sparse
from sklearn.linear_model import Ridge

SECONDS_PER_DAY = 86_400


def build_lists(scores, users, items):
    """Return each user's `K` best items as a frame (user, item)."""
    best = np.argsort(-scores, 1, kind="stable")[:, :K]
    return pd.DataFrame({"user": np.repeat(users, K), "item": items[best.ravel()]})


def recommend_by_cooccurrence(known, given, users):
    """Blend decayed co-occurrence within baskets with the user's own decayed counts."""
    lines = select_positives(known).drop_duplicates(["basket_id", "item_id"])
    item, items = pd.factorize(lines["item_id"])
    basket = pd.factorize(lines["basket_id"])[0]
    age_days = (lines["timestamp"].max() - lines["timestamp"].to_numpy()) / SECONDS_PER_DAY

    def build_user_matrix(events, weights):
        row, column = users.get_indexer(events["user_id"]), items.get_indexer(events["item_id"])
        is_known = (row >= 0) & (column >= 0)
        pairs = row[is_known], column[is_known]
        return sparse.csr_array((weights[is_known], pairs), (len(users), len(items))).toarray()

    in_basket = build_user_matrix(given, np.ones(len(given)))
    membership = sparse.csr_array((np.ones(len(item)), (basket, item)))
    for half_life, own_half_life in product((14, 60), (90, 360)):
        weights = np.exp2(-age_days / half_life) / np.sqrt(np.bincount(basket)[basket])
        counts = (sparse.csr_array((weights, (basket, item))).T @ membership).toarray()
        norms = np.sqrt(counts.diagonal() + 0.3)
        scores = in_basket @ (counts / norms / norms[:, None]) * (1 - in_basket)
        scores /= scores.max(1, keepdims=True) + 1e-9
        own = np.log1p(build_user_matrix(lines, np.exp2(-age_days / own_half_life)))
        for own_weight in 0.2, 0.4, 0.6, 0.9, 1.3:
            yield build_lists((scores + own_weight * own) * (1 - in_basket), users, items)


def recommend_by_ridge_regression(known, attributes, users):
    """Regress each user's normalised interaction row on their one-hot attributes."""
    interactions = pd.crosstab(known["user_id"], known["item_id"], normalize="index")
    attributes = attributes.set_index("user_id")[["age", "gender", "occupation"]]
    for bin_count, penalty in product((4, 8), (30, 100, 300)):
        inputs = pd.get_dummies(attributes.assign(age=pd.qcut(attributes["age"], bin_count)))
        model = Ridge(penalty).fit(inputs.loc[interactions.index], interactions)
        yield build_lists(model.predict(inputs.loc[users]), users, interactions.columns)


def evaluate_rule(rule, tuning_problem, problem):
    """Return the recall on `problem` of the setting that is best on `tuning_problem`."""

    def compute_recalls(known, request_data, targets):
        users = pd.Index(targets["user_id"].unique())
        return (compute_recall(lists, targets) for lists in rule(known, request_data, users))

    best_index = int(np.argmax([*compute_recalls(*tuning_problem)]))
    return next(islice(compute_recalls(*problem), best_index, None))
