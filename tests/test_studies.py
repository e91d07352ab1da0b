"""Whole studies: their output files, their cache, and their failures."""

import json
import os
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import PAIRS, TINY, format_flags, write_dataset
from scipy import stats

import recbole_kgil
from recbole_kgil.cli import main
from recbole_kgil.errors import RunError, TrainingError
from recbole_kgil.experiments.study import study as study_module
from recbole_kgil.experiments.study.figures import draw_figure
from recbole_kgil.experiments.study.published import PublishedScores
from recbole_kgil.loading.runs import open_run

REPORT_FILES = {"results.csv", "summary.csv", "tables.md", "tables.tex", "report.html"}
REPORT_FILES |= {"study.json", "figure.png", "figure.pdf"}
QUIET = {"topk": [3], "show_progress": False}


@pytest.fixture
def options(tmp_path):
    """Options of a study of a closed-form model, which is cheap to train."""
    return QUIET | write_dataset(tmp_path) | {"models": "ItemKNN", "seeds": 2}


@pytest.fixture
def no_report(monkeypatch):
    monkeypatch.setattr(study_module, "write_report", lambda *_: None)


@pytest.fixture
def executed(monkeypatch):
    """The settings of each run that was not cached."""
    calls, measure_run = [], study_module.measure_run

    def record_call(job, data):
        calls.append(job.settings)
        return measure_run(job, data)

    monkeypatch.setattr(study_module, "measure_run", record_call)
    return calls


@pytest.mark.parametrize(
    ("kind", "changes"),
    [("compare", {}), ("cold-start", {}), ("noise", {"noise_kinds": "interactions", "rates": 0.2})],
)
def test_a_study_writes_its_report(options, capsys, kind, changes):
    flags = format_flags(options | {"models": "ItemKNN,Pop"} | changes)
    assert main(["study", kind, *flags, "--output_dir=out"]) == 0
    assert {path.name for path in Path("out").glob("[!.]*")} == REPORT_FILES | {"study-runs"}
    assert os.listdir() == ["out"]
    results = pd.read_csv("out/results.csv", dtype={"setting": str}).fillna("")
    means = results.groupby(["model", "part", "setting"], sort=False)["recall@3"].mean()
    assert pd.read_csv("out/summary.csv")["recall@3"].tolist() == pytest.approx(means.tolist())
    page, output = Path("out/report.html").read_text("utf-8"), capsys.readouterr().out
    assert all(f"{means.iloc[0]:.4f}" in text for text in (page, output))
    assert "data:image/png" in page and "://" not in page


@pytest.mark.parametrize(
    ("kind", "changes", "settings", "run_count"),
    [
        ("ablation", {"ablate": "use_generators"}, ["full model", "no generators"], 2),
        ("sensitivity", {"sweep": "{var_weight: [0.1]}", "var_weight": 2}, ["0.1", "2"], 2),
        ("noise", {"noise_kinds": "tails,triplets", "rates": 1}, ["0%", "100%"] * 2, 3),
        ("kg-value", {}, ["true KG", "shuffled KG", "no KG"], 3),
    ],
)
def test_each_kind_runs_its_settings(
    tmp_path, executed, no_report, kind, changes, settings, run_count
):
    options = TINY | write_dataset(tmp_path) | {"models": "KGIL", "seeds": 1, "epochs": 1}
    summary = recbole_kgil.study(kind, **options | changes).summary
    assert summary["setting"].tolist() == settings and len(executed) == run_count
    assert summary.groupby("part")["is_reference"].sum().eq(1).all()


@pytest.mark.parametrize("task", ["time", "sequence"])
def test_groups_add_up_to_the_overall_score_under_an_ordered_split(logs, no_report, task):
    options = {key: logs[task].get(key) for key in ("dataset", "data_path", "eval_args")}
    study = recbole_kgil.study("compare", **options | QUIET, models="Pop", seeds=1)
    groups = [group for group in study.groups if group.grouping == "users by activity"]
    total = sum(group.members * group.test["recall@3"] for group in groups)
    assert total / sum(group.members for group in groups) == pytest.approx(
        study.runs["recall@3"][0]
    )


def test_a_variant_scores_as_its_plain_run_and_its_label_stays_text(tmp_path):
    options = TINY | write_dataset(tmp_path)
    label, variant = r"a $\x$ <b>_", {"model": "KGIL", "learning_rate": 0.5}
    study = recbole_kgil.study(
        "compare", **options, models="Pop", variants={label: variant}, seed=8, seeds=1
    )
    row = study.runs.set_index("model").loc[label]
    result = recbole_kgil.run(**options | variant, seed=8)
    assert (row["ndcg@3"], row["valid_ndcg@3"]) == (result.test["ndcg@3"], result.valid["ndcg@3"])
    assert "<b>" not in (study.output_dir / "report.html").read_text("utf-8")


