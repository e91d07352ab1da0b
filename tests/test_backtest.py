"""Backtests over rolling temporal splits."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import format_flags, write_dataset

import recbole_kgil
from recbole_kgil.cli import main
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.distributed.jobs import Job
from recbole_kgil.errors import DataError
from recbole_kgil.experiments.study.backtest import (
    BacktestTask,
    cut_window,
    measure_backtest,
    plan_windows,
)
from recbole_kgil.options.experiments import StudyOptions
from recbole_kgil.registry import resolve_options

WINDOWS = {"windows": 3, "window_share": 0.1}


@pytest.fixture(scope="module")
def options(logs):
    shared = {key: logs["time"][key] for key in ("dataset", "data_path", "show_progress")}
    return shared | {"topk": [10], "repeatable": False}


@pytest.fixture(scope="module")
def study(options, tmp_path_factory):
    output_dir = tmp_path_factory.mktemp("backtest")
    return recbole_kgil.study(
        "backtest", **options, **WINDOWS, models="ItemKNN", output_dir=output_dir
    )


def load_windows(options):
    resolved = resolve_options((), options)
    data = load_data(resolved)
    return resolved, data, plan_windows(data.splits, StudyOptions(kind="backtest", **WINDOWS))


def get_recall(study, model, part, setting):
    return study.summary.set_index(["model", "part", "setting"])["recall@10"][model, part, setting]


def test_windows_are_consecutive_and_know_no_later_id(options):
    resolved, data, windows = load_windows(options | {"model": "Pop"})
    splits = [cut_window(data.splits, window, resolved) for window in windows]
    event_count = len(data.splits.train) + len(data.splits.valid) + len(data.splits.test)
    for index, split in enumerate(splits):
        assert split.train.time.max() < split.valid.time.min()
        assert split.valid.time.max() < split.test.time.min()
        assert len(split.test) == pytest.approx(0.1 * event_count, rel=0.1)
        assert split.n_items == len(set(split.train.item)) + 1
        assert split.n_users == len(set(split.train.user)) + 1
        later = sum(len(each.test) for each in splits[index:])
        assert len(split.train) + len(split.valid) + later == event_count


def test_scores_equal_training_updating_and_evaluating_separately(options, study):
    """Window 2 is scored by a run trained before window 1, with and without an update."""
    _, _, (first, second, _) = load_windows(options | {"model": "Pop"})
    log = pd.read_csv(options["data_path"] / "log" / "log.inter", sep="\t")
    log.columns = ["user", "item", "time"]
    past, window_1, window_2 = (
        log[log["time"].between(start, end, "left")]
        for start, end in ((0, first.test_start), first[1:], second[1:])
    )
    recbole_kgil.convert(name="past", data_path="data", interactions=past)
    settings = options | {"dataset": "past", "data_path": "data"}
    run = recbole_kgil.run("ItemKNN", **settings, eval_args={"split": {"RS": [1, 0, 0]}}).output_dir
    fresh = recbole_kgil.evaluate(run, interactions=window_1)["test"]["recall@10"]
    assert get_recall(study, "ItemKNN", "window", "1") == pytest.approx(fresh)
    recbole_kgil.update(run, interactions=window_1, output_dir="updated")
    updated = recbole_kgil.evaluate("updated", interactions=window_2)["test"]["recall@10"]
    stale = recbole_kgil.evaluate("updated", interactions=window_2, baseline=run)["baseline"]
    resolved, data, windows = load_windows(options | {"model": "ItemKNN"})
    job = Job.from_options(resolved, BacktestTask(windows[:2], fits_rules=False))
    scores = {s["name"]: s["test"]["recall@10"] for s in measure_backtest(job, data)["scores"]}
    assert scores["updated"] == pytest.approx(updated)
    assert scores["not updated"] == pytest.approx(stale["recall@10"])


def test_no_score_of_a_window_depends_on_later_events(logs, options):
    resolved, data, windows = load_windows(logs["time"] | options | {"epochs": 1})
    test = data.splits.test
    assert test.time.min() >= windows[0].test_end
    shuffled = replace(test, item=np.random.default_rng(0).permutation(test.item))
    job = Job.from_options(resolved, BacktestTask(windows[:1], fits_rules=False))
    changed = data._replace(splits=replace(data.splits, test=shuffled))
    original, perturbed = (measure_backtest(job, each)["scores"][0] for each in (data, changed))
    assert original["test"] == perturbed["test"] and original["test"]["recall@10"] > 0


def test_the_summary_has_the_rules_the_staleness_and_intervals(study):
    windows = study.summary.query("part == 'window'")
    assert set(windows["model"]) == {"ItemKNN", "Pop", "Trending"}
    assert (windows["low"] < windows["recall@10"]).all()
    assert (windows["recall@10"] < windows["high"]).all()
    by_window = [get_recall(study, "ItemKNN", "window", window) for window in "123"]
    assert get_recall(study, "ItemKNN", "window", "all") == pytest.approx(np.mean(by_window))
    retrained, updated, stale = (
        get_recall(study, f"ItemKNN, {name}", "windows since training", "1")
        for name in ("retrained", "updated", "not updated")
    )
    assert retrained == pytest.approx(np.mean(by_window[1:])) and stale != updated
    assert "ItemKNN, not updated" in study.verdict


def test_the_command_prints_the_tables_and_writes_the_plot(options, study, capsys):
    flags = format_flags(options | WINDOWS | {"models": "ItemKNN,Pop", "output_dir": "out"})
    assert main(["study", "backtest", *flags, f"--cache_dir={study.output_dir}/study-runs"]) == 0
    output = capsys.readouterr().out
    assert "95% interval" in output and "Pop (rule)" in output
    assert Path("out/figure.png").stat().st_size > 10_000


def test_data_without_timestamps_is_refused(tmp_path):
    with pytest.raises(DataError, match="time"):
        recbole_kgil.study("backtest", **write_dataset(tmp_path), models="Pop", topk=[3])
