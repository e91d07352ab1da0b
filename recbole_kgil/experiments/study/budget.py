"""A study's tuning budget: the same number of validation trials for every variant."""

from collections import defaultdict
from typing import Any, NamedTuple

import pandas as pd

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.datasets.loading import LoadedDataset
from recbole_kgil.distributed.jobs import Job
from recbole_kgil.evaluation.metrics import is_higher_better
from recbole_kgil.experiments.study.cache import PlannedRun, RunCache
from recbole_kgil.experiments.study.request import StudyRequest
from recbole_kgil.experiments.study.variants import Variant
from recbole_kgil.experiments.tune.objective import (
    TrialOutcome,
    build_trial,
    drop_test_split,
    run_trial,
)
from recbole_kgil.experiments.tune.search_loop import SearchLoop
from recbole_kgil.options.listing import format_value


class VariantSearch(NamedTuple):
    """One variant's hyperparameter search on one split."""

    variant: Variant
    seeds: list[int]  # the seeds that use its best params; the trials use the first
    data: LoadedDataset  # without the test split
    loop: SearchLoop

    def plan_trial(self, params: dict[str, Any]) -> PlannedRun:
        name = f"{self.variant.label}, trial {len(self.loop.trials) + 1} of {self.loop.budget}"
        job = Job.from_options(self.variant.resolve_options())
        job = job.with_settings(**params, seed=self.seeds[0], show_progress=False)
        return PlannedRun(name, job, self.data)


def _hash_test_pairs(splits: SplitDataset) -> int:
    """Return an order-independent hash of the ids of the test pairs."""
    ids = {
        "user": splits.users.array[splits.test.user],
        "item": splits.items.array[splits.test.item],
    }
    return int(pd.util.hash_pandas_object(pd.DataFrame(ids), index=False).sum())


def tune_variants(
    request: StudyRequest, data_by_seed: dict[int, LoadedDataset], cache: RunCache
) -> list[VariantSearch]:
    """Search the hyperparameters of each variant that has a search space.

    Seeds share a search only if they share their test pairs. Otherwise one seed's validation
    split contains another's test pairs.

    Returns:
        The finished searches.
    """
    seeds_by_test_split = defaultdict(list)
    for seed, data in data_by_seed.items():
        seeds_by_test_split[_hash_test_pairs(data.splits)].append(seed)
    maximize = is_higher_better(request.run_options.selection_metric)
    budget, searches = request.study_options.trials, []
    for seeds in seeds_by_test_split.values():
        data = drop_test_split(data_by_seed[seeds[0]])
        for variant in request.variants:
            if space := request.spaces.get(variant.label):
                loop = SearchLoop(
                    space, budget, seed=seeds[0], maximize=maximize, includes_base=True
                )
                searches.append(VariantSearch(variant, seeds, data, loop))
    # A round is one trial of every search, so the proposals do not depend on Ray's timing.
    while active := [search for search in searches if search.loop.remaining_trials]:
        proposals = [search.loop.propose_params() for search in active]
        runs = list(map(VariantSearch.plan_trial, active, proposals))
        for index, outcome in cache.load_or_run(run_trial, TrialOutcome, runs):
            active[index].loop.record_trial(build_trial(proposals[index], outcome))
    return searches


def build_trials_table(searches: list[VariantSearch], metric: str) -> pd.DataFrame:
    """Return the rows of trials.csv, with validation scores under `valid_{metric}`."""
    return pd.DataFrame(
        {
            "model": search.variant.label,
            "seed": search.seeds[0],
            "trial": number,
            f"valid_{metric}": trial.score,
            "chosen": trial.params == search.loop.best_params,
            "settings": format_value(trial.params),
            "seconds": trial.seconds,
            "error": trial.error,
        }
        for search in searches
        for number, trial in enumerate(search.loop.trials, 1)
    )
