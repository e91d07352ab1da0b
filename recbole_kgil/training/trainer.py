"""The epoch loop that every model shares, behind RecBole's `Trainer` interface."""

import logging
import time
from collections.abc import Callable, Iterable, Iterator
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from recbole.config import Config
from recbole.data.interaction import Interaction
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.trainer import Trainer
from torch import Tensor
from torch.utils.tensorboard import SummaryWriter

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.errors import OptionError, TrainingError
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.logs import log_stage
from recbole_kgil.models.building import build_model, convert_to_tensors, load_weights
from recbole_kgil.models.protocols import SupportsAttachedScorer
from recbole_kgil.models.scorers import build_model_scorer
from recbole_kgil.models.vectors import VectorRecommender
from recbole_kgil.nn.adam import Adam
from recbole_kgil.options.kgil import RecipeOptions
from recbole_kgil.recbole import compat
from recbole_kgil.recbole.config import KGILConfig, to_kgil_config
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import build_training_log
from recbole_kgil.store import tensors
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.training.averaging import update_average, use_averaged_weights
from recbole_kgil.training.context import (
    Stage,
    TrainingContext,
    TrainingProgress,
    ValidationCallback,
    build_scorer,
    format_values,
)
from recbole_kgil.training.losses import LossFunction, LossHistory, name_loss_terms
from recbole_kgil.training.sampling import build_training_loader
from recbole_kgil.training.script_adapter import ScriptAdapter, reject_unsupported_hooks

MAX_EPOCH_VALIDATION_USERS = 1 << 13  # sampled to select the epoch
CHECKPOINT_INTERVAL_SECONDS = 15.0  # of work that an interruption may cost

Phase = tuple[Iterable[Interaction], LossFunction]
Metrics = dict[str, float]

logger = logging.getLogger(__name__)


