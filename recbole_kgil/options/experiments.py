"""Options of `tune`, `study`, `table` and `reproduce`, in addition to those of their runs."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any, Literal, Self, TypeVar, get_args

from pydantic import AfterValidator, Field, model_validator

from recbole_kgil.errors import OptionError
from recbole_kgil.options.resolve import validate_options
from recbole_kgil.options.types import ListOption, NestedOption, Options, define_option

StudyKind = Literal[
    "compare", "ablation", "sensitivity", "noise", "cold-start", "kg-value", "backtest"
]
NoiseKind = Literal["tails", "triplets", "interactions"]
BenchmarkName = Literal[
    "lastfm", "yelp2018", "mind", "amazon-book", "ifashion", "mind-ordered", "amazon-book-ordered"
]

MAX_BACKTEST_SHARE = 0.8  # of the log, in all test windows together
_STUDY_KIND_BY_OPTION = {
    "ablate": "ablation",
    "sweep": "sensitivity",
    "noise_kinds": "noise",
    "windows": "backtest",
    "window_share": "backtest",
}


def _check_label(label: str) -> str:
    if not (label[:1].isalnum() and label.isprintable() and len(label) <= 100):
        raise ValueError(
            "a label is one line of at most 100 characters that starts with a letter or a digit"
        )
    return label


Label = Annotated[str, AfterValidator(_check_label)]


class ClusterOptions(Options):
    """Where jobs run, and how many run concurrently."""

    ray_address: str | None = define_option(
        None, "a Ray cluster's HOST:PORT, or auto; local starts a private Ray", min_length=1
    )
    concurrency: int | None = define_option(
        None, "maximum concurrent runs on Ray; null fits the cores, GPUs and memory", ge=1
    )
    gpus_per_run: float = define_option(1.0, "fraction of a GPU for each run on Ray", gt=0, le=1)


class TuneOptions(ClusterOptions):
    """Options of a hyperparameter search."""

    params_file: Path | None = define_option(None, "the search space; null uses the model's own")
    trials: int = define_option(20, "number of configurations to try", ge=1, le=10_000)
    grace_epochs: int | None = define_option(
        None, "epochs before a trial can be pruned; null is three validations", ge=1
    )


class StudyOptions(ClusterOptions):
    """Options of a study."""

    kind: StudyKind = define_option("compare", "the experiment")
    models: ListOption[str] | None = define_option(
        None, "null is KGIL and KGILPlus; compare adds baselines, and backtest uses KGILPlus"
    )
    variants: NestedOption[dict[Label, dict[str, Any]]] | None = define_option(
        None, "additional rows by label, as in {KGIL-BPR: {model: KGIL, loss: bpr}}"
    )
    with_recipe: bool | None = define_option(
        None, "add a row with loss=softmax for each baseline that has it; null: the default models"
    )
    seeds: int | None = define_option(
        None,
        "runs of each setting, counting from `seed`; null is 3, or 1 in backtest",
        ge=1,
        le=1000,
    )
    trials: int = define_option(
        1, "hyperparameter configurations that each model tries on validation", ge=1, le=10_000
    )
    params_files: NestedOption[dict[str, Path]] | None = define_option(
        None, "with trials: search spaces by model or label, as in {MyModel: space.yaml}"
    )
    test_metric: str | None = define_option(
        None, "the metric of the tests, the figure and the verdict; null is valid_metric"
    )
    ablate: ListOption[str] | None = define_option(
        None, "for ablation: OPTION to disable, or OPTION=VALUE; null is the model's components"
    )
    sweep: NestedOption[dict[str, ListOption[Any]]] | None = define_option(
        None, "for sensitivity: values by option, as in {n_layers: [1, 2, 3]}; null is M and lambda"
    )
    noise_kinds: ListOption[NoiseKind] = define_option(
        ["tails", "interactions"], "for noise: tails replaced, false triplets or interactions added"
    )
    rates: ListOption[Annotated[float, Field(gt=0, le=1)]] = define_option(
        [0.05, 0.1, 0.2], "for noise: noise rates, as shares of the true triplets or interactions"
    )
    windows: int = define_option(4, "for backtest: number of consecutive test windows", ge=1, le=60)
    window_share: float | None = define_option(
        None, "for backtest: share of the events in a window; null is min(0.05, 0.5/windows)", gt=0
    )
    cache_dir: Path | None = define_option(
        None, "cache of finished runs; null is in output_dir if given, else in checkpoint_dir"
    )

    @property
    def seed_count(self) -> int:
        return self.seeds or (1 if self.kind == "backtest" else 3)

    @property
    def resolved_window_share(self) -> float:
        return self.window_share or min(0.05, 0.5 / self.windows)

    @model_validator(mode="after")
    def _check_options_take_effect(self) -> Self:
        given = {name for name in type(self).model_fields if not self.has_default(name)}
        for name, kind in _STUDY_KIND_BY_OPTION.items():
            if name in given and self.kind != kind:
                raise ValueError(f"{name} is for the {kind} study, but kind={self.kind}")
        if self.params_files and self.trials == 1:
            raise ValueError("params_files needs a tuning budget, as in trials=10")
        if self.ray_address is None and (inactive := given & {"concurrency", "gpus_per_run"}):
            raise ValueError(f"{min(inactive)} needs Ray: add ray_address=local, or a cluster's")
        if (self.windows + 1) * self.resolved_window_share > MAX_BACKTEST_SHARE:
            raise ValueError(
                f"windows={self.windows} and one validation window, at"
                f" window_share={self.window_share}, exceed {MAX_BACKTEST_SHARE:.0%} of the log"
            )
        return self


class JoinOptions(Options):
    """Options of `table`."""

    metrics: ListOption[str] | None = define_option(
        None, "the columns, as in Recall@20,NDCG@20; by default all that the studies share"
    )


class ReproduceOptions(Options):
    """Options of `reproduce`."""

    output_dir: Path = define_option("table2", "directory of the table and of the finished runs")
    datasets: ListOption[BenchmarkName] = define_option(
        list(get_args(BenchmarkName)), "benchmarks to run; NAME-ordered uses the order of items"
    )
    models: ListOption[str] = define_option(
        ["Pop", "ItemKNN", "LightGCN", "KGIL", "KGILPlus"],
        "models to run; LightGCN has loss=softmax",
    )
    seeds: int = define_option(3, "runs of each model, counting from `seed`", ge=1, le=1000)
    report_only: bool = define_option(False, "train nothing; write the table of the finished runs")


OptionsType = TypeVar("OptionsType", bound=Options)


def pop_options(options_type: type[OptionsType], *layers: dict[str, Any]) -> OptionsType:
    """Remove the fields of `options_type` from `layers`, and validate them. A later layer wins."""
    values = {}
    for layer in layers:
        for name in layer.keys() & options_type.model_fields.keys():
            values[name] = layer.pop(name)
    return validate_options(options_type, values)


def check_test_metric(test_metric: str, metrics: Sequence[str], topk: Sequence[int]) -> str:
    """Return `test_metric` as a result key, or raise `OptionError` if it is not measured."""
    measured = [f"{metric}@{k}" for metric in metrics for k in topk]
    if test_metric.lower() not in map(str.lower, measured):
        raise OptionError(
            f"test_metric={test_metric} is not measured: choose one of {', '.join(measured)},"
            " or add it to metrics and topk."
        )
    return test_metric.lower()
