"""The command that writes the paper's Table 2, on stand-in data sets."""

from pathlib import Path

import pandas as pd
import pytest
from helpers import PAIRS, write_dataset

import recbole_kgil
from recbole_kgil.cli import main
from recbole_kgil.errors import KGILError
from recbole_kgil.experiments.study import study as study_module


@pytest.fixture
def data_path(tmp_path, monkeypatch):
    monkeypatch.setattr(study_module, "write_report", lambda *_: None)
    pairs = [(user, f"{item}-{copy}") for user, item in PAIRS for copy in range(3)]
    train = [pair for index, pair in enumerate(pairs) if index % 5]
    for name in "lastfm", "mind":
        write_dataset(tmp_path, name, train=train, test=pairs[::5])
    return tmp_path


def read_rows(markdown):
    rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in markdown.splitlines()]
    return {row[0]: row[1:] for row in reversed(rows) if row}


def test_subsets_accumulate_in_one_table_beside_the_published_rows(data_path, monkeypatch, capsys):
    options = {"data_path": data_path, "show_progress": False}
    recbole_kgil.reproduce(datasets="lastfm", models="Pop,ItemKNN", seeds=2, **options)
    recbole_kgil.reproduce(datasets="mind-ordered", models="LightGCN", seeds=1, epochs=1, **options)
    monkeypatch.setattr(study_module, "measure_run", None)  # a cached run must not call it
    recbole_kgil.reproduce(datasets="lastfm", models="Pop", seeds=1, **options)
    assert main(["reproduce", "--report_only"]) == 0
    markdown = capsys.readouterr().out
    assert markdown == Path("table2/table2.md").read_text("utf-8")
    rows, runs = read_rows(markdown), pd.read_csv("table2/results.csv")
    assert rows["KGIL †"][:3] == ["0.0942", "0.0817", "-"] and len(runs) == 5
    settings = {"protocol": "published", "fold_in_valid": True, "topk": [20]}
    recalls = pd.Series(
        recbole_kgil.run("ItemKNN", "lastfm", **options | settings, seed=seed).test["recall@20"]
        for seed in (2020, 2021)
    )
    assert rows["ItemKNN"][0].strip("*") == f"{recalls.mean():.4f} ± {recalls.std():.4f}"
    assert rows["Pop"][2].endswith("(2)") and rows["LightGCN, our recipe"][2].endswith("(1)")
    published_table, ordered_table = markdown.split("## With the order")
    assert "our recipe" not in published_table and "KGIL †" not in ordered_table
    assert "epochs" in markdown and "lastfm does not have the published counts" in markdown
    latex = Path("table2/table2.tex").read_text("utf-8")
    assert r"\multicolumn{3}{c}{Last-FM}" in latex and r"KGIL \dag{} & 0.0942 & 0.0817" in latex


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"report_only": True}, "no finished run"),
        ({"protocol": "clean"}, "sets protocol itself"),
        ({"datasets": "yelp"}, "yelp2018"),
        ({"models": "KGLI"}, "Did you mean KGIL?"),
        ({"output_dir": "."}, "already exists"),
    ],
)
def test_an_invalid_request_is_refused_before_any_work(options, message):
    Path("notes.txt").touch()
    with pytest.raises(KGILError, match=message):
        recbole_kgil.reproduce(**options)
    assert not Path("table2").exists()
