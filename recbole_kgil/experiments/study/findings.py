"""The result of a study, and its one-sentence verdict."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:  # the package exports Study without importing pandas or PyTorch
    import pandas as pd

    from recbole_kgil.experiments.study.published import PublishedScores

# Values of the `part` and `setting` columns of a backtest.
WINDOW_PART = "window"
STALENESS_PART = "windows since training"
ALL_WINDOWS = "all"


@dataclass(frozen=True)
class Group:
    """A group of users or items with similar numbers of training pairs."""

    grouping: str
    number: int  # 1 is the group with the lowest degrees
    members: int
    degrees: tuple[int, int]  # minimum and maximum number of training pairs of a member
    test: dict[str, float]


@dataclass(frozen=True)
class Study:
    """The result of `study`.

    Attributes:
        kind: The experiment.
        dataset: The data set's name.
        metric: The metric of the tests, the figure and the verdict, such as `recall@20`.
        metrics: All measured metrics.
        more_is_better: Whether higher values of `metric` are better.
        runs: One row for each run, as in `results.csv`.
        summary: One row for each model and setting, with its tests, as in `summary.csv`.
        groups: The user and item groups of the first run. Empty in a backtest.
        published: Published scores for the same data and protocol, if any are known.
        failures: One message for each failed run.
        output_dir: The directory that contains the report.
        trials: One row for each trial of the tuning budget, as in `trials.csv`; None without one.

    Example:
        >>> result = recbole_kgil.study("compare", "lastfm-2k", models=["KGIL", "EASE"])
        >>> result.summary[["model", "recall@20", "p_holm", "p_users_holm"]]
    """

    kind: str
    dataset: str
    metric: str
    metrics: list[str]
    more_is_better: bool
    runs: "pd.DataFrame"
    summary: "pd.DataFrame"
    groups: list[Group]
    published: "PublishedScores | None"
    failures: list[str]
    output_dir: Path
    trials: "pd.DataFrame | None" = None

    @property
    def verdict(self) -> str:
        """The outcome of the significance tests, in one or two sentences."""
        from recbole_kgil.evaluation.statistics import SIGNIFICANCE_LEVEL

        if self.kind == "kg-value":
            return _format_kg_verdict(self, SIGNIFICANCE_LEVEL)
        if self.kind == "backtest":
            return _format_backtest_verdict(self)
        clauses = []
        for column, unit in ("p_holm", "seeds"), ("p_users_holm", "users"):
            p_values = self.summary[column].dropna()
            if len(p_values):
                significant = (p_values < SIGNIFICANCE_LEVEL).sum()
                clauses.append(f"{significant} of {len(p_values)} tests over {unit}")
        if not clauses:
            return (
                "No significance test was possible: that needs two settings, and scores that vary."
            )
        base = "the first model's" if self.kind in ("compare", "cold-start") else "the reference's"
        return f"{' and '.join(clauses)} find that {self.metric} differs from {base}."


def _format_kg_verdict(study: Study, level: float) -> str:
    """Say that the KG helps if it beats every control, and that it hurts if any control wins."""
    clauses = []
    for model, rows in study.summary[~study.summary["is_reference"]].groupby("model", sort=False):
        gain = 100 * (100 / (100 + rows["change_%"]) - 1)
        is_better = (gain > 0) == study.more_is_better
        is_significant = rows["p_holm"] < level
        if rows["p_holm"].isna().any():
            effect = "cannot be assessed without more seeds for"
        elif (is_significant & is_better).all():
            effect = "helps"
        elif (is_significant & ~is_better).any():
            effect = "hurts"
        else:
            effect = "is not shown to help"
        controls = zip(gain, rows["setting"], strict=True)
        figures = ", ".join(f"{value:+.1f}% against {name}" for value, name in controls)
        clauses.append(f"{effect} {model} ({figures})")
    return (
        f"On {study.dataset}, by {study.metric}, the KG {', and '.join(clauses) or 'is untested'}."
    )


def _format_backtest_verdict(study: Study) -> str:
    """List the mean score of each model and rule, and the change after one window."""
    summary, metric = study.summary, study.metric
    pooled = summary[summary["setting"] == ALL_WINDOWS]
    pooled = pooled.sort_values(metric, ascending=not study.more_is_better)
    scores = ", ".join(f"{row['model']} {row[metric]:.4f}" for _, row in pooled.iterrows())
    verdict = f"Mean {metric} over the windows: {scores}."
    stale = summary[(summary["part"] == STALENESS_PART) & (summary["setting"] == "1")]
    changes = [
        f"{row['model']} {row['change_%']:+.1f}%"
        for _, row in stale.dropna(subset="change_%").iterrows()
    ]
    if changes:
        verdict += f" One window after training, against retraining: {'; '.join(changes)}."
    return verdict
