"""The cases of run.py. A measurement takes run options, and returns (seconds, values)."""

from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import latency
import ranking
import startup
import steps
import whole_runs

KGILPLUS = {"model": "KGILPlus"}
QUICK = KGILPLUS | {"config_files": Path(__file__).parents[1] / "properties/kgilplus_quick.yaml"}
KNN = "implicit's cosine kNN"
STOCK = "stock RecBole"
OPTIONAL_CASES = ("huge_run",)  # needs 16 GB of memory and 15 GB of disk


class Case(NamedTuple):
    measure: Callable
    measure_peer: Callable | None = None
    peer: str = ""
    settings: dict = KGILPLUS
    dataset: str = "lastfm"
    peer_settings: dict = {}
    tolerance: float | None = None  # None if the two measurements compute different values


def build_growth_case(dataset, smaller_dataset="base"):
    measure = whole_runs.measure_run_after_imports
    peer = f"the same on {smaller_dataset}"
    return Case(measure, measure, peer, dataset=dataset, peer_settings={"dataset": smaller_dataset})


def build_step_case(model, tolerance):
    peer = f"{STOCK}'s {model}"
    return Case(
        steps.measure_step, steps.measure_stock_step, peer, {"model": model}, tolerance=tolerance
    )


CASES = {
    "run": Case(whole_runs.measure_run, whole_runs.measure_knn_run, KNN),
    "quick": Case(whole_runs.measure_run, whole_runs.measure_knn_run, KNN, QUICK),
    "one_user": Case(latency.measure_one_user, latency.measure_knn_one_user, KNN),
    "all_users": Case(latency.measure_all_users, latency.measure_knn_all_users, KNN),
    "large_run": Case(
        whole_runs.measure_run, whole_runs.measure_als_fit, "implicit's ALS fit", dataset="large"
    ),
    "large_update": Case(
        whole_runs.measure_update, whole_runs.measure_run, "training", dataset="large"
    ),
    "large_load": Case(whole_runs.measure_load, dataset="large"),
    "workers": Case(
        latency.measure_four_workers, latency.measure_one_worker, "one worker", dataset="large"
    ),
    "million_items": Case(latency.measure_one_user, dataset="million-items"),
    "huge_run": Case(
        whole_runs.measure_csv_to_served_run,
        whole_runs.measure_run,
        "a run on large",
        dataset="huge",
        peer_settings={"dataset": "large"},
    ),
    **{
        f"kgil_{dataset}": Case(whole_runs.measure_run, settings={"model": "KGIL"}, dataset=dataset)
        for dataset in ("mind", "amazon-book")
    },
    "step": Case(
        steps.measure_step_and_floor,
        steps.measure_plain_step,
        "torch.sparse",
        {"generator_interval": 10**9},
        tolerance=1e-4,
    ),
    "lightgcn": build_step_case("LightGCN", 1e-4),
    "kgin": build_step_case("KGIN", 0.1),  # each draws its own dropout masks
    # The two sum in different orders, so a near tie may swap.
    "evaluate": Case(
        ranking.measure_evaluation, ranking.measure_stock_evaluation, STOCK, {}, tolerance=1e-5
    ),
    "top20": Case(
        ranking.measure_top_20, ranking.measure_implicit_top_20, "implicit", {}, tolerance=1e-4
    ),
    "first_step": Case(
        startup.measure_first_step, startup.measure_stock_first_step, STOCK, {"model": "CKE"}
    ),
    "search": Case(
        startup.measure_search,
        startup.measure_separate_runs,
        f"{startup.TRIAL_COUNT} separate runs",
        {},
        "lastfm-2k",
    ),
    "x10_triplets": build_growth_case("base-x10-triplets"),
    "unused_items": build_growth_case("base-unused-items"),
    "relations": build_growth_case("5000-relations", "5-relations"),
}
