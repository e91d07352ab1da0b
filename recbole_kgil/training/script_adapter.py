"""`fit` and `evaluate` on RecBole's loaders, for a trainer that works on a `SplitDataset`."""

import logging
import time
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
from recbole.data.dataloader import FullSortEvalDataLoader
from recbole.trainer import Trainer

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.errors import OptionError, RunError, translate_memory_errors
from recbole_kgil.loading.runs import open_run
from recbole_kgil.logs import suppress_info_logs
from recbole_kgil.models.attached import ScorerBackedModel
from recbole_kgil.models.building import load_weights
from recbole_kgil.models.protocols import SupportsAttachedScorer
from recbole_kgil.recbole import compat
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.recbole.splits import (
    attach_holdout_splits,
    extract_events,
    extract_splits,
    matches_loader,
)
from recbole_kgil.resources import configure_compute
from recbole_kgil.store import tensors
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.store.finishing import FitResult, finish_run
from recbole_kgil.store.inputs import count_rows, save_inputs
from recbole_kgil.store.result import Result
from recbole_kgil.training.context import ValidationCallback

Metrics = dict[str, float]

_UNSUPPORTED_HOOKS = {  # of RecBole's `Trainer`, each with the alternative
    **dict.fromkeys(
        ("_full_sort_batch_eval", "_neg_sample_batch_eval", "_spilt_predict"),
        "ranking uses the model's scorer. Override _valid_epoch, or register a metric",
    ),
    **dict.fromkeys(
        ("_generate_train_loss_output", "_add_train_loss_to_tensorboard"),
        "losses are logged by name. Override _train_epoch, which returns them",
    ),
    "_add_hparam_to_tensorboard": "the run directory records the options. Override fit",
    **dict.fromkeys(
        ("set_reduce_hook", "sync_grad_loss", "_map_reduce"), "training uses one device. Remove it"
    ),
}

logger = logging.getLogger(__name__)


def reject_unsupported_hooks(trainer_class: type, model_class: type) -> None:
    """Raise `OptionError` if either class overrides a RecBole method that would not be used."""
    for name in (
        ("predict", "full_sort_predict") if issubclass(model_class, ScorerBackedModel) else ()
    ):
        if getattr(model_class, name) is not getattr(ScorerBackedModel, name):
            raise OptionError(
                f"{model_class.__name__}.{name} is not supported: ranking and serving use the"
                " model's vectors. Override compute_vectors."
            )
    for name, reason in _UNSUPPORTED_HOOKS.items():
        if getattr(trainer_class, name) is not getattr(Trainer, name):
            raise OptionError(f"{trainer_class.__name__}.{name} is not supported: {reason}.")


