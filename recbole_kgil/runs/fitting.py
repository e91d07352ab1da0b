"""Training of one model, from options and split data to scorers. No test row is read."""

from collections.abc import Callable

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.models.building import build_model, translate_recbole_errors
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.registry import get_trainer_class
from recbole_kgil.resources import configure_compute
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.store.finishing import FitResult


def fit_model(
    config: KGILConfig,
    splits: SplitDataset,
    directory: RunDirectory | None = None,
    on_validation: Callable[[int, float], None] | None = None,
) -> FitResult:
    """Train the model that `config` names.

    Args:
        config: The run's options.
        splits: The split data.
        directory: Where the checkpoint and weights are written. An existing checkpoint is resumed.
        on_validation: Called with the epoch and its score after each validation.

    Returns:
        The scorers, and what validation selected.

    Raises:
        TrainingError: A loss or a score is not finite.
    """
    with configure_compute(config.options.threads), translate_recbole_errors(config):
        dataset = KGDataset(config, splits)
        trainer_class = get_trainer_class(config.options.model)
        trainer = trainer_class(config, build_model(config, dataset))
        trainer.reset_progress(directory)
        scorer = trainer.train_on_splits(splits, on_validation, dataset)
        return FitResult(
            validation_scorer=scorer,
            test_scorer=trainer.build_test_scorer(splits) if len(splits.test) else scorer,
            validation_metrics=trainer.best_valid_result,
            best_epoch=trainer.progress.best_epoch,
            selected_hyperparameters=trainer.progress.settled,
            seconds_before_resume=trainer.earlier_seconds,
            validation_target_count=trainer.validation_target_count,
        )
