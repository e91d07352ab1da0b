"""retrain: what it trains on, what carries over, and what it refuses."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest
from helpers import ROOT, TINY, have_equal_weights, write_dataset

import recbole_kgil
from recbole_kgil.cli import main
from recbole_kgil.errors import DataError, OptionError, RunError
from recbole_kgil.loading.runs import open_run
from recbole_kgil.training import trainer

STORED = ROOT / "tests" / "stored_runs"
QUIET = {"show_progress": False, "use_gpu": False}
ERASED_USER, REMOVED_ITEM = "7310002", "7"


def list_events(snapshot):
    events = snapshot.events
    columns = [snapshot.users.take(events.user), snapshot.items.take(events.item), events.weights]
    return sorted(zip(*columns, *([] if events.time is None else [events.time]), strict=True))


def load_serving_snapshot(run):
    return open_run(run).load_serving_scorer().data


@pytest.fixture(scope="module")
def updated(shop, tmp_path_factory):
    return recbole_kgil.update(
        shop.run,
        interactions=shop.later,
        remove_users=[ERASED_USER],
        remove_items=[REMOVED_ITEM],
        output_dir=tmp_path_factory.mktemp("updated") / "run",
    ).output_dir


@pytest.fixture(scope="module")
def retrained(updated):
    return recbole_kgil.retrain(updated, output_dir=updated.with_name("retrained"))


def test_retraining_uses_every_served_row_and_the_runs_options(updated, retrained):
    old, new = open_run(updated), open_run(retrained.output_dir)
    assert list_events(load_serving_snapshot(retrained.output_dir)) == list_events(
        load_serving_snapshot(updated)
    )
    assert new.load_options() == old.load_options() and new.conversion == old.conversion
    assert new.splits.task.has_global_cutoff and retrained.data["train"] > old.result.data["train"]
    assert recbole_kgil.evaluate(retrained.output_dir)["test"] == retrained.test


def test_erasures_and_removals_survive_retraining_and_overlapping_files(shop, retrained):
    for file in retrained.output_dir.rglob("*.*"):
        assert ERASED_USER.encode() not in file.read_bytes(), file
    overlapped = recbole_kgil.update(
        retrained.output_dir, interactions=shop.past, output_dir="next"
    )
    for run in retrained.output_dir, overlapped.output_dir:
        with pytest.raises(DataError):
            recbole_kgil.recommend(run, ERASED_USER, unknown="error")
        items = recbole_kgil.recommend(run, history=[], k=1000)["item"].astype(str)
        assert len(items) > 100 and REMOVED_ITEM not in set(items)
    restored = recbole_kgil.update(overlapped, restore_items=[REMOVED_ITEM], output_dir="restored")
    assert len(recbole_kgil.recommend(restored, history=[], items=[REMOVED_ITEM])) == 1


def test_an_interrupted_retraining_resumes_without_the_source_files(
    updated, retrained, monkeypatch
):
    def interrupt(*_):
        raise KeyboardInterrupt

    run = Path(shutil.copytree(updated, "with-rules"))
    (run / "rules.json").write_text('{"exclude_items": ["13"]}')
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer.BaseTrainer, "train_step", interrupt)
        recbole_kgil.retrain(run, "interrupted")
    assert recbole_kgil.resume("interrupted").test == retrained.test
    assert have_equal_weights("interrupted", retrained.output_dir)
    assert open_run("interrupted").rules == {"exclude_items": ["13"]}
    assert ERASED_USER not in load_serving_snapshot("interrupted").users


@pytest.mark.parametrize("name", ["1-ease", "1-kgilplus", "2-updated", "2-sasrec"])
def test_runs_of_earlier_formats_retrain(name):
    old = open_run(STORED / f"format-{name}")
    result = recbole_kgil.retrain(old.directory.path, "retrained", **QUIET)
    new = open_run("retrained")
    assert list_events(new.splits.build_serving_snapshot()) == list_events(
        old.load_serving_scorer().data
    )
    assert result.model == old.result.model and result.test.keys() == old.result.test.keys()
    assert new.splits.task == old.load_serving_scorer().log.task


def test_an_update_of_a_format_1_run_retrains_with_its_migrated_options():
    event = pd.DataFrame({"user": ["newcomer"], "item": ["1"]})
    recbole_kgil.update(STORED / "format-1-kgil", interactions=event, output_dir="updated")
    recbole_kgil.retrain("updated", "retrained", epochs=1, **QUIET)
    options = open_run("retrained").load_options()
    assert (options.kg_attention, options.epochs) == ("paper", 1)
    assert "newcomer" in load_serving_snapshot("retrained").users


def test_a_model_without_incremental_update_retrains_on_its_held_out_rows_too(tmp_path):
    settings = write_dataset(tmp_path) | QUIET | {"epochs": 1, "topk": [3]}
    first = recbole_kgil.run("NeuMF", **settings)
    assert recbole_kgil.retrain(first.output_dir, "retrained").data == first.data


def test_the_command_retrains_and_refuses_mistakes(tmp_path, capsys):
    run = recbole_kgil.run(**TINY | write_dataset(tmp_path), output_dir="run").output_dir
    assert main(["retrain", "run", "--output_dir=new", "--seed=7"]) == 0
    assert json.loads(capsys.readouterr().out)["seed"] == 7
    for error, cause, arguments, options in [
        (RunError, "never overwritten", [run, "new"], {}),
        (RunError, "nowhere", ["nowhere", "other"], {}),
        (OptionError, "is inside", [run, run / "other"], {}),
        (OptionError, "keeps the run's dataset=toy", [run, "other"], {"dataset": "lastfm"}),
        (OptionError, "has no effect", [run, "other"], {"loss": "bpr", "temperature": 0.5}),
    ]:
        with pytest.raises(error, match=cause):
            recbole_kgil.retrain(*arguments, **options)
    (run / "result.json").unlink()
    with pytest.raises(RunError, match="--resume=run"):
        recbole_kgil.retrain(run, "other")
    assert sorted(path.name for path in Path().iterdir()) == ["new", "run"]