class ScriptAdapter:
    """The state of a trainer that a RecBole script drives. It saves a run directory, not a pickle.

    Args:
        trainer: The `BaseTrainer` that owns this adapter.
        decimal_digits: The script's `metric_decimal_place`.
    """

    def __init__(self, trainer: Trainer, decimal_digits: int) -> None:
        self.trainer, self.decimal_digits = trainer, decimal_digits
        self.valid_data: Any = None  # the loader that `fit` was given
        self._splits: SplitDataset | None = None  # that the model was trained on
        self._untested_run: RunDirectory | None = None  # saved by `fit`, without test metrics yet

    def fit(
        self,
        train_data: Any,
        valid_data: Any,
        verbose: bool,
        saved: bool,
        callback_fn: ValidationCallback | None,
    ) -> tuple[float, Metrics | None]:
        """Implement `BaseTrainer.fit`."""
        trainer, options, started = self.trainer, self.trainer.config.options, time.perf_counter()
        given = extract_splits(train_data, valid_data)
        self._splits = splits = attach_holdout_splits(train_data, given)
        self.valid_data = valid_data
        with (
            nullcontext() if verbose else suppress_info_logs("recbole_kgil"),
            configure_compute(options.threads),
            translate_memory_errors(),
            RunDirectory.create(options) if saved else nullcontext() as directory,
        ):
            if directory:
                save_inputs(directory, options, splits, count_rows(splits))
            trainer.reset_progress(directory)
            trainer.train_on_splits(given, callback_fn)
            if directory:
                self._finish_run(directory, splits, time.perf_counter() - started)
        self._untested_run = directory
        if not trainer.best_valid_result:
            return trainer.best_valid_score, None
        trainer.best_valid_result = self._round_metrics(trainer.best_valid_result)
        trainer.best_valid_score = trainer.best_valid_result[trainer.valid_metric]
        return trainer.best_valid_score, trainer.best_valid_result

    def _finish_run(self, directory: RunDirectory, splits: SplitDataset, seconds: float) -> None:
        trainer, progress = self.trainer, self.trainer.progress
        scorers = trainer.scorer, trainer.build_test_scorer(splits)
        fit = FitResult(*scorers, trainer.best_valid_result, progress.best_epoch, progress.settled)
        finish_run(directory, trainer.config.options, splits, fit, {"train": seconds})
        trainer.saved_model_file = str(directory.path)
        logger.info("Saved the run in %s", directory.path)

    def evaluate(
        self,
        eval_data: Any,
        load_best_model: bool,
        model_file: str | Path | None,
        show_progress: bool,
    ) -> Metrics | None:
        """Implement `BaseTrainer.evaluate`."""
        if not eval_data:
            return None
        if load_best_model and model_file:
            self._load_run(model_file, eval_data)
        if load_best_model and self._splits is None:
            raise OptionError(
                "This trainer has trained no model. Call fit first, name a run in model_file, or"
                " pass load_best_model=False to score the current weights."
            )
        with configure_compute(self.trainer.config.options.threads):
            metrics = self._evaluate_with_scorer(eval_data) if load_best_model else None
            if metrics is None:
                metrics = self._evaluate_with_recbole(eval_data, show_progress)
        return self._round_metrics(metrics)

    def _round_metrics(self, metrics: Metrics) -> Metrics:
        return {name: round(float(value), self.decimal_digits) for name, value in metrics.items()}

    def _load_run(self, path: str | Path, eval_data: Any) -> None:
        run, model = open_run(path), self.trainer.model
        if not matches_loader(run.splits, eval_data):
            raise RunError(
                f"model_file={path} was trained on another split, or numbers its items differently."
                " Take the data from recbole_kgil.load_data_and_model."
            )
        self.trainer.scorer = run.load_validation_scorer()
        load_weights(model, tensors.load_tensors(run.directory.model_path)["weights"])
        if isinstance(model, SupportsAttachedScorer):
            model.attach_scorer(self.trainer.scorer)
        self._splits, self._untested_run = run.splits, None

    def _evaluate_with_scorer(self, eval_data: Any) -> Metrics | None:
        """Return the scorer's metrics, or None where our protocol would differ from RecBole's."""
        if self._splits is None or not isinstance(eval_data, FullSortEvalDataLoader):
            return None
        config, is_test = self.trainer.config, eval_data._sampler.phase != "valid"
        splits = replace(self._splits, test=extract_events(eval_data))
        if not is_test:
            splits = replace(splits, valid=splits.valid[:0])
        if len(splits.valid) and splits.task.predicts_future and not config["fold_in_valid"]:
            return None  # our protocol would use the validation rows as input
        earlier = np.concatenate([splits.train.pair_keys, splits.valid.pair_keys])
        if not splits.repeatable and np.isin(splits.test.pair_keys, earlier).any():
            return None  # RecBole keeps a repeated item in the ranking
        metrics = self.trainer.evaluate_test_split(splits)
        if is_test and self._untested_run:
            self._save_test_metrics(self._untested_run.result_path, metrics, splits)
            self._untested_run = None
        return metrics

    @staticmethod
    def _save_test_metrics(path: Path, metrics: Metrics, splits: SplitDataset) -> None:
        """Add `metrics` to the result, unless the run was moved or has another test split."""
        if path.exists() and (result := Result.load(path)).data == count_rows(splits):
            replace(result, test=metrics).save(path)

    def _evaluate_with_recbole(self, eval_data: Any, show_progress: bool) -> Metrics:
        trainer = self.trainer
        if self._splits is not None:
            train_data = SimpleNamespace(dataset=KGDataset(trainer.config, self._splits))
            trainer.eval_collector.data_collect(train_data)
        with compat.patch_removed_attributes():
            return Trainer.evaluate(trainer, eval_data, False, show_progress=show_progress)
