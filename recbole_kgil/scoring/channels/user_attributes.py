"""Evidence from user attributes: a ridge regression from attribute values to item shares."""

from dataclasses import dataclass
from functools import cached_property
from typing import ClassVar, NamedTuple, Self

import numpy as np
from numpy import ndarray

from recbole_kgil.options.types import define_option
from recbole_kgil.scoring.channel import Channel, Path, Settings, register_channel
from recbole_kgil.scoring.component import ComponentOptions
from recbole_kgil.scoring.csr import Csr
from recbole_kgil.scoring.dense import multiply_sparse_dense, select_top_k
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

MIN_SHARE_RATIO = 0.1  # a predicted share is at least this times the item's overall share
MIN_REASON_LIFT = 1.2


def _select_frequent(counts: ndarray, is_allowed: ndarray, max_count: int) -> ndarray:
    """Return the sorted indices of the `max_count` largest allowed `counts`."""
    indices = np.flatnonzero(is_allowed)
    return np.sort(indices[np.argsort(-counts[indices], kind="stable")[:max_count]])


def _select_columns(matrix: Csr, columns: ndarray) -> Csr:
    """Return the sorted `columns` of `matrix`, renumbered from 0."""
    index = np.searchsorted(columns, matrix.col)
    is_selected = np.append(columns, -1)[index] == matrix.col
    selected = matrix.filter_entries(is_selected)
    return Csr.from_arrays(selected.ptr, index[is_selected], selected.weight, len(columns))


def _multiply_transposed(left: Csr, right: Csr) -> ndarray:
    """Return left.T @ right as a dense array."""
    from scipy.sparse import csr_array  # deferred: answering a request does not need SciPy

    first, second = (
        csr_array((each.weight.astype(np.float64), each.col, each.ptr), (each.n_rows, each.n_cols))
        for each in (left, right)
    )
    return (first.T @ second).toarray()


class AttributeProfile(NamedTuple):
    histories: Histories
    shares: ndarray  # (users, modelled items) predicted