class BaseTrainer(Trainer):
    """Runs the stages that `get_stages` lists, and calls RecBole's hooks in the epoch loop.

    Epochs count from 1. Each is seeded from the run's seed and its own number, so a resumed run
    repeats an uninterrupted one without storing any random state.

    Args:
        config: RecBole's config or a `KGILConfig`. `self.config` is always the latter.
        model: The model to train.
        directory: The run directory for checkpoints and TensorBoard events, if any.
    """

    scorer: Scorer
    context: TrainingContext  # from the start of training
    best_valid_score: float
    best_valid_result: Metrics

    def __init__(
        self, config: Config, model: AbstractRecommender, directory: RunDirectory | None = None
    ) -> None:
        reject_unsupported_hooks(type(self), type(model))
        own_config = to_kgil_config(config, type(model))
        own_config["checkpoint_dir"] = "."  # RecBole creates it, whether or not a run is saved
        with compat.disable_tensorboard():
            super().__init__(own_config, model)
        self.optimizers = {"model": self.optimizer}
        self._script = ScriptAdapter(self, config["metric_decimal_place"])
        self.reset_progress(directory)

    def reset_progress(self, directory: RunDirectory | None) -> None:
        """Count epochs from the start, and write checkpoints to `directory`."""
        self.directory, self.progress = directory, TrainingProgress()
        self.tensorboard = SummaryWriter(str(directory.path / "tensorboard")) if directory else None
        self.best_weights: dict[str, Tensor] = {}
        self.earlier_seconds = 0.0
        self._losses = LossHistory(self.device)
        self._epoch_holdout: Holdout | None = None  # set while an epoch is validated

    def fit(
        self,
        train_data: Any,
        valid_data: Any = None,
        verbose: bool = True,
        saved: bool = True,
        show_progress: bool = False,
        callback_fn: ValidationCallback | None = None,
    ) -> tuple[float, Metrics | None]:
        """Train on RecBole's loaders, and leave the best weights in the model.

        Args:
            train_data: The training loader. Its pairs are used, in this trainer's own batches.
            valid_data: Selects the epoch and hyperparameters. Without it the last epoch is kept.
            verbose: Log each validation.
            saved: Write a run directory, which `saved_model_file` then names.
            show_progress: Show progress bars on a terminal.
            callback_fn: Called with the epoch and its score after each validation.

        Returns:
            The best validation score, and all validation metrics of that model.
        """
        self.config["show_progress"] = show_progress
        return self._script.fit(train_data, valid_data, verbose, saved, callback_fn)

    def evaluate(
        self,
        eval_data: Any,
        load_best_model: bool = True,
        model_file: str | Path | None = None,
        show_progress: bool = False,
    ) -> Metrics | None:
        """Return the metrics of one of RecBole's evaluation loaders, by RecBole's protocol.

        Args:
            eval_data: The validation or the test loader.
            load_best_model: Score what `fit` selected, or `model_file`; else the current weights.
            model_file: A run directory that was trained on the same split.
            show_progress: Show a progress bar where RecBole does the ranking.

        Raises:
            OptionError: `load_best_model` is set, and there is no trained model.
            RunError: `model_file` is not a run of this split.
        """
        if self._epoch_holdout and eval_data in (self._epoch_holdout, self._script.valid_data):
            return self.compute_metrics(self.context.log, self._epoch_holdout)
        return self._script.evaluate(eval_data, load_best_model, model_file, show_progress)

    def resume_checkpoint(self, resume_file: str | Path) -> None:
        """Raise `OptionError`: runs are resumed by `recbole_kgil.resume`."""
        raise OptionError(
            f"resume_checkpoint is not supported. Call recbole_kgil.resume({str(resume_file)!r})."
        )

    def get_stages(self) -> list[Stage]:
        """Return the stages of training, in order. At least one returns a scorer."""
        return [self.train_epochs, build_scorer]

    def train_on_splits(
        self,
        splits: SplitDataset,
        on_validation: ValidationCallback | None = None,
        dataset: KGDataset | None = None,
    ) -> Scorer:
        """Run all stages, set `best_valid_score` and `best_valid_result`, and return the scorer.

        Args:
            splits: The data. Its test split is not read.
            on_validation: Called with the epoch and its score after each validation.
            dataset: RecBole's view of `splits`, if the caller has built it already.
        """
        config, options, self._started = self.config, self.config.options, time.perf_counter()
        valid = Holdout(config, splits, "valid")
        with (
            self.tensorboard or nullcontext(),
            compat.seed_generators(options.seed),
            compat.patch_removed_attributes(),
        ):
            log = build_training_log(splits, splits.repeatable, options.threads)
            loader = build_training_loader(config, dataset or KGDataset(config, splits))
            if self.directory and self.directory.checkpoint_path.exists():
                self._load_progress(self.directory)
            self.context = TrainingContext(
                config,
                self.model,
                log,
                loader,
                valid or None,
                on_validation,
                self.progress,
                self.tensorboard,
            )
            for stage in self.get_stages():
                with log_stage(getattr(stage, "__name__", "stage")):
                    if (scorer := stage(self.context)) is not None:
                        self.scorer, self.context = scorer, replace(self.context, scorer=scorer)
        if self.directory:
            tensors.save_tensors(self.directory.model_path, {"weights": self.model.state_dict()})
        if isinstance(self.model, SupportsAttachedScorer):
            self.model.attach_scorer(self.scorer)
        self._validate_scorer(valid)
        return self.scorer

    def _validate_scorer(self, valid: Holdout) -> None:
        valid = valid.select_reported_users()
        self.validation_target_count = valid.target_count
        with log_stage("Validating the scorer"):
            self.best_valid_result = valid.evaluate_scorer(self.scorer)
        if self.best_valid_result:
            self.best_valid_score = self.best_valid_result[self.valid_metric]
            metrics = format_values(self.best_valid_result)
            logger.info("Best epoch %d: %s", self.progress.best_epoch, metrics)

    def build_test_scorer(self, splits: SplitDataset) -> Scorer:
        """Return the scorer for the test split.

        Under a global temporal split, or with `fold_in_valid`, the model is trained again with the
        validation rows, for the selected number of epochs and with the selected hyperparameters.
        """
        uses_valid = splits.task.has_global_cutoff or self.config["fold_in_valid"]
        if not uses_valid or not len(splits.valid):
            return self.scorer
        logger.info("Training again, with the validation rows")
        selected = self.progress.settled | {"epochs": self.progress.best_epoch}
        config = KGILConfig(self.config.options.model_copy(update=selected))
        dataset = KGDataset(config, splits.merge_valid_into_train())
        trainer = type(self)(config, build_model(config, dataset))
        return trainer.train_on_splits(dataset.splits, None, dataset)

    def evaluate_test_split(self, splits: SplitDataset) -> Metrics:
        """Return the metrics of `splits.test`, with the items of the earlier splits excluded."""
        return Holdout(self.config, splits, "test").evaluate_scorer(self.build_test_scorer(splits))

    def train_epochs(self, context: TrainingContext) -> None:
        """Train until early stopping, and keep the best weights or, without validation, the last.

        Raises:
            TrainingError: A loss is not finite.
        """
        try:
            self._run_epochs(context)
        except KeyboardInterrupt:
            self._save_best_weights()
            raise
        except (RuntimeError, IndexError):
            self._report_losses()  # non-finite weights can fail in a later step's sampling
            raise
        if not self.best_weights:
            with use_averaged_weights(self.optimizer):
                self._record_best_weights()
        for optimizer in self.optimizers.values():
            optimizer.state.clear()  # frees twice the size of the weights
        load_weights(self.model, self.best_weights)

    def _run_epochs(self, context: TrainingContext) -> None:
        progress, saved_at, valid = self.progress, self._started, None
        if context.valid and self.eval_step > 0:
            valid = context.valid.sample_users(MAX_EPOCH_VALIDATION_USERS)
        epochs = range(progress.epoch + 1, self.epochs + 1)
        style = {"initial": progress.epoch, "total": self.epochs}
        with context.create_progress_bar(epochs, "epoch", **style) as bar:
            for epoch in bar:
                if progress.validations_without_improvement > self.stopping_step:
                    break
                progress.epoch = epoch
                context.seed_epoch(epoch)
                losses = self._train_epoch(context.loader, epoch, show_progress=not bar.disable)
                self._losses.replace_means(epoch, losses)
                if valid and (epoch % self.eval_step == 0 or epoch == self.epochs):
                    self._report_losses()
                    metrics = self._validate_epoch(context.log, valid)
                    context.log_values(
                        "valid", metrics, logging.INFO if bar.disable else logging.DEBUG
                    )
                    bar.set_postfix({f"valid {self.valid_metric}": metrics[self.valid_metric]})
                    if context.on_validation:
                        context.on_validation(epoch, metrics[self.valid_metric])
                if (now := time.perf_counter()) - saved_at >= CHECKPOINT_INTERVAL_SECONDS:
                    progress.seconds, saved_at = self.earlier_seconds + now - self._started, now
                    self._report_losses()
                    self._save_progress()
        self._report_losses()

    def iterate_phases(self, train_data: Any, epoch: int) -> Iterator[Phase]:
        """Yield the phases of `epoch`: batches, each with the function that returns its losses."""
        return self.model.iterate_phases(train_data)

    def _train_epoch(
        self,
        train_data: Any,
        epoch_idx: int,
        loss_func: Callable[[Interaction], Any] | None = None,
        show_progress: bool = False,
    ) -> tuple[Tensor, ...]:
        """Train for one epoch, and return the mean of each loss term, on the device."""
        self.model.train()
        phases: Iterable[Phase] = self.iterate_phases(train_data, epoch_idx)
        if loss_func:
            phases = [(train_data, name_loss_terms("loss", loss_func))]
        for batches, losses in phases:
            for batch in self.context.track_progress(batches, "step"):
                self._losses.add_step(epoch_idx, self.train_step(batch, losses))
        return tuple(self._losses.compute_means(epoch_idx).values())

    def train_step(
        self, batch: Interaction, losses: LossFunction | None = None
    ) -> dict[str, Tensor]:
        """Update the weights once, and return the loss terms without reading the device."""
        terms = (losses or self.model.named_losses)(batch.to(self.device))
        torch.stack([*terms.values()]).sum().backward()
        if self.clip_grad_norm:
            torch.nn.utils.clip_grad_norm_(self.model.parameters(), **self.clip_grad_norm)
        self.optimizer.step()
        self.optimizer.zero_grad()
        self.progress.step += 1
        options = self.config.options
        has_average = isinstance(options, RecipeOptions) and options.averaging
        if has_average and isinstance(self.optimizer, torch.optim.Adam):
            update_average(self.optimizer, options.averaging, self.progress.step)
        return {name: term.detach() for name, term in terms.items()}

    def _build_optimizer(self, **kwargs: Any) -> torch.optim.Optimizer:
        options = self.config.options
        settings = options.model_dump(include={"learner", "learning_rate", "weight_decay"}) | kwargs
        optimizer: torch.optim.Optimizer
        if settings["learner"].lower() == "adam":
            parameters = kwargs.get("params") or self.model.parameters()
            optimizer = Adam(
                parameters, settings["learning_rate"], weight_decay=settings["weight_decay"]
            )
        else:
            optimizer = super()._build_optimizer(**kwargs)
        if isinstance(options, RecipeOptions) and isinstance(optimizer, torch.optim.Adam):
            for group in optimizer.param_groups:
                group["betas"] = options.momentum, group["betas"][1]
        return optimizer

    def _check_nan(self, loss: Tensor) -> None:
        if not loss.isfinite():
            raise TrainingError(f"The loss became {float(loss)}. Try a lower learning_rate.")

    def _report_losses(self) -> None:
        """Read the losses of the epochs since the last call, then check and log them."""
        for epoch, terms in self._losses.pop_epochs().items():
            for name, term in terms.items():
                try:
                    self._check_nan(term)
                except TrainingError:
                    raise TrainingError(
                        f"The {name} loss became {float(term)} in epoch {epoch}."
                        " Try a lower learning_rate."
                    ) from None
            values = {name: float(term) for name, term in terms.items()}
            self.train_loss_dict[epoch] = sum(values.values())
            self.context.log_values("loss", values, logging.DEBUG, epoch)

    def compute_metrics(self, log: InteractionLog, valid: Holdout) -> Metrics:
        """Return the metrics of the current weights on `valid`, given the training `log`."""
        if isinstance(self.model, VectorRecommender):
            vectors = self.model.eval().get_ranking_vectors(log)
            return valid.compute_metrics(valid.rank_items_by_vectors(vectors, log))
        scorer = build_model_scorer(self.model, self.config.options, log, attention=False)
        return valid.evaluate_scorer(scorer)

    def _valid_epoch(self, valid_data: Any, show_progress: bool = False) -> tuple[float, Metrics]:
        """Return the score that early stopping compares, and all metrics."""
        metrics = (
            self.evaluate(valid_data, load_best_model=False, show_progress=show_progress) or {}
        )
        return metrics[self.valid_metric], metrics

    def _validate_epoch(self, log: InteractionLog, valid: Holdout) -> Metrics:
        progress, self._epoch_holdout = self.progress, valid
        with use_averaged_weights(self.optimizer):
            try:
                score, metrics = self._valid_epoch(self._script.valid_data or valid)
            finally:
                self._epoch_holdout = None
            progress.validations_without_improvement += 1
            if (signed := score if self.valid_metric_bigger else -score) > progress.best_score:
                progress.best_score = float(signed)
                self._record_best_weights()
        return {**metrics, self.valid_metric: float(score)}

    def _record_best_weights(self) -> None:
        progress = self.progress
        progress.best_epoch, progress.validations_without_improvement = progress.epoch, 0
        self.best_weights = {name: each.clone() for name, each in self.model.state_dict().items()}
        if self.directory:
            self._save_checkpoint(progress.epoch)

    def _save_checkpoint(self, epoch: int, verbose: bool = True, **kwargs: Any) -> None:
        """Called at each new best. The first is written at once, later ones with the progress."""
        if kwargs:
            raise OptionError(f"_save_checkpoint does not support {', '.join(kwargs)}.")
        if self.directory and not self.directory.model_path.exists():
            self._save_best_weights()

    def _save_best_weights(self) -> None:
        if self.best_weights and self.directory:
            tensors.save_tensors(self.directory.model_path, {"weights": self.best_weights})

    def _save_progress(self) -> None:
        if self.directory:
            state = {
                "progress": self.progress.to_state(),
                "weights": self.model.state_dict(),
                "best_weights": self.best_weights,
                "optimizers": {name: each.state_dict() for name, each in self.optimizers.items()},
            }
            tensors.save_tensors(self.directory.checkpoint_path, state)
            self._save_best_weights()

    def _load_progress(self, directory: RunDirectory) -> None:
        state = convert_to_tensors(tensors.load_tensors(directory.checkpoint_path))
        load_weights(self.model, state.get("weights", {}))
        self.progress = TrainingProgress.from_state(state["progress"])
        self.best_weights, self.earlier_seconds = state["best_weights"], self.progress.seconds
        for name, stored in state["optimizers"].items():
            stored["state"] = {int(index): values for index, values in stored["state"].items()}
            self.optimizers[name].load_state_dict(stored)
        logger.info("Continuing after epoch %d", self.progress.epoch)
