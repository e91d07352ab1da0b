"""Searches and studies of formats 1 and 2, as releases 0.2.0 and 0.3.0 wrote them."""

import json
import shutil
from contextlib import nullcontext
from pathlib import Path

import pandas as pd
import pytest
from helpers import PAIRS, ROOT, TINY, write_dataset

import recbole_kgil
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.distributed.cluster import ResourceAllocation
from recbole_kgil.errors import RunError
from recbole_kgil.experiments.tune import search as search_module
from recbole_kgil.experiments.tune import trials as trials_module
from recbole_kgil.experiments.tune.digests import compute_format_1_digest
from recbole_kgil.experiments.tune.objective import build_trial, run_trial
from recbole_kgil.registry import resolve_options


def copy_stored(version, kind, target=None):
    source = ROOT / "tests" / "stored_runs" / f"format-{version}-{kind}"
    return Path(shutil.copytree(source, target or kind))


def write_data(version):
    """Write ./data as it was when the search and the study of this format ran."""
    if version == 1:
        return write_dataset(Path("data"))
    return {"dataset": "shop", "data_path": copy_stored(2, "converted", "data")}


@pytest.fixture
def trials_in_process(monkeypatch):
    """Replace Ray Tune, which test_ray.py covers, with a sequential loop."""

    def run_trials(loop, job, data, grace_epochs, allocation, on_trial):
        while loop.remaining_trials:
            params = loop.propose_params()
            trial = build_trial(params, run_trial(job.with_settings(**params), data), threads=1)
            loop.record_trial(trial)
            on_trial(trial)

    allocation = ResourceAllocation(1, 1, 0)
    monkeypatch.setattr(trials_module, "run_trials", run_trials)
    monkeypatch.setattr(search_module, "connect_to_ray", nullcontext)
    monkeypatch.setattr(search_module, "allocate_cluster_resources", lambda *_: allocation)


@pytest.mark.parametrize("version", [1, 2])
def test_a_finished_search_is_reported_without_its_data(version):
    directory = copy_stored(version, "search")
    search = recbole_kgil.tune(resume=directory)
    assert search.result.test == json.loads((directory / "best/result.json").read_text())["test"]
    scores = pd.read_csv(directory / "trials.csv").filter(like="valid_").squeeze().tolist()
    assert [trial.score for trial in search.trials] == scores
    assert search.params == search.trials[scores.index(max(scores))].params
    assert recbole_kgil.evaluate(directory / "best")["test"] == pytest.approx(search.result.test)


@pytest.mark.parametrize("version", [1, 2])
def test_an_interrupted_search_resumes_on_its_own_data_only(version, trials_in_process):
    directory, data = copy_stored(version, "search"), write_data(version)
    shutil.rmtree(directory / "best")
    record = json.loads((directory / "search.json").read_text())
    del record["trials"][2:]
    record["space"]["n_envs"][1] = [2, 3]  # each further value would compile kernels
    for trial in filter(lambda trial: trial["params"], record["trials"]):
        trial["params"]["n_envs"] = min(trial["params"]["n_envs"], 3)
    (directory / "search.json").write_text(json.dumps(record))
    path = Path("data", data["dataset"], f"{data['dataset']}.inter")
    text = path.read_text()
    path.write_text("".join(text.splitlines(keepends=True)[:-1]))
    with pytest.raises(RunError, match="has changed since"):
        recbole_kgil.tune(resume=directory)
    path.write_text(text)
    search = recbole_kgil.tune(resume=directory)
    assert len(search.trials) == 3 and search.trials[2].status == "finished"
    assert [trial.score for trial in search.trials[:2]] == [t["score"] for t in record["trials"]]
    assert recbole_kgil.tune(output_dir=directory).result == search.result


def test_the_format_1_digest_ignores_timestamps():
    write_data(1)
    rows = [f"{user}\t{item}\t{-index}" for index, (user, item) in enumerate(PAIRS)]
    header = "user_id:token\titem_id:token\ttimestamp:float"
    Path("data/toy/toy.inter").write_text("\n".join([header, *rows]))
    record = json.loads((copy_stored(1, "search") / "search.json").read_text())
    options = resolve_options((), TINY | {"dataset": "toy", "data_path": "data"})
    assert compute_format_1_digest(options, load_data(options).splits) == record["data"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_study_joins_a_table_and_reruns_beside_its_cached_scores(version):
    directory = copy_stored(version, "study")
    score = pd.read_csv(directory / "summary.csv").filter(regex=r"^recall@\d$").iloc[0, 0]
    assert f"{score:.4f}" in recbole_kgil.table(directory)
    cached = {path: path.read_bytes() for path in (directory / "study-runs").iterdir()}
    options = write_data(version) | {"topk": [3], "show_progress": False}
    recbole_kgil.study("compare", **options, models="Pop", seeds=1, output_dir=directory)
    assert len(list((directory / "study-runs").iterdir())) == len(cached) + 1
    assert all(path.read_bytes() == content for path, content in cached.items())