@register_channel
@dataclass(frozen=True, eq=False)
class AttributeRegression(Channel):
    """Predicts each item's share of a user's interactions from the user's attribute values.

    Each user has a total weight of at most 1. A value, an item or a (value, item) pair with fewer
    than `log.min_users` users is not modelled.

    Attributes:
        values: The sorted indices of the modelled attribute values.
        items: The sorted indices of the modelled items.
        overall_shares: (items,) the prediction for a user without attributes.
        intercepts: (items,) and
        coefficients: (values, items) of the regression.
    """

    name: ClassVar[str] = "user_attributes"
    description: ClassVar[str] = "what people with the same attributes choose"

    class Options(ComponentOptions):
        penalty: float = define_option(150.0, "L2 penalty of the regression, in users", gt=0)
        half_life: float = define_option(2.0, "in horizons; used under a global cutoff", gt=0)
        max_values: int = define_option(512, "attribute values that are modelled", ge=1, le=4096)
        max_items: int = define_option(4096, "items that are modelled", ge=1, le=65_536)

    values: ndarray = stored_as("values")
    items: ndarray = stored_as("items")
    overall_shares: ndarray = stored_as("overall_shares")
    intercepts: ndarray = stored_as("intercepts")
    coefficients: ndarray = stored_as("coefficients")

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        attributes = log.user_attributes
        if attributes is None or np.bincount(attributes.col).max(initial=0) < log.min_users:
            return None
        return cls.get_default_settings()

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        half_life = settings["half_life"] * log.horizon if log.task.has_global_cutoff else None
        pairs, attributes = log.compute_pair_weights(half_life), log.user_attributes
        if attributes is None:
            attributes = Csr.create_empty(pairs.n_rows, 0)
        totals = pairs.sum_rows(pairs.weight).astype(np.float64)
        pairs = pairs.with_weights(pairs.weight / np.maximum(totals, 1).repeat(pairs.degree))
        user_weights = np.minimum(totals, 1)
        total_weight = max(user_weights.sum(), 1e-30)

        item_weights = np.bincount(pairs.col, pairs.weight, log.n_items)
        is_modelled = log.is_public & log.data.offered & (item_weights > 1e-9)
        items = _select_frequent(item_weights, is_modelled, settings["max_items"])
        is_active = (pairs.degree > 0).repeat(attributes.degree)
        user_counts = np.bincount(attributes.col[is_active], minlength=attributes.n_cols)
        values = _select_frequent(user_counts, user_counts >= log.min_users, settings["max_values"])
        inputs, outputs = _select_columns(attributes, values), _select_columns(pairs, items)

        weighted_inputs = inputs.with_weights(user_weights.repeat(inputs.degree))
        gram = _multiply_transposed(weighted_inputs, inputs)
        value_weights, overall_shares = gram.diagonal(), item_weights[items] / total_weight
        expected = np.outer(value_weights, overall_shares)
        support = _multiply_transposed(inputs, outputs.with_weights(np.ones(len(outputs.col))))
        censored = np.minimum(expected, total_weight / max(len(pairs.col), 1))  # one mean pair
        observed = np.where(
            support >= log.min_users, _multiply_transposed(inputs, outputs), censored
        )
        covariance = gram - np.outer(value_weights, value_weights) / total_weight
        regularised = covariance + settings["penalty"] * np.eye(len(values))
        coefficients = np.linalg.solve(regularised, observed - expected)
        intercepts = overall_shares - value_weights / total_weight @ coefficients
        tables = (np.ascontiguousarray(t, "f") for t in (overall_shares, intercepts, coefficients))
        return cls(log, embedding, settings, values, items, *tables)

    @property
    def feature_names(self) -> list[str]:
        return ["share", "log_lift"]

    def profile(self, histories: Histories) -> AttributeProfile:
        shares = np.tile(self.overall_shares, (len(histories), 1))
        if histories.attributes is not None:
            inputs = _select_columns(histories.attributes, self.values)
            predicted = multiply_sparse_dense(inputs, self.coefficients) + self.intercepts
            predicted = np.maximum(predicted, MIN_SHARE_RATIO * self.overall_shares)
            np.copyto(shares, predicted, where=inputs.degree[:, None] > 0)
        return AttributeProfile(histories, shares)

    def candidates(self, profile: AttributeProfile, size: int) -> list[ndarray]:
        if not len(self.items):
            return []
        skipped = _select_columns(profile.histories.non_candidates, self.items)
        scores, indices = select_top_k(
            profile.shares, np.ones(len(self.items), bool), skipped, size
        )
        return [self.items[indices] * np.isfinite(scores)]

    def features(self, profile: AttributeProfile, candidates: Csr) -> ndarray:
        index = np.searchsorted(self.items, candidates.col)
        entries = np.flatnonzero(np.append(self.items, -1)[index] == candidates.col)
        shares = profile.shares[candidates.row[entries], index[entries]]
        features = np.zeros((len(candidates.col), 2), np.float32)
        features[entries, 0] = shares
        features[entries, 1] = np.log(shares / self.overall_shares[index[entries]])
        return features

    def reason(self, history: Histories, path: Path, item: int) -> str | None:
        """Name the column of the value with the highest lift for `item`, but never a value."""
        log, attributes = self.log, self.log.data.user_attributes
        if history.attributes is None or attributes is None or log.user_attributes is None:
            return None
        users = log.find_shared_users(item, item, history.user[0])
        values = history.attributes.col
        theirs = log.user_attributes.select_rows(users).col
        counts = np.bincount(theirs, minlength=len(attributes.values))[values]
        lifts = counts / max(len(users), 1) / self._value_rates[values] * (counts >= log.min_users)
        if lifts.max(initial=0) < MIN_REASON_LIFT:
            return None
        column = attributes.values[int(values[lifts.argmax()])].partition("=")[0]
        return f"Popular with people who share your {column.replace('_', ' ')}"

    @cached_property
    def _value_rates(self) -> ndarray:
        """For each attribute value, the share of the active users who have it; never 0."""
        attributes, is_active = self.log.user_attributes, self.log.user_degree > 0
        assert attributes is not None
        counts = np.bincount(attributes.col, is_active.repeat(attributes.degree), attributes.n_cols)
        return np.maximum(counts, 1) / max(is_active.sum(), 1)
