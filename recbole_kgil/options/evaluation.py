"""Options of `evaluate --interactions` and of `report`."""

from pathlib import Path
from typing import Literal, Self

from pydantic import model_validator

from recbole_kgil.options.types import Options, define_option

Requirement = Literal["not_worse", "better"]


class FreshEvaluationOptions(Options):
    """Options of an evaluation on rows that the run has not seen."""

    baseline: Path | None = define_option(None, "another run to compare with, paired over users")
    by: str | None = define_option(
        None, "add segments: a user attribute, an item attribute, or activity", min_length=1
    )
    output: Path | None = define_option(
        None, "write each user's metrics to a .csv or .parquet file"
    )
    require: Requirement | None = define_option(
        None,
        "exit with status 1 if the run is significantly worse than the baseline (not_worse), or"
        " is not significantly better (better)",
    )
    test_metric: str | None = define_option(
        None, "the metric that require tests; null is the run's valid_metric"
    )

    @model_validator(mode="after")
    def _check_options_take_effect(self) -> Self:
        if self.require and self.baseline is None:
            raise ValueError(f"require={self.require} needs baseline=OTHER_RUN")
        if self.test_metric and self.require is None:
            raise ValueError(f"test_metric={self.test_metric} has no effect without require")
        return self


class ReportOptions(Options):
    """Options of a run's HTML report."""

    output: Path = define_option("report.html", "the .html file to write")
    k: int = define_option(10, "length of each list", ge=1, le=100)
    sample_users: int = define_option(
        5, "random users whose history and list are shown; 0 shows none", ge=0, le=100
    )
    threads: int | None = define_option(None, "CPU threads; null uses all cores", ge=1, le=1024)

    @model_validator(mode="after")
    def _check_output_suffix(self) -> Self:
        if self.output.suffix.lower() not in (".html", ".htm"):
            raise ValueError(f"output={self.output}: must end in .html")
        return self
