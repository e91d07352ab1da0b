"""Options of training and evaluation that every model has."""

import re
from pathlib import Path
from typing import Any, ClassVar, Literal, NamedTuple

from pydantic import (
    Field,
    PositiveInt,
    ValidationInfo,
    field_validator,
    model_validator,
)

from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.recbole_keys import Metric, normalize_metric_name
from recbole_kgil.options.types import ListOption, NestedOption, Options, define_option

RANKING_OPTIONS = ("metrics", "topk", "fold_in_valid")
MACHINE_OPTIONS = (
    "eval_batch_size",
    "use_gpu",
    "gpu_id",
    "threads",
    "show_progress",
    "step_memory",
)
PATH_OPTIONS = ("data_path", "output_dir", "checkpoint_dir")


class NegativeSampling(Options):
    distribution: Literal["uniform", "popularity"] = "uniform"
    sample_num: int = Field(default=1, ge=1, le=1000)
    alpha: float = Field(default=1.0, ge=0, le=2)

    @model_validator(mode="before")
    @classmethod
    def _drop_dynamic_sampling_keys(cls, raw: Any) -> Any:
        """Accept RecBole's keys, and its null for a model that samples no negatives."""
        if raw is None:
            return {}
        if not isinstance(raw, dict):
            return raw
        if str(raw.get("dynamic", False)).lower() != "false":
            raise ValueError("dynamic sampling is not supported")
        return {key: raw[key] for key in raw if key not in ("dynamic", "candidate_num")}


class GradientClipping(Options):
    max_norm: float = Field(gt=0)
    norm_type: float = Field(2.0, ge=1)


class Sweep(NamedTuple):
    label: str
    values: tuple[float, ...]


class RunOptions(DataOptions):
    """The options of every model. A model's subclass overrides the class variables too."""

    # The default space of `tune`, as in a YAML parameter file. Undeclared options are skipped.
    SEARCH_SPACE: ClassVar[dict[str, Any]] = {
        "learning_rate": {"loguniform": [0.001, 0.03]},
        "reg_weight": {"loguniform": [1e-6, 1]},
    }
    ABLATIONS: ClassVar[dict[str, str]] = {}  # by boolean option: the model's label with it off
    SWEEPS: ClassVar[dict[str, Sweep]] = {}  # by option, for a sensitivity study
    ADDS_INVERSE_TRIPLETS: ClassVar[bool] = False  # so that kg_reverse_r has nothing to add
    BYTES_PER_ITEM_PAIR: ClassVar[int] = 0  # in the model's dense items x items matrices

    model: str = define_option("KGIL", "the model to train")
    output_dir: Path | None = define_option(
        None, "the run directory; null creates one under checkpoint_dir"
    )
    checkpoint_dir: Path = define_option("saved", "parent of the run directories")
    kg_reverse_r: bool = define_option(
        False, "add inverse triplets, unless the model has them anyway"
    )
    epochs: int = define_option(300, "maximum number of passes over the training pairs", ge=1)
    train_batch_size: int | None = define_option(2048, "pairs per step; null uses all pairs", ge=1)
    train_neg_sample_args: NestedOption[NegativeSampling] = define_option(
        NegativeSampling(), "negatives drawn for each pair, with loss: bpr"
    )
    learner: Literal["adam", "adamw", "sgd", "adagrad", "rmsprop"] = define_option(
        "adam", "optimiser"
    )
    learning_rate: float = define_option(0.001, "the optimiser's step size", gt=0)
    weight_decay: float = define_option(0.0, "the optimiser's L2 penalty", ge=0)
    clip_grad_norm: NestedOption[GradientClipping] | None = define_option(
        None, "gradient clipping, as in {max_norm: 5}"
    )
    eval_step: int = define_option(1, "epochs between validations; 0 keeps the last epoch", ge=0)
    stopping_step: int = define_option(
        10, "early stopping: validations without improvement that are tolerated", ge=0
    )
    valid_metric: str | None = define_option(
        None, "selects the epoch; null is the first metric at the largest cut-off"
    )
    metrics: ListOption[Metric] = define_option(["Recall", "NDCG"], "RecBole's ranking metrics")
    topk: ListOption[PositiveInt] = define_option([10, 20], "cut-offs of the metrics")
    fold_in_valid: bool = define_option(
        False, "after selection, give the model the validation rows before the test"
    )
    eval_batch_size: int = define_option(2**22, "user-item scores per batch when ranking", ge=1)
    use_gpu: bool = define_option(True, "use CUDA if it is available")
    gpu_id: int = define_option(0, "index among the visible GPUs", ge=0)
    threads: int | None = define_option(
        None, "CPU threads; null uses the available cores", ge=1, le=1024
    )
    show_progress: bool = define_option(True, "print progress to standard error")

    @property
    def selection_metric(self) -> str:
        """The result key of the metric that selects the epoch and the hyperparameters."""
        return (self.valid_metric or f"{self.metrics[0]}@{max(self.topk)}").lower()

    @property
    def needs_kg(self) -> bool:
        return False

    def dump_settings(self, *excluded: str) -> dict[str, Any]:
        """Return the options as JSON values, without output_dir and the names in `excluded`."""
        return self.model_dump(mode="json", exclude={"output_dir", *excluded})

    def find_inactive_options(self) -> dict[str, str]:
        """Return each option that has no effect, mapped to the option whose value disables it."""
        return {"protocol": "repeatable"} if self.repeatable else {}

    @model_validator(mode="before")
    @classmethod
    def _parse_recbole_gpu_id(cls, raw: Any) -> Any:
        """Accept RecBole's comma-separated gpu_id: use its first GPU, or the CPU if it is empty."""
        if not isinstance(raw, dict) or not isinstance(raw.get("gpu_id", 0), str | None):
            return raw
        first = (raw["gpu_id"] or "").split(",")[0].strip()
        return raw | ({"gpu_id": first} if first else {"gpu_id": 0, "use_gpu": False})

    @field_validator("valid_metric")
    @classmethod
    def _check_valid_metric(cls, text: str | None) -> str | None:
        if text is not None:
            name, _, k = text.partition("@")
            normalize_metric_name(name)
            if not re.fullmatch(r"[1-9]\d{0,8}", k):
                raise ValueError("must be a metric and a cut-off, as in NDCG@10")
        return text

    @field_validator("metrics", "topk")
    @classmethod
    def _include_valid_metric(cls, values: list[Any], info: ValidationInfo) -> list[Any]:
        """Append valid_metric's name to metrics, and its cut-off to topk, if they are absent."""
        if not info.data.get("valid_metric"):
            return values
        name, _, k = info.data["valid_metric"].partition("@")
        required = normalize_metric_name(name) if info.field_name == "metrics" else int(k)
        return values if required in values else [*values, required]