def test_the_test_over_users_equals_one_on_the_recommended_lists(planted, no_report):
    options = QUIET | {"dataset": "planted", "data_path": planted["data_path"], "topk": [5, 20]}
    study = recbole_kgil.study(
        "compare", **options, models="Pop,ItemKNN", seeds=1, test_metric="Recall@5"
    )
    recalls = []
    for model in "Pop", "ItemKNN":
        run = recbole_kgil.run(model=model, **options).output_dir
        splits = open_run(run).splits
        user, item = splits.test.pairs.T
        test = pd.DataFrame({"user": splits.users.array[user], "item": splits.items.array[item]})
        lists = recbole_kgil.recommend(run, k=5, exclude="history").astype(str)
        hits = test.merge(lists, how="left", on=["user", "item"])["rank"].notna()
        recalls.append(hits.groupby(test["user"]).mean())
    row = study.summary.iloc[1]
    assert row["recall@5"] == pytest.approx(recalls[1].mean()) and np.isnan(row["p"])
    assert row["p_users"] == pytest.approx(stats.ttest_rel(*recalls).pvalue, rel=1e-4)
    assert row["low"] < row["recall@5"] < row["high"]
    assert row["change_low_%"] < row["change_%"] < row["change_high_%"]
    assert f"{int(row['p_users'] < 0.05)} of 1 tests over users find that recall@5" in study.verdict
    published = PublishedScores("a paper", {}, ("recall@20",), {"Pop": (0.1,)})
    figure = draw_figure(type(study)(**vars(study) | {"published": published}))
    assert "recall@5" in figure.axes[0].get_xlabel()


def test_only_missing_or_stale_runs_are_executed(options, executed, no_report, tmp_path):
    def list_executed_seeds(kind="compare", **changes):
        executed.clear()
        recbole_kgil.study(kind, **options | {"seeds": 1} | changes)
        return [settings["seed"] for settings in executed]

    assert list_executed_seeds() == [2020]
    assert list_executed_seeds("cold-start", threads=1) == []
    assert list_executed_seeds(seeds=2) == [2021]
    assert list_executed_seeds(shrink=1) == [2020]
    write_dataset(tmp_path, pairs=[*PAIRS[:-1], ("u6", "i0")])
    assert list_executed_seeds() == [2020]
    write_dataset(tmp_path, edit=lambda text, _: text.replace("\n", "\r\n"))
    assert list_executed_seeds() == []
    for path in Path("saved/study-runs").glob("*.json"):
        path.write_text('{"format_version": 1, "test": 3}')
    assert list_executed_seeds() == [2020]


def test_an_interrupted_study_resumes_to_the_same_scores(options, executed, no_report, monkeypatch):
    def interrupt_second_run(job, data):
        if executed:
            raise KeyboardInterrupt
        return measure_run(job, data)

    measure_run = study_module.measure_run
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(study_module, "measure_run", interrupt_second_run)
        recbole_kgil.study("compare", **options, output_dir="interrupted")
    resumed = recbole_kgil.study("compare", **options, output_dir="interrupted")
    assert [settings["seed"] for settings in executed] == [2020, 2021]
    uninterrupted = recbole_kgil.study("compare", **options, output_dir="uninterrupted")
    assert resumed.runs["ndcg@3"].equals(uninterrupted.runs["ndcg@3"])


def test_a_failed_run_is_reported_and_the_others_are_kept(options, monkeypatch):
    def fail_pop(job, data):
        return 1 / 0 if job.settings["model"] == "Pop" else measure_run(job, data)

    measure_run = study_module.measure_run
    monkeypatch.setattr(study_module, "measure_run", fail_pop)
    with pytest.raises(TrainingError, match=r"2 of 4 runs failed.*Pop, seed 2020: ZeroDivision"):
        recbole_kgil.study("compare", **options | {"models": "Pop,ItemKNN"}, output_dir="out")
    assert pd.read_csv("out/results.csv")["model"].tolist() == ["ItemKNN", "ItemKNN"]
    assert "Failed, and omitted: Pop" in Path("out/report.html").read_text("utf-8")


def test_another_study_or_directory_is_never_overwritten(options, no_report):
    recbole_kgil.study("compare", **options, output_dir="out")
    assert json.loads(Path("out/study.json").read_text())["seeds"] == [2020, 2021]
    with pytest.raises(RunError, match="contains the compare study of toy"):
        recbole_kgil.study("cold-start", **options, output_dir="out")
    with pytest.raises(RunError, match="already exists"):
        recbole_kgil.study("cold-start", **options, output_dir="out/study-runs")
