"""KGIL's training stages, and its alternating optimization (the paper's section 3.4.2)."""

import logging
from typing import Any

import torch
from recbole.config import Config
from recbole.data.interaction import Interaction
from torch import Tensor

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.models.kgil import KGIL
from recbole_kgil.nn.adam import Adam
from recbole_kgil.nn.generators import compute_mask_statistics
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import fold_in_validation
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.training.context import Stage, TrainingContext, build_scorer
from recbole_kgil.training.losses import LossFunction
from recbole_kgil.training.new_items import select_new_item_offset
from recbole_kgil.training.recipe import select_scoring_settings, select_temperature
from recbole_kgil.training.selection import SettingsSearch
from recbole_kgil.training.trainer import BaseTrainer


def apply_new_item_offset(context: TrainingContext) -> Scorer:
    """Return the scorer with the given or the selected `new_item_offset`. This is a stage."""
    scorer, options = context.scorer, context.options
    assert scorer is not None
    offset = options.new_item_offset
    if offset is None and context.valid and not options.include_new_items:
        offset = select_new_item_offset(scorer, context.valid)
        if offset is not None:
            context.progress.settled["new_item_offset"] = offset
    return scorer.with_new_item_offset(offset or 0.0)


class KGILTrainer(BaseTrainer):
    """Minimizes eq. 15 at every step, and maximizes eq. 16 every `generator_interval` steps.

    Args:
        config: The model's config.
        model: A `KGIL`, or an instance of a subclass.
        directory: The run directory for checkpoints and TensorBoard events, if any.

    Raises:
        OptionError: The model needs another trainer, or overrides `calculate_loss`.

    Example:
        >>> trainer = KGILTrainer(config, model)
        >>> best_score, best_metrics = trainer.fit(train, valid)
        >>> trainer.evaluate(test)
    """

    def __init__(self, config: Config, model: KGIL, directory: RunDirectory | None = None) -> None:
        super().__init__(config, model, directory)
        lacks_stages = model.TRAINER_NAME not in (each.__name__ for each in type(self).__mro__)
        if lacks_stages or type(model).calculate_loss is not KGIL.calculate_loss:
            raise model.create_trainer_error()
        self._search: SettingsSearch | None = None
        if model.learns_generators:
            self.optimizers["generators"] = Adam(
                model.generators.parameters(), model.options.generator_learning_rate, maximize=True
            )

    def _build_optimizer(self, **kwargs: Any) -> torch.optim.Optimizer:
        model, options = self.model, self.model.options
        groups: list[dict[str, Any]] = [{"params": [*model.get_model_parameters()]}]
        if options.use_kg and options.relation_learning_rate is not None:
            others = [each for each in model.get_model_parameters() if each is not model.relations]
            relations = {"params": [model.relations], "lr": options.relation_learning_rate}
            groups = [{"params": others}, relations]
        return super()._build_optimizer(**{"params": groups} | kwargs)

    def get_stages(self) -> list[Stage]:
        return [
            select_temperature,
            self.train_epochs,
            select_scoring_settings,
            build_scorer,
            apply_new_item_offset,
        ]

    def train_epochs(self, context: TrainingContext) -> None:
        super().train_epochs(context)
        self._search = None

    def compute_metrics(self, log: InteractionLog, valid: Holdout) -> dict[str, float]:
        """Return the metrics of the current weights, under the current scoring settings."""
        model = self.model.eval()
        if self._search is None or self._search.valid is not valid:
            self._search = SettingsSearch(valid, log, names=())
        settings = model.recipe.settings
        folds_in = log.task.predicts_future and model.has_exact_fold_in
        fold_in = model.build_fold_in() if folds_in and settings.recency_power else None
        vectors = self._search.apply_settings(model.get_vectors(), fold_in, settings)
        return valid.compute_metrics(valid.rank_items_by_vectors(vectors, log))

    def _report_losses(self) -> None:
        super()._report_losses()
        if self.model.learns_generators:
            scores = self.model.triplet_scores[self.model.message_graph.triplet_index]
            self.context.log_values("masks", compute_mask_statistics(scores), logging.DEBUG)

    def build_test_scorer(self, splits: SplitDataset) -> Scorer:
        """Return the scorer for the test split.

        Under a global temporal split, or with `fold_in_valid`, the validation rows are folded in.
        A subclass of KGIL without an exact fold-in is trained again with them instead.
        """
        if not self.model.has_exact_fold_in:
            return super().build_test_scorer(splits)
        uses_valid = splits.task.has_global_cutoff or self.model.options.fold_in_valid
        if uses_valid and len(splits.valid):
            return fold_in_validation(self.scorer, splits)
        return self.scorer

    def update_generators(self) -> Tensor:
        """Take one ascent step of the generators alone, and return eq. 16 before it."""
        objective = self.model.evaluate_generators()
        objective.backward(inputs=[*self.model.generators.parameters()])
        self.optimizers["generators"].step()
        self.optimizers["generators"].zero_grad()
        self.model.refresh_triplet_scores()
        return objective.detach()

    def train_step(
        self, batch: Interaction, losses: LossFunction | None = None
    ) -> dict[str, Tensor]:
        self.model.step_index = self.progress.step
        terms = super().train_step(batch, losses)
        is_due = self.progress.step % self.model.options.generator_interval == 0
        if is_due and self.model.learns_generators:
            terms["generator_variance"] = self.update_generators()
        return terms
