"""The result of a run, and its stored record."""

from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self

from recbole_kgil.store import records


@dataclass(frozen=True)
class Result:
    """What `run` returns and `result.json` holds.

    Attributes:
        model, dataset, seed, protocol: The run's options of these names.
        data: The numbers of `users`, `items`, `triplets` and `train` pairs, and of the `valid` and
            `test` targets that were scored.
        valid, test: Each split's metrics, by names such as `recall@20`.
        best_epoch: The epoch selected on validation.
        settled: The hyperparameters selected on validation.
        seconds: The duration of each stage: `load`, `train`, `evaluate` and `store`.
        peak_memory_mb: The peak resident memory of the process.
        output_dir: The run directory.
        baselines: The test metrics of the simple rules for the run's task.
        repeatable: Whether an item may be recommended to a user who has interacted with it. None
            in a result from before release 0.4.0.
        test_sample: None if all test users were scored. Otherwise the sample's `users`, the split's
            `total_users` and `total_targets`, and each metric's 95% confidence interval under
            `intervals`.

    Example:
        >>> recbole_kgil.run("EASE", "ml-100k").test["recall@20"]
    """

    model: str
    dataset: str
    seed: int
    protocol: str
    data: dict[str, int]
    valid: dict[str, float]
    test: dict[str, float]
    best_epoch: int
    settled: dict[str, float]
    seconds: dict[str, float]
    peak_memory_mb: int
    output_dir: Path
    baselines: dict[str, dict[str, float]] = field(default_factory=dict)
    repeatable: bool | None = None
    test_sample: dict[str, Any] | None = None

    def _encode_record(self) -> dict[str, Any]:
        """Return the stored keys. The attributes are public API, and keep the same names."""
        return {
            "model": self.model,
            "dataset": self.dataset,
            "seed": self.seed,
            "protocol": self.protocol,
            "repeatable": self.repeatable,
            "data": self.data,
            "valid": self.valid,
            "test": self.test,
            "test_sample": self.test_sample,
            "best_epoch": self.best_epoch,
            "settled": self.settled,
            "seconds": self.seconds,
            "peak_memory_mb": self.peak_memory_mb,
            "output_dir": self.output_dir,
            "baselines": self.baselines,
        }

    def to_json(self) -> str:
        """Return the text of result.json."""
        return records.serialize_record(self._encode_record())

    def save(self, path: Path) -> None:
        """Write the result to `path` atomically."""
        records.save_record(path, self._encode_record())

    @classmethod
    def load(cls, path: Path) -> Self:
        """Read a result.json of any format. Raises RunError if it is damaged."""
        return records.load_record(path, cls, output_dir=path.parent)
