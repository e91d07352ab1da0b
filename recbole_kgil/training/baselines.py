"""Training of the baselines and of users' RecBole models, on the schedule that RecBole has."""

import logging
from collections.abc import Iterator
from typing import Any

from recbole.data.dataloader import KnowledgeBasedDataLoader
from recbole.utils import KGDataLoaderState, ModelType

from recbole_kgil.evaluation.rules import MAX_SELECTION_USERS
from recbole_kgil.models.baselines.closed_form import ClosedFormModel
from recbole_kgil.models.protocols import SupportsPhases
from recbole_kgil.recbole import compat
from recbole_kgil.scoring.protocols import Ranker
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.training.context import Stage, TrainingContext, build_scorer
from recbole_kgil.training.losses import name_loss_terms
from recbole_kgil.training.recipe import select_scoring_settings, select_temperature
from recbole_kgil.training.trainer import BaseTrainer, Phase

logger = logging.getLogger(__name__)


def select_closed_form_hyperparameters(context: TrainingContext) -> None:
    """Select, on validation, the options of a model without epochs that were left null."""
    context.progress.best_epoch = 1
    if not context.valid:
        return
    valid = context.valid.sample_users(MAX_SELECTION_USERS)

    def evaluate_ranker(ranker: Ranker) -> float:
        return valid.get_signed_metric(valid.evaluate_scorer(Scorer("", context.log, ranker, 0)))

    context.progress.settled = context.model.select_hyperparameters(context.log, evaluate_ranker)
    for name, value in context.progress.settled.items():
        logger.info("Validation chose %s %g", name, value)
    if context.on_validation:
        metrics = context.valid.evaluate_scorer(build_scorer(context))
        context.on_validation(1, metrics[context.options.selection_metric])


class BaselineTrainer(BaseTrainer):
    """The trainer of every model that is not KGIL or a subclass of it."""

    def get_stages(self) -> list[Stage]:
        if isinstance(self.model, ClosedFormModel):
            return [select_closed_form_hyperparameters, build_scorer]
        return [select_temperature, self.train_epochs, select_scoring_settings, build_scorer]

    def train_epochs(self, context: TrainingContext) -> None:
        if self.model.type == ModelType.TRADITIONAL:  # its constructor has fitted it
            self.epochs = 1
        with compat.use_deterministic_algorithms():
            super().train_epochs(context)

    def iterate_phases(self, train_data: Any, epoch: int) -> Iterator[Phase]:
        """Yield the model's own phases, or those of RecBole's trainer for it."""
        model, config = self.model, self.config
        if isinstance(model, SupportsPhases):
            yield from model.iterate_phases(train_data)
        elif model.type == ModelType.TRADITIONAL:
            return
        elif not isinstance(train_data, KnowledgeBasedDataLoader):
            yield train_data, name_loss_terms("loss", model.calculate_loss)
        elif interval := config["kge_interval"]:
            yield train_data.general_dataloader, name_loss_terms("ranking", model.calculate_rs_loss)
            if (epoch - 1) % interval == 0:
                yield train_data.kg_dataloader, name_loss_terms("kg", model.calculate_kg_loss)
        elif config["train_rec_step"] and config["train_kg_step"]:
            cycle = config["train_rec_step"] + config["train_kg_step"]
            if (epoch - 1) % cycle < config["train_rec_step"]:
                ranking_loss = name_loss_terms("ranking", model.calculate_loss)
                yield train_data.general_dataloader, ranking_loss
            else:
                yield train_data.kg_dataloader, name_loss_terms("kg", model.calculate_kg_loss)
        else:
            train_data.set_mode(KGDataLoaderState.RSKG)
            yield train_data, name_loss_terms("loss", model.calculate_loss)
