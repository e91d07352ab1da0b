"""The state of a hyperparameter search, and the file from which it resumes."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from typing_extensions import TypedDict

from recbole_kgil.experiments.tune.space import Axis, AxisKind, Space
from recbole_kgil.store import records
from recbole_kgil.store.migration import migrate_settings
from recbole_kgil.store.result import Result

JOURNAL_FILE = "search.json"
BEST_RUN_DIRECTORY = "best"

TrialStatus = Literal["finished", "pruned", "failed"]


@dataclass(frozen=True)
class Trial:
    """One hyperparameter configuration of a search, and its validation score.

    Attributes:
        params: The options that it overrides. Empty for the base configuration.
        status: `finished`, `pruned` or `failed`.
        score: The final validation score, or a pruned trial's best. None if it failed.
        curve: The epoch of each validation, and the best score up to that epoch.
        seconds: Its wall-clock duration.
        threads: Its number of CPU threads.
        error: The cause of the failure, or an empty string.

    Example:
        >>> [(trial.params, trial.score) for trial in search.trials if trial.status == "finished"]
    """

    params: dict[str, Any]
    status: TrialStatus
    score: float | None
    curve: list[tuple[int, float]]
    seconds: float
    threads: int
    error: str = ""


@dataclass(frozen=True)
class Search:
    """The result of `tune`.

    Attributes:
        params: The hyperparameters with the best validation score. Empty if the base
            configuration was best.
        result: The result of the best configuration's run, the only one that was tested.
        trials: Every trial, in order of completion.
        output_dir: The search directory. The best run is its subdirectory `best`.

    Example:
        >>> search = recbole_kgil.tune("EASE", "lastfm-2k", trials=5)
        >>> search.params, search.result.test["recall@20"]
    """

    params: dict[str, Any]
    result: Result
    trials: list[Trial]
    output_dir: Path


def select_best_trial(trials: Sequence[Trial], maximize: bool) -> Trial | None:
    """Return the best finished trial, else the best pruned one; None if all failed.

    Only a finished trial has run the stages after the last epoch. A tie goes to the earlier trial.
    """
    finished = [trial for trial in trials if trial.status == "finished"]
    pruned = [trial for trial in trials if trial.status == "pruned"]
    sign = 1 if maximize else -1
    return max(finished or pruned, key=lambda trial: sign * (trial.score or 0), default=None)


class _TrialRecord(TypedDict):
    params: dict[str, Any]
    status: TrialStatus
    score: float | None
    curve: list[tuple[int, float]]
    seconds: float
    threads: int
    error: str


class _JournalRecord(TypedDict):
    """The schema of search.json. Its keys are the same in every format."""

    settings: dict[str, Any]
    data: str
    space: dict[str, tuple[AxisKind, list[Any], bool]]
    tries_given: bool
    budget: int
    grace_epochs: int
    trials: list[_TrialRecord]


def _encode_trial(trial: Trial) -> _TrialRecord:
    return {
        "params": trial.params,
        "status": trial.status,
        "score": trial.score,
        "curve": trial.curve,
        "seconds": trial.seconds,
        "threads": trial.threads,
        "error": trial.error,
    }


def _decode_trial(record: _TrialRecord) -> Trial:
    return Trial(
        params=record["params"],
        status=record["status"],
        score=record["score"],
        curve=record["curve"],
        seconds=record["seconds"],
        threads=record["threads"],
        error=record["error"],
    )


@dataclass
class Journal:
    """A search's configuration and its completed trials."""

    settings: dict[str, Any]  # the options that all trials share
    data_digest: str  # empty until the data is loaded
    space: Space
    includes_base: bool  # whether the first trial is `settings` unchanged
    budget: int
    grace_epochs: int
    trials: list[Trial] = field(default_factory=list)

    def save_to(self, directory: Path) -> None:
        """Write search.json atomically in `directory`."""
        record: _JournalRecord = {
            "settings": self.settings,
            "data": self.data_digest,
            "space": {name: (a.kind, a.values, a.is_integer) for name, a in self.space.items()},
            "tries_given": self.includes_base,
            "budget": self.budget,
            "grace_epochs": self.grace_epochs,
            "trials": [_encode_trial(trial) for trial in self.trials],
        }
        records.save_record(directory / JOURNAL_FILE, dict(record))

    @classmethod
    def load_from(cls, directory: Path) -> "Journal":
        """Read search.json of any format from `directory`.

        Raises:
            RunError: The file is damaged, or of a newer format.
        """
        path = directory / JOURNAL_FILE
        record = records.load_record(path, _JournalRecord)
        stored = record["settings"]
        settings = migrate_settings(stored, records.read_format_version(path))
        # An option that the migration removes or changes is no longer searched.
        dropped = {name for name, value in stored.items() if settings.get(name, ...) != value}
        for trial in record["trials"]:
            trial["params"] = {k: v for k, v in trial["params"].items() if k not in dropped}
        return cls(
            settings=settings,
            data_digest=record["data"],
            space={
                name: Axis(*axis) for name, axis in record["space"].items() if name not in dropped
            },
            includes_base=record["tries_given"],
            budget=record["budget"],
            grace_epochs=record["grace_epochs"],
            trials=[_decode_trial(trial) for trial in record["trials"]],
        )
