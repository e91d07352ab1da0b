"""One run of a study: its metrics overall, for each user, and by user and item degree."""

import base64
import io
import time
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import pandas as pd
from typing_extensions import TypedDict

from recbole_kgil.data.ids import IdMap
from recbole_kgil.datasets.loading import LoadedDataset
from recbole_kgil.distributed.jobs import Job
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.evaluation.metrics import MetricEvaluator, Rankings
from recbole_kgil.experiments.study.perturbations import apply_perturbation
from recbole_kgil.resources import MemoryMonitor, configure_compute
from recbole_kgil.runs.fitting import fit_model

GROUP_COUNT = 5


class Grouping(NamedTuple):
    """A way to divide users or items into groups by their number of training pairs."""

    of_users: bool  # otherwise of items
    by_pairs: bool  # equal pairs per group (KGAT's paper); otherwise equal members (KGIL's)


GROUPINGS = {
    "users by activity": Grouping(of_users=True, by_pairs=False),
    "users by sparsity level": Grouping(of_users=True, by_pairs=True),
    "items by popularity": Grouping(of_users=False, by_pairs=True),
}


# These TypedDicts are the schema of a cached run: their keys are stored.
class Scores(TypedDict):
    test: dict[str, float]
    user_scores: str  # see `encode_user_scores`


class GroupScores(Scores):
    grouping: str
    number: int
    members: int
    degrees: tuple[int, int]


class RunMeasurement(Scores):
    valid: dict[str, float]
    groups: list[GroupScores]
    best_epoch: int
    seconds: float
    peak_memory_mb: int


def encode_user_scores(users: np.ndarray, scores: dict[str, np.ndarray]) -> str:
    """Return per-user metrics as compressed base64 text, at a few bytes per user."""
    arrays: dict = {name: np.asarray(values, np.float32) for name, values in scores.items()}
    buffer = io.BytesIO()
    np.savez_compressed(buffer, gaps=np.diff(users, prepend=0), **arrays)
    return base64.b64encode(buffer.getvalue()).decode()


def decode_user_scores(encoded: str, metric: str, ids: IdMap) -> pd.Series:
    """Return each user's `metric`, indexed by id, because indices differ between seeds.

    The result is empty for a metric that is not a mean over users, such as coverage.
    """
    with np.load(io.BytesIO(base64.b64decode(encoded))) as arrays:
        if metric not in arrays:
            return pd.Series(dtype=float)
        return pd.Series(arrays[metric], ids.array[arrays["gaps"].cumsum()], float)


def score_rankings(evaluator: MetricEvaluator, rankings: Rankings) -> Scores:
    """Return the mean and per-user metrics of `rankings`."""
    by_user = evaluator.compute_user_metrics(rankings)
    return {
        "test": evaluator.compute_metrics(rankings),
        "user_scores": encode_user_scores(rankings.users, by_user),
    }


def assign_groups(degree: np.ndarray, by_pairs: bool) -> np.ndarray:
    """Return each member's group index, by ascending `degree`. Ties keep their order."""
    order = np.argsort(degree, kind="stable")
    weight = degree[order] if by_pairs else np.ones(len(degree), int)
    groups = np.empty(len(degree), int)
    groups[order] = (weight.cumsum() - weight) * GROUP_COUNT // max(weight.sum(), 1)
    return groups


def evaluate_groups(test: Holdout, lists: np.ndarray) -> Iterator[GroupScores]:
    """Yield the metrics of `lists` (users, k) against each group's own targets."""
    splits, rankings = test.splits, test.build_rankings(lists)
    for name, grouping in GROUPINGS.items():
        if grouping.of_users:
            members, target_members = test.users, test.users[test.truth.row]
            degree = np.bincount(splits.train.pairs[:, 0], minlength=len(splits.users))
        else:
            target_members = test.truth.col
            members = np.union1d(np.arange(1, splits.n_items), target_members)
            degree = np.bincount(splits.train.pairs[:, 1], minlength=len(splits.items))
        groups = assign_groups(degree[members], grouping.by_pairs)
        for index in range(GROUP_COUNT):
            group = members[groups == index]
            if (mask := np.isin(target_members, group)).any():
                yield {
                    "grouping": name,
                    "number": index + 1,
                    "members": len(group),
                    "degrees": (int(degree[group].min()), int(degree[group].max())),
                    **score_rankings(test.evaluator, rankings.select_targets(mask)),
                }


def measure_run(job: Job, data: LoadedDataset) -> RunMeasurement:
    """Train `job` on `data`, after the perturbation in `job.argument`, and test it."""
    config = job.build_config(data.splits)
    splits = apply_perturbation(data.splits, job.argument, config.options.seed)
    start = time.perf_counter()
    with MemoryMonitor() as memory, configure_compute(config.options.threads):
        fitted = fit_model(config, splits)
        test = Holdout(config, splits, "test").select_reported_users()
        lists = test.rank_items(fitted.test_scorer)
        seconds = time.perf_counter() - start
    return {
        "valid": fitted.validation_metrics,
        "groups": list(evaluate_groups(test, lists)),
        "best_epoch": fitted.best_epoch,
        "seconds": round(seconds, 2),
        "peak_memory_mb": memory.peak_mb,
        **score_rankings(test.evaluator, test.build_rankings(lists)),
    }
