"""The simple rules that a model must beat, and the final test of a run beside them."""

import logging
from collections.abc import Iterable
from dataclasses import replace
from typing import NamedTuple

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.evaluation.statistics import compute_intervals
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.counts import HALF_LIVES, CountRanker
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import fold_in_validation

MAX_SELECTION_USERS = 2048  # validation users on whom a rule's hyperparameters are selected
AUXILIARY_WEIGHTS = (1.0, 0.3, 3.0, 0.1, 10.0, 0.0)  # the grid; a tie keeps the earlier value

logger = logging.getLogger(__name__)


class HoldoutReport(NamedTuple):
    """A run's final test.

    Attributes:
        metrics: The model's metrics.
        intervals: Each metric's 95% interval if the users were sampled; otherwise empty.
        counts: The split's `users` and `targets`, and the `scored_users` and `scored_targets`.
        baselines: Each simple rule's metrics, on the same users.
    """

    metrics: dict[str, float]
    intervals: dict[str, list[float]]
    counts: dict[str, int]
    baselines: dict[str, dict[str, float]]


def _select_rankers(log: InteractionLog, valid: Holdout) -> dict[str, CountRanker]:
    """Return the rules that apply to `log`, with hyperparameters selected on `valid`."""
    rules = {"Pop": CountRanker.from_log(log)}
    if not len(valid):
        return rules
    sample = valid.sample_users(MAX_SELECTION_USERS)

    def score_ranker(ranker: CountRanker) -> float:
        return sample.get_signed_metric(sample.evaluate_scorer(Scorer("", log, ranker, 0)))

    def select_best(rankers: Iterable[CountRanker]) -> CountRanker:
        return max(rankers, key=score_ranker)

    def select_own_half_life(ranker: CountRanker) -> CountRanker:
        return select_best(replace(ranker, own_half_life=half_life) for half_life in half_lives)

    popular, half_lives = rules["Pop"], [log.horizon]
    if valid.splits.task.predicts_future and log.data.events.time is not None:
        popular = rules["Trending"] = CountRanker.select_half_lives(log, score_ranker)
        half_lives = [log.horizon * factor for factor in HALF_LIVES]
    if log.repeatable:
        rules["BuyAgain"] = select_own_half_life(popular)
    if type_count := len(log.data.event_types):  # coordinate search over the types' weights
        best = select_own_half_life(replace(popular, auxiliary_weights=(1.0,) * type_count))
        for index in range(type_count):
            before, after = best.auxiliary_weights[:index], best.auxiliary_weights[index + 1 :]
            best = select_best(
                replace(best, auxiliary_weights=(*before, weight, *after))
                for weight in AUXILIARY_WEIGHTS
            )
        rules["RecentEvents"] = select_own_half_life(best)
    return rules


def build_rule_scorers(
    config: KGILConfig,
    splits: SplitDataset,
    log: InteractionLog,
    test_log: InteractionLog | None = None,
) -> list[Scorer]:
    """Return a scorer for each simple rule, with the same input at test time as the model.

    Args:
        config: Supplies the selection metric and `fold_in_valid`.
        splits: The data set. Hyperparameters are selected on its validation split.
        log: The training events.
        test_log: The tested model's log. It is reused if it has the validation events too.
    """
    rules = _select_rankers(log, Holdout(config, splits, "valid"))
    scorers = [Scorer(name, log, ranker, 0) for name, ranker in rules.items()]
    if len(splits.valid) and (splits.task.has_global_cutoff or config["fold_in_valid"]):
        if test_log is None or len(test_log.data.events) != len(splits.train) + len(splits.valid):
            test_log = fold_in_validation(scorers[0], splits).log
        scorers = [scorer.rebuild_from_log(test_log) for scorer in scorers]
    return scorers


def evaluate_test_split(
    config: KGILConfig, splits: SplitDataset, validation_scorer: Scorer, test_scorer: Scorer
) -> HoldoutReport:
    """Test a trained model beside the simple rules, and log the comparison.

    Past `MAX_REPORTED_USERS` test users, a seeded sample is scored.

    Args:
        config: The run's configuration.
        splits: The data set. The report is empty if its test split has no target.
        validation_scorer: The model on the training events; the rules are fitted on its log.
        test_scorer: The model to test.
    """
    test = Holdout(config, splits, "test")
    sample = test.select_reported_users()
    counts = {"users": len(test), "scored_users": len(sample)}
    counts |= {"targets": test.target_count, "scored_targets": sample.target_count}
    if not len(test):
        return HoldoutReport({}, {}, counts, {})
    lists = sample.rank_items(test_scorer)
    metrics = sample.compute_metrics(lists)
    rules = build_rule_scorers(config, splits, validation_scorer.log, test_scorer.log)
    baselines = {rule.model: sample.evaluate_scorer(rule) for rule in rules}
    name, intervals = config.options.selection_metric, {}
    ranked = sorted(baselines, key=lambda rule: -test.get_signed_metric(baselines[rule]))
    logger.info(
        "Test %s on %s targets of %s users: %s %.4f; simple rules: %s",
        name,
        f"{sample.target_count:,}",
        f"{len(sample):,}",
        config.options.model,
        metrics[name],
        ", ".join(f"{rule} {baselines[rule][name]:.4f}" for rule in ranked),
    )
    if sample is not test:
        computed = compute_intervals(sample.compute_user_metrics(lists))
        intervals = {key: interval for key, interval in computed.items() if interval}
        logger.info(
            "That is a seeded sample of the %s test users%s. `evaluate` scores all of them.",
            f"{len(test):,}",
            ", with a 95% interval of {:.4f} to {:.4f}".format(*intervals[name])
            if name in intervals
            else "",
        )
    return HoldoutReport(metrics, intervals, counts, baselines)
