"""The inputs and the state that the stages of training share."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator, Sized
from dataclasses import dataclass, field
from typing import Any, Self, TypeVar

import numpy as np
from recbole.data.dataloader import AbstractDataLoader
from recbole.model.abstract_recommender import AbstractRecommender
from recbole.utils import init_seed
from torch.utils.tensorboard import SummaryWriter
from tqdm import tqdm

from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.logs import track_progress
from recbole_kgil.models.scorers import build_model_scorer
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.scorer import Scorer

Step = TypeVar("Step")
ValidationCallback = Callable[[int, float], None]

logger = logging.getLogger(__name__)


@dataclass
class TrainingProgress:
    """The state that resuming needs, besides the weights and the optimizers."""

    epoch: int = 0
    step: int = 0
    best_epoch: int = 0
    best_score: float = -math.inf  # negated for a metric where lower is better
    validations_without_improvement: int = 0
    seconds: float = 0.0
    settled: dict[str, float] = field(default_factory=dict)  # as in `Result.settled`

    def to_state(self) -> dict[str, Any]:
        """Return the values under their stored keys."""
        return {key: getattr(self, name) for key, name in _FIELD_BY_STORED_KEY.items()}

    @classmethod
    def from_state(cls, state: dict[str, Any]) -> Self:
        """Return the progress that `to_state` stored."""
        return cls(**{_FIELD_BY_STORED_KEY[key]: value for key, value in state.items()})


_FIELD_BY_STORED_KEY = {
    "epoch": "epoch",
    "step": "step",
    "best_epoch": "best_epoch",
    "best_score": "best_score",
    "misses": "validations_without_improvement",
    "seconds": "seconds",
    "settled": "settled",
}


def format_values(values: dict[str, float]) -> str:
    """Return named values as one line of the log."""
    return ", ".join(f"{name} {value:.4g}" for name, value in values.items())


@dataclass(frozen=True)
class TrainingContext:
    """The argument of every training stage. It holds no test row.

    Attributes:
        config: The run's config.
        model: The model that is trained.
        log: The training interactions.
        loader: Their batches.
        valid: The validation split, or None if it has no user.
        on_validation: Called with the epoch and its score after each validation.
        progress: Mutable state, including the hyperparameters that stages select.
        tensorboard: The writer in the run directory, if there is one.
        scorer: The scorer that the latest stage returned.
    """

    config: KGILConfig
    model: AbstractRecommender
    log: InteractionLog
    loader: Any
    valid: Holdout | None
    on_validation: ValidationCallback | None
    progress: TrainingProgress
    tensorboard: SummaryWriter | None = None
    scorer: Scorer | None = None

    @property
    def options(self) -> Any:
        """The run's typed options."""
        return self.config.options

    def seed_epoch(self, epoch: int) -> None:
        """Seed the global generators and the loader's, from the run's seed and `epoch`."""
        seed = int(np.random.SeedSequence([self.config["seed"], epoch]).generate_state(1)[0])
        init_seed(seed, reproducibility=True)  # the trainer restores the caller's state afterwards
        for loader in self.loader, *vars(self.loader).values():
            if isinstance(loader, AbstractDataLoader):  # these shuffle with their own generator
                loader.generator.manual_seed(seed)

    def log_values(
        self, section: str, values: dict[str, float], level: int, epoch: int | None = None
    ) -> None:
        """Write named values to the log and to TensorBoard, by default for the current epoch."""
        epoch = epoch or self.progress.epoch
        logger.log(level, "epoch %d %s: %s", epoch, section, format_values(values))
        if self.tensorboard is not None:
            for name, value in values.items():
                self.tensorboard.add_scalar(f"{section}/{name}", value, epoch)

    def create_progress_bar(self, steps: Iterable[Any], unit: str, **style: Any) -> tqdm:
        """Return a progress bar that shows if `show_progress` is set and stderr is a terminal."""
        return tqdm(
            steps, unit=unit, disable=None if self.config["show_progress"] else True, **style
        )

    def track_progress(self, steps: Iterable[Step], unit: str) -> Iterator[Step]:
        """Iterate over `steps`, reporting progress on the terminal and in the log file."""
        bar = self.create_progress_bar(steps, unit, leave=False, delay=2)
        return track_progress(bar, unit, len(steps)) if isinstance(steps, Sized) else iter(bar)


Stage = Callable[[TrainingContext], Scorer | None]


def build_scorer(context: TrainingContext) -> Scorer:
    """Return the scorer of the model's current weights. This is a training stage."""
    return build_model_scorer(context.model, context.options, context.log)
