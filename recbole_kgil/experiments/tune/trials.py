"""Running a search loop's trials on Ray Tune, with ASHA pruning."""

import io
import json
import math
import os
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, redirect_stdout
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest import mock

from ray import tune
from ray.tune.schedulers import ASHAScheduler
from ray.tune.search import Searcher

from recbole_kgil.datasets.loading import LoadedDataset
from recbole_kgil.distributed.cluster import ResourceAllocation
from recbole_kgil.distributed.jobs import Job
from recbole_kgil.distributed.runner import Failure, find_custom_stages, try_job_on_worker
from recbole_kgil.errors import RunError
from recbole_kgil.experiments.tune.journal import Trial
from recbole_kgil.experiments.tune.objective import (
    TrialOutcome,
    build_trial,
    drop_test_split,
    run_trial,
)
from recbole_kgil.experiments.tune.search_loop import SearchLoop

SCORE = "score"
REDUCTION_FACTOR = 3  # ASHA keeps the best third at each milestone; milestones grow threefold
_TUNE_ENVIRONMENT = {
    "TUNE_DISABLE_SIGINT_HANDLER": "1",  # the handler returns as though the search were complete
    "TUNE_DISABLE_AUTO_CALLBACK_LOGGERS": "1",
    "TUNE_WARN_INSUFFICENT_RESOURCE_THRESHOLD_S": "inf",
}


def _run_on_worker(
    config: dict[str, Any],
    job: Job,
    data: LoadedDataset,
    stages: list[dict[str, Any]],
    maximize: bool,
) -> None:
    """Run one trial as a Ray Tune trainable, reporting the best score after each validation."""
    curve: list[tuple[int, float]] = []
    select_better = max if maximize else min

    def report_validation(epoch: int, score: float) -> None:
        best = select_better(score, curve[-1][1]) if curve else score
        curve.append((epoch, best))
        tune.report({SCORE: best, "epoch": epoch, "curve": list(curve), "error": ""})

    job = job.with_settings(**json.loads(config["params"]))
    objective = partial(run_trial, on_validation=report_validation)
    outcome = try_job_on_worker(objective, job, data, stages)
    # The final report has no epoch, so ASHA does not prune it.
    if isinstance(outcome, Failure):
        tune.report({SCORE: math.nan, "curve": curve, "error": outcome.cause})
    else:
        tune.report({SCORE: outcome["score"], "curve": curve, "error": ""})


class LoopSearcher(Searcher):
    """Adapts a `SearchLoop` to Ray Tune's searcher interface."""

    def __init__(self, loop: SearchLoop, threads: int, on_trial: Callable[[Trial], None]) -> None:
        super().__init__(SCORE, "max" if loop.maximize else "min")
        self.loop, self.threads, self.on_trial = loop, threads, on_trial
        self.running: dict[str, dict[str, Any]] = {}

    def suggest(self, trial_id: str) -> dict[str, Any]:
        self.running[trial_id] = self.loop.propose_params()
        return {"params": json.dumps(self.running[trial_id])}

    def on_trial_complete(
        self, trial_id: str, result: dict[str, Any] | None = None, error: bool = False
    ) -> None:
        if error or not result:
            result = {"error": "the worker process died, possibly out of memory"}
        outcome: TrialOutcome | Failure = Failure(result["error"])
        if not result["error"]:
            outcome = {"score": result[SCORE], "seconds": round(result.get("time_total_s", 0), 2)}
        params, curve = self.running.pop(trial_id), result.get("curve", [])
        trial = build_trial(params, outcome, curve, self.threads, is_pruned="epoch" in result)
        self.loop.record_trial(trial)
        self.on_trial(trial)

    def save(self, checkpoint_path: str) -> None:
        """Do nothing: the journal is the checkpoint."""


class ResumableScheduler(ASHAScheduler):
    """ASHA, initialized with the validation curves of the trials that `loop` has completed."""

    controller: Any = None

    def __init__(self, loop: SearchLoop, grace_epochs: int) -> None:
        mode = "max" if loop.maximize else "min"
        super().__init__("epoch", SCORE, mode, 2**40, grace_epochs, REDUCTION_FACTOR)
        for index, trial in enumerate(loop.trials):
            completed = SimpleNamespace(trial_id=f"completed-{index}")
            self.on_trial_add(None, completed)
            for epoch, score in trial.curve:
                self.on_trial_result(None, completed, {SCORE: score, "epoch": epoch})

    def on_trial_add(self, tune_controller: Any, trial: Any) -> None:
        self.controller = tune_controller
        super().on_trial_add(tune_controller, trial)

    @contextmanager
    def release_workers_on_error(self) -> Iterator[None]:
        """Stop the workers on an exception; an interrupted Tuner keeps them until Ray exits."""
        try:
            yield
        except BaseException as error:
            if self.controller is not None:
                self.controller.cleanup()
            if isinstance(error, tune.TuneError):  # its message is a whole traceback
                cause = str(error).strip().splitlines()[-1]
                raise RunError(f"The search stopped: {cause}. --resume continues it.") from error
            raise


def run_trials(
    loop: SearchLoop,
    job: Job,
    data: LoadedDataset,
    grace_epochs: int,
    allocation: ResourceAllocation,
    on_trial: Callable[[Trial], None],
) -> None:
    """Run the remaining trials of `loop` on the connected Ray cluster, without the test split.

    Args:
        loop: Proposes the configurations and records their trials.
        job: The base configuration.
        data: The data set.
        grace_epochs: Epochs before a trial can be pruned.
        allocation: The concurrency, and the resources of each trial.
        on_trial: Called with each completed trial.

    Raises:
        RunError: Ray Tune stopped the search.
    """
    trainable = tune.with_parameters(
        _run_on_worker,
        job=job.prepare_for_worker(allocation.threads),
        data=drop_test_split(data),
        stages=find_custom_stages(),
        maximize=loop.maximize,
    )
    scheduler = ResumableScheduler(loop, grace_epochs)
    tune_config = tune.TuneConfig(
        search_alg=LoopSearcher(loop, allocation.threads, on_trial),
        scheduler=scheduler,
        num_samples=loop.remaining_trials,
        max_concurrent_trials=allocation.concurrency,
        reuse_actors=True,
        trial_dirname_creator=lambda trial: trial.trial_id,
    )
    with (
        tempfile.TemporaryDirectory() as storage_path,
        mock.patch.dict(os.environ, _TUNE_ENVIRONMENT),
        scheduler.release_workers_on_error(),
        redirect_stdout(io.StringIO()),  # Tune prints a banner even with verbose=0
    ):
        tune.Tuner(
            tune.with_resources(trainable, {"cpu": allocation.threads, "gpu": allocation.gpus}),
            tune_config=tune_config,
            run_config=tune.RunConfig(storage_path=storage_path, verbose=0),
        ).fit()
