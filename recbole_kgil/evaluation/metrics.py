"""RecBole's top-k metrics, computed from ranked lists."""

from collections import Counter
from collections.abc import Iterable
from contextlib import suppress
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy import ndarray
from recbole.evaluator import Evaluator, register
from recbole.evaluator.collector import DataStruct

from recbole_kgil.data.interactions import Interactions
from recbole_kgil.errors import OptionError
from recbole_kgil.recbole import compat
from recbole_kgil.scoring.csr import Csr

_SUPPORTED_INPUTS = {
    "rec.topk",
    "rec.items",
    "data.num_items",
    "data.num_users",
    "data.count_items",
    "data.count_users",
}


def is_higher_better(metric: str) -> bool:
    """Return whether higher values of `metric`, a result key such as recall@20, are better."""
    return not getattr(register.metrics_dict.get(metric.partition("@")[0]), "smaller", False)


def find_custom_metrics(names: Iterable[str]) -> dict[str, type]:
    """Return the classes of the metrics in `names` that the user registered with RecBole."""
    classes = {name.lower(): register.metrics_dict[name.lower()] for name in names}
    return {
        name: metric
        for name, metric in classes.items()
        if metric.__module__ != register.metric_module_name
    }


def register_metrics(classes: dict[str, Any]) -> None:
    """Register metric classes, keyed by lower-case name, with RecBole in this process."""
    for name, metric in classes.items():
        register.metrics_dict[name] = metric
        register.metric_information[name] = metric.metric_need
        register.metric_types[name] = metric.metric_type
        if metric.smaller and name not in register.smaller_metrics:
            register.smaller_metrics.append(name)


class Rankings(NamedTuple):
    """Ranked lists with their ground truth, one row for each user."""

    users: ndarray  # (rows,)
    lists: ndarray  # (rows, k): item indices, best first; 0 pads a short list
    targets: Csr  # (rows, items); no row is empty

    def select_targets(self, mask: ndarray) -> "Rankings":
        """Keep the targets where `mask` (entries,) is true, and the users who have one."""
        targets = self.targets.filter_entries(mask)
        rows = np.flatnonzero(targets.degree)
        return Rankings(self.users[rows], self.lists[rows], targets.select_rows(rows))


class MetricEvaluator:
    """Computes the configured metrics, including those that the user registered with RecBole.

    Args:
        config: RecBole's config, or a mapping with the keys that the metrics read.
        train: The events that define item popularity and user activity.
        n_users: Number of user indices, including the padding index.
        n_items: Number of rankable item indices, including the padding index.

    Raises:
        OptionError: A metric needs more than top-k lists and interaction counts.
    """

    def __init__(self, config: Any, train: Interactions, n_users: int, n_items: int) -> None:
        self.config, self.train, self.n_users, self.n_items = config, train, n_users, n_items
        self.required_inputs: set[str] = set()
        for name in config["metrics"]:
            required = set(register.metrics_dict[name.lower()].metric_need)
            if unsupported := required - _SUPPORTED_INPUTS:
                raise OptionError(
                    f"metrics={name} needs {min(unsupported)}, but only top-k lists are computed."
                    f" A metric may use {', '.join(sorted(_SUPPORTED_INPUTS))}."
                )
            self.required_inputs |= required

    @cached_property
    def _dataset_inputs(self) -> dict[str, Any]:
        inputs: dict[str, Any] = {"data.num_users": self.n_users, "data.num_items": self.n_items}
        for column, name in enumerate(["data.count_users", "data.count_items"]):
            if name in self.required_inputs:
                indices, counts = np.unique(self.train.pairs[:, column], return_counts=True)
                inputs[name] = Counter(dict(zip(indices.tolist(), counts.tolist(), strict=True)))
        return inputs

    def _collect_inputs(self, rankings: Rankings) -> DataStruct:
        _, lists, targets = rankings
        hits = targets.find_entries(np.arange(len(lists))[:, None], lists) >= 0
        inputs = DataStruct()
        inputs.set("rec.topk", torch.from_numpy(np.column_stack([hits, targets.degree])))
        inputs.set("rec.items", torch.from_numpy(lists))
        for name, value in self._dataset_inputs.items():
            inputs.set(name, value)
        return inputs

    def compute_metrics(self, rankings: Rankings) -> dict[str, float]:
        """Return each metric by a key such as recall@20; empty if there are no users."""
        if not len(rankings.users):
            return {}
        with compat.patch_removed_attributes():
            values = Evaluator(self.config).evaluate(self._collect_inputs(rankings))
        return {name: float(value) for name, value in values.items()}

    def compute_user_metrics(self, rankings: Rankings) -> dict[str, ndarray]:
        """Return each user's value (rows,) of the metrics that are means over users."""

        def select_cutoffs(name: str, values: ndarray) -> dict[str, ndarray]:
            return {f"{name}@{k}": values[:, k - 1] for k in self.config["topk"]}

        inputs = self._collect_inputs(rankings)
        by_user: dict[str, ndarray] = {}
        for metric in Evaluator(self.config).metric_class.values():
            if hasattr(metric, "topk_result"):  # the method that averages over users
                metric.topk_result = select_cutoffs
                # A custom metric that treats the mean as a scalar has no per-user values.
                with compat.patch_removed_attributes(), suppress(TypeError, ValueError):
                    by_user |= metric.calculate_metric(inputs)
        return {name: values for name, values in by_user.items() if np.ndim(values) == 1}
