"""Hyperparameter searches and studies."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from recbole_kgil.api import keywords
from recbole_kgil.experiments.study.findings import Study
from recbole_kgil.experiments.tune.journal import Search
from recbole_kgil.logs import log_to_console
from recbole_kgil.options.experiments import JoinOptions, ReproduceOptions
from recbole_kgil.options.resolve import ConfigFiles, validate_options


def tune(
    model: str | None = None,
    dataset: str | None = None,
    config_files: ConfigFiles = (),
    resume: str | Path | None = None,
    *,
    trials: int | None = None,
    params_file: str | Path | None = None,
    grace_epochs: int | None = None,
    ray_address: str | None = None,
    concurrency: int | None = None,
    gpus_per_run: float | None = None,
    **options: Any,
) -> Search:
    """Search hyperparameters on validation, then retrain and test the best configuration.

    Args:
        model: The model's name. KGIL by default.
        dataset: A directory under `data_path`, or a name in the catalogue.
        config_files: YAML files of options. A later file overrides an earlier one, and keywords
            override all.
        resume: The directory of a search to continue, or to report if it has finished.
        trials: Number of configurations to try. 20 by default.
        params_file: The search space, in YAML or in RecBole's format. The model's own by default.
        grace_epochs: Epochs before a trial can be pruned. Three validations by default.
        ray_address: A Ray cluster's `HOST:PORT`, or `auto`. A private Ray by default.
        concurrency: Maximum number of concurrent trials. By default as many as fit.
        gpus_per_run: The fraction of a GPU for each trial. 1 by default.
        **options: Any option of a run, such as `output_dir`. One that is set is not searched.

    Returns:
        The best hyperparameters, their test result, and every trial.

    Raises:
        OptionError: An option or the search space is invalid, or the cluster is unreachable.
        RunError: `output_dir` contains something else, or the data changed before a resume.
        TrainingError: Every trial failed.

    Example:
        >>> search = recbole_kgil.tune("KGIL", "lastfm-2k", trials=20, output_dir="search")
        >>> search.params, search.result.test
    """
    from recbole_kgil.experiments.tune.request import build_tune_request

    given = keywords.drop_none_values(
        model=model,
        dataset=dataset,
        trials=trials,
        params_file=params_file,
        grace_epochs=grace_epochs,
        ray_address=ray_address,
        concurrency=concurrency,
        gpus_per_run=gpus_per_run,
    )
    request = build_tune_request(config_files, given | options, Path(resume) if resume else None)
    from recbole_kgil.experiments.tune.search import run_search

    with log_to_console(request.run_options.show_progress):
        return run_search(request)


def study(
    kind: str,
    dataset: str | None = None,
    config_files: ConfigFiles = (),
    *,
    models: str | Sequence[str] | None = None,
    variants: Mapping[str, Mapping[str, Any]] | None = None,
    with_recipe: bool | None = None,
    seeds: int | None = None,
    trials: int | None = None,
    params_files: Mapping[str, str | Path] | None = None,
    test_metric: str | None = None,
    ablate: str | Sequence[str] | None = None,
    sweep: Mapping[str, Sequence[Any]] | None = None,
    noise_kinds: str | Sequence[str] | None = None,
    rates: float | Sequence[float] | None = None,
    windows: int | None = None,
    window_share: float | None = None,
    cache_dir: str | Path | None = None,
    ray_address: str | None = None,
    concurrency: int | None = None,
    gpus_per_run: float | None = None,
    **options: Any,
) -> Study:
    """Run an experiment over seeds, and write its report. Cached runs are not repeated.

    Args:
        kind: `compare`, `ablation`, `sensitivity`, `noise`, `cold-start`, `kg-value` or `backtest`.
        dataset: A directory under `data_path`, or a name in the catalogue.
        config_files: YAML files of options. One that names a model applies only to that model.
        models: The models' names. The first is the reference of `compare`, `cold-start` and
            `backtest`.
        variants: Additional rows: for each label, a `model` and its own options.
        with_recipe: Add a row with `loss="softmax"` for each baseline that has that option.
        seeds: Number of runs of each setting. 3 by default, and 1 in a backtest.
        trials: Configurations that each model tries on validation. 1 by default: no search.
        params_files: With `trials`, a search space for a model or a label, instead of its own.
        test_metric: The metric of the tests, the figure and the verdict. `valid_metric` by default.
        ablate: For `ablation`: options to disable, or `"OPTION=VALUE"`.
        sweep: For `sensitivity`: the values of each option.
        noise_kinds: For `noise`: any of `tails`, `triplets` and `interactions`.
        rates: For `noise`: shares of the true triplets or interactions, up to 1.
        windows: For `backtest`: the number of consecutive test windows. 4 by default.
        window_share: For `backtest`: the share of the events in each window. By default 0.05,
            or `0.5 / windows` if that is lower.
        cache_dir: The cache of finished runs.
        ray_address: A Ray cluster's `HOST:PORT`, `auto` or `local`. In this process by default.
        concurrency: Maximum number of concurrent runs on Ray. By default as many as fit.
        gpus_per_run: The fraction of a GPU for each run on Ray. 1 by default.
        **options: Any option of a run, such as `output_dir`. It applies to the models that have it.

    Returns:
        The runs, their summary with significance tests, and the report's directory.

    Raises:
        OptionError: An option is invalid, or makes the models incomparable.
        DataError: The data is unreadable, or has no timestamps for a backtest.
        RunError: `output_dir` contains something other than this study.
        TrainingError: A run failed. The report of the other runs is written first.

    Example:
        >>> result = recbole_kgil.study(
        ...     "compare",
        ...     "lastfm-2k",
        ...     models=["KGIL", "LightGCN"],
        ...     variants={"KGIL, one layer": {"model": "KGIL", "n_layers": 1}},
        ...     trials=10,
        ... )
        >>> result.verdict
    """
    from recbole_kgil.experiments.study.request import build_study_request

    given = keywords.drop_none_values(
        kind=kind,
        dataset=dataset,
        models=models,
        variants=variants,
        with_recipe=with_recipe,
        seeds=seeds,
        trials=trials,
        params_files=params_files,
        test_metric=test_metric,
        ablate=ablate,
        sweep=sweep,
        noise_kinds=noise_kinds,
        rates=rates,
        windows=windows,
        window_share=window_share,
        cache_dir=cache_dir,
        ray_address=ray_address,
        concurrency=concurrency,
        gpus_per_run=gpus_per_run,
    )
    request = build_study_request(config_files, given | options)
    from recbole_kgil.experiments.study.study import run_study

    with log_to_console(request.run_options.show_progress):
        return run_study(request)


def table(
    studies: str | Path | Sequence[str | Path], *, metrics: str | Sequence[str] | None = None
) -> str:
    """Join finished studies of one kind in a LaTeX table, with the best scores in bold.

    Args:
        studies: Their directories. Each gives a group of columns, under its data set's name.
        metrics: The columns of each, such as `Recall@20`. By default all that they share.

    Returns:
        The LaTeX source, which needs the booktabs package.

    Raises:
        OptionError: The kinds differ, or a study lacks one of `metrics`.
        RunError: A directory contains no finished study.

    Example:
        >>> print(recbole_kgil.table(["on-lastfm", "on-ml"], metrics=["Recall@20", "NDCG@20"]))
    """
    options = validate_options(JoinOptions, {"metrics": metrics})
    from recbole_kgil.experiments.study.joined import format_joined_table

    directories = [studies] if isinstance(studies, str | Path) else studies
    return format_joined_table(list(map(Path, directories)), options.metrics)


def reproduce(
    output_dir: str | Path | None = None,
    *,
    datasets: str | Sequence[str] | None = None,
    models: str | Sequence[str] | None = None,
    seeds: int | None = None,
    report_only: bool | None = None,
    **options: Any,
) -> str:
    """Write the KGIL paper's Table 2 as Markdown and LaTeX, with published and measured rows.

    Finished runs are cached, and the table includes every finished run in `output_dir`.

    Args:
        output_dir: Receives `table2.md`, `table2.tex` and `results.csv`. `table2` by default.
        datasets: Any of `lastfm`, `yelp2018`, `mind`, `amazon-book` and `ifashion`, under the
            published protocol, and `mind-ordered` and `amazon-book-ordered`. All by default.
        models: By default Pop, ItemKNN, LightGCN with `loss="softmax"`, KGIL and KGILPlus.
        seeds: Number of runs of each model, counting from `seed`. 3 by default.
        report_only: Train nothing, and write the table of the runs that have finished.
        **options: Any option of `study` or of a run, such as `trials`, `threads` or `ray_address`.

    Returns:
        The table as Markdown.

    Raises:
        OptionError: An option is invalid, or is one that the benchmarks fix, such as `protocol`.
        RunError: `output_dir` contains something else, or no finished run.
        TrainingError: A run failed. All other runs are completed and reported first.

    Example:
        >>> print(recbole_kgil.reproduce("table2", datasets="lastfm", models="KGIL", seeds=1))
    """
    given = keywords.drop_none_values(
        output_dir=output_dir,
        datasets=datasets,
        models=models,
        seeds=seeds,
        report_only=report_only,
    )
    selection = validate_options(ReproduceOptions, given)
    from recbole_kgil.experiments.paper_table import reproduce_paper_table

    return reproduce_paper_table(selection, options)
