"""The ask-and-tell search loop, shared by `tune` and by a study's tuning budget."""

import json
import math
import random
from collections.abc import Callable, Sequence
from typing import Any

import optuna
from optuna.distributions import CategoricalDistribution, FloatDistribution, IntDistribution
from optuna.study import StudyDirection
from optuna.trial import TrialState

from recbole_kgil.experiments.tune.journal import Trial, select_best_trial
from recbole_kgil.experiments.tune.space import Axis, Space, count_distinct_trials
from recbole_kgil.logs import suppress_info_logs

RANDOM_TRIALS = 8  # sampled at random before TPE models the scores


def _to_distribution(axis: Axis) -> Any:
    if axis.kind == "choice":  # as JSON, because a choice may be a list
        return CategoricalDistribution([json.dumps(value) for value in axis.values])
    low, high = axis.values[:2]
    distribution: Any = IntDistribution if axis.is_integer else FloatDistribution
    if axis.kind == "quniform":
        return distribution(low, high, step=axis.values[2])
    return distribution(low, high, log=axis.kind == "loguniform")


def _draw_value(axis: Axis, generator: random.Random) -> Any:
    if axis.kind == "choice":
        return json.dumps(generator.choice(axis.values))
    low, high = axis.values[:2]
    if axis.kind == "quniform":
        return min(low + generator.randrange(int(axis.size)) * axis.values[2], high)
    return generator.randint(low, high) if axis.is_integer else generator.uniform(low, high)


def _round_value(value: float, axis: Axis) -> float:
    """Round `value` to about four significant digits, within the bounds of `axis`."""
    if axis.is_integer:
        return value
    low, high = axis.values[:2]
    digits = 12
    if axis.kind != "quniform":
        digits = 3 - math.floor(math.log10(min(abs(value), high - low) or 1))
    return min(max(round(value, digits), low), high)


class SearchLoop:
    """Proposes configurations with Optuna's TPE, never the same twice, and records their trials.

    The caller runs each proposal, in any order and on any executor.

    Args:
        space: The hyperparameters to search.
        budget: Maximum number of trials, including `completed`.
        seed: Seed of the sampler.
        maximize: Whether a higher score is better.
        includes_base: Make the first proposal empty, which is the base configuration.
        completed: The trials of an interrupted search to continue from.
    """

    def __init__(
        self,
        space: Space,
        budget: int,
        *,
        seed: int,
        maximize: bool,
        includes_base: bool,
        completed: Sequence[Trial] = (),
    ) -> None:
        self.space, self.maximize, self.includes_base = space, maximize, includes_base
        self.budget = count_distinct_trials(space, includes_base, budget)
        self.trials: list[Trial] = []
        self._distributions = {name: _to_distribution(axis) for name, axis in space.items()}
        seed = (seed + len(completed)) % 2**32
        sampler = optuna.samplers.TPESampler(n_startup_trials=RANDOM_TRIALS, seed=seed)
        direction = StudyDirection.MAXIMIZE if maximize else StudyDirection.MINIMIZE
        with suppress_info_logs("optuna"):
            self._study = optuna.create_study(sampler=sampler, direction=direction)
        self._generator = random.Random(seed)
        self._proposed = [trial.params for trial in completed]
        self._pending: dict[str, optuna.Trial] = {}  # by params as JSON
        for trial in completed:
            if trial.params.keys() == space.keys():
                self._study.enqueue_trial(self._convert_params(trial.params, json.dumps))
                self._pending[json.dumps(trial.params)] = self._study.ask(self._distributions)
            self.record_trial(trial)

    @property
    def remaining_trials(self) -> int:
        return self.budget - len(self.trials)

    @property
    def best_params(self) -> dict[str, Any]:
        """The params of the best trial; empty if every trial failed."""
        best = select_best_trial(self.trials, self.maximize)
        return best.params if best else {}

    def _convert_params(
        self, params: dict[str, Any], convert_choice: Callable[[Any], Any]
    ) -> dict[str, Any]:
        return {
            name: convert_choice(params[name])
            if axis.kind == "choice"
            else _round_value(params[name], axis)
            for name, axis in self.space.items()
        }

    def _is_duplicate(self, sampled: dict[str, Any]) -> bool:
        return self._convert_params(sampled, json.loads) in self._proposed

    def propose_params(self) -> dict[str, Any]:
        """Return the next configuration. Call it at most `remaining_trials` times."""
        if self.includes_base and {} not in self._proposed:
            self._proposed.append({})
            return {}
        trial = self._study.ask(self._distributions)
        if self._is_duplicate(sampled := trial.params):
            self._study.tell(trial, state=TrialState.FAIL)
            while self._is_duplicate(sampled):
                sampled = {
                    name: _draw_value(axis, self._generator) for name, axis in self.space.items()
                }
            self._study.enqueue_trial(sampled)
            trial = self._study.ask(self._distributions)
        params = self._convert_params(trial.params, json.loads)
        self._proposed.append(params)
        self._pending[json.dumps(params)] = trial
        return params

    def record_trial(self, trial: Trial) -> None:
        """Append `trial` to `trials`, and report its score to the sampler."""
        self.trials.append(trial)
        pending = self._pending.pop(json.dumps(trial.params), None)
        if pending is None:  # the base configuration, which is outside the space
            return
        if trial.status == "pruned":
            epoch, score = trial.curve[-1]
            pending.report(score, epoch)
            self._study.tell(pending, state=TrialState.PRUNED)
        elif trial.status == "failed":
            self._study.tell(pending, state=TrialState.FAIL)
        else:
            self._study.tell(pending, trial.score)
