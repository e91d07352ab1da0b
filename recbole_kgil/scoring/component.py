"""What retrievers and feature extractors share: options, fitting, updating and storage."""

from dataclasses import dataclass
from typing import Any, ClassVar, Protocol, Self, TypeVar

from recbole_kgil.errors import RunError
from recbole_kgil.options.types import Options, define_option
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.stored import stored_as

Settings = dict[str, Any]
Registered = TypeVar("Registered")


class ComponentOptions(Options):
    """A component's hyperparameters, which `channel_options` sets and `tune` can search."""

    candidate_ratio: float = define_option(
        1.0, "candidates that it retrieves, as a multiple of shortlist_size", ge=0, le=16
    )


@dataclass(frozen=True, eq=False)
class Component(Protocol):
    """A stage of the pipeline with tables computed from an interaction log.

    A subclass is a frozen dataclass that adds its tables as fields: arrays, `Csr` matrices and
    plain values. They are stored with the run, and so are the settings.

    Attributes:
        name: The name in options and in stored runs.
        Options: The typed hyperparameters.
        task: "basket" for one that only serves basket completion.
        log: The events and triplets that the tables were computed from.
        embedding: The first-stage model.
        settings: The options' values, and any other constant that is fixed in training.
    """

    name: ClassVar[str]
    Options: ClassVar[type[ComponentOptions]] = ComponentOptions
    task: ClassVar[str | None] = None

    log: InteractionLog
    embedding: VectorRanker
    settings: Settings = stored_as("settings")

    @classmethod
    def get_default_settings(cls) -> Settings:
        """Return the defaults of `Options`."""
        return cls.Options().model_dump()

    @classmethod
    def settings_for(cls, log: InteractionLog, use_kg: bool) -> Settings | None:
        """Return the default settings for `log`, or None if it lacks the data that is needed."""
        return cls.get_default_settings()

    @classmethod
    def is_default_for(cls, log: InteractionLog) -> bool:
        """Return whether it is used, where it applies, without being named in an option."""
        return True

    @classmethod
    def build(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        """Compute the tables from `log`. By default both `fit` and `update` call this."""
        return cls(log, embedding, settings)

    @classmethod
    def fit(cls, log: InteractionLog, embedding: VectorRanker, settings: Settings) -> Self:
        """Create the component in training: once for each fold, and once for the final model."""
        return cls.build(log, embedding, settings)

    def update(self, log: InteractionLog, embedding: VectorRanker) -> Self:
        """Return the component for a later log. Override it to keep what `fit` learned."""
        return self.build(log, embedding, self.settings)

    def profile(self, histories: Histories) -> Any:
        """Compute once what the component's other methods need of a batch of users."""
        return histories


def find_registered(registry: dict[str, Registered], kind: str, name: str) -> Registered:
    """Return the class of a stored stage.

    Raises:
        RunError: No class is registered under `name`.
    """
    if name not in registry:
        raise RunError(f"This run uses the {kind} {name}. Import the module that registers it.")
    return registry[name]
