"""The run directory: its content, reopening, resuming, and the detection of damage."""

import errno
import json
import os
import pickle
import shutil
import subprocess
import time
from pathlib import Path

import pytest
import torch
from helpers import (
    PAIRS,
    PROGRAM,
    TINY,
    drop_inactive_options,
    format_flags,
    have_equal_weights,
    write_dataset,
)
from safetensors.numpy import load_file

import recbole_kgil
from recbole_kgil.errors import OptionError, RunError
from recbole_kgil.evaluation import holdout
from recbole_kgil.loading.runs import open_run
from recbole_kgil.store import tensors
from recbole_kgil.store.directory import lock_directory
from recbole_kgil.training import trainer


@pytest.fixture(scope="module")
def finished_run(tmp_path_factory):
    root = tmp_path_factory.mktemp("finished")
    return recbole_kgil.run(**TINY | write_dataset(root), output_dir=root / "run").output_dir


@pytest.fixture
def run(finished_run):
    """A copy of the finished run, which a test may damage."""
    return Path(shutil.copytree(finished_run, "saved/run"))


def interrupt_at_step(patch, step):
    train_step = trainer.BaseTrainer.train_step

    def train_or_interrupt(self, *arguments):
        if self.progress.step + 1 == step:
            raise KeyboardInterrupt
        return train_step(self, *arguments)

    patch.setattr(trainer.BaseTrainer, "train_step", train_or_interrupt)


def test_a_run_writes_its_directory_and_nothing_else(tmp_path):
    run = recbole_kgil.run(**TINY | write_dataset(tmp_path)).output_dir
    assert os.listdir() == ["saved"]
    assert {path.name for path in run.iterdir()} - {".lock"} == {
        *("result.json", "config.yaml", "run.log", "tensorboard"),
        *("model.safetensors", "data.safetensors", "source.json"),
        *("scorer.safetensors", "tested.safetensors"),
    }
    assert sorted(os.listdir(tmp_path / "toy")) == ["toy.inter", "toy.kg", "toy.link"]
    result = json.loads((run / "result.json").read_text())
    counts = {"users": 7, "items": 17, "train": 49, "valid": 7, "test": 7, "triplets": 17}
    assert (result["data"], result["protocol"], result["seed"]) == (counts, "clean", 2020)
    assert (result["repeatable"], result["test_sample"]) == (False, None)
    assert set(result["seconds"]) == {"load", "train", "evaluate", "store"}
    assert result["peak_memory_mb"] > 50


def test_the_result_counts_the_targets_that_were_scored(logs, monkeypatch):
    settings = {key: logs["time"][key] for key in ("dataset", "data_path", "show_progress")}
    result = recbole_kgil.run("Pop", **settings, repeatable=False)
    splits, earlier_pairs = open_run(result.output_dir).splits, set()
    for name in "train", "valid", "test":
        events = getattr(splits, name)
        pairs = set(zip(events.user, events.item, strict=True))
        assert result.data[name] == len(pairs - earlier_pairs)
        earlier_pairs |= pairs
    assert result.data["test"] < len(pairs)
    assert f"on {result.data['test']} targets" in (result.output_dir / "run.log").read_text()

    monkeypatch.setattr(holdout, "MAX_REPORTED_USERS", 30)
    monkeypatch.setattr(holdout, "REPORTED_SAMPLE_SIZE", 30)
    sampled = recbole_kgil.run("Pop", **settings, repeatable=False)
    sample = sampled.test_sample
    assert sample["users"] == 30 < sample["total_users"]
    assert sampled.data["test"] < sample["total_targets"] == result.data["test"]
    low, high = sample["intervals"]["recall@20"]
    assert low < sampled.test["recall@20"] < high
    assert recbole_kgil.resume(sampled.output_dir) == sampled
    assert recbole_kgil.evaluate(sampled.output_dir)["test"] == result.test


def test_a_run_without_held_out_rows_stores_one_scorer(tmp_path):
    settings = TINY | write_dataset(tmp_path) | {"eval_args": {"split": {"RS": [1, 0, 0]}}}
    run = recbole_kgil.run(**settings).output_dir
    assert {path.stem for path in run.glob("*.safetensors")} == {"data", "model", "scorer"}
    assert recbole_kgil.recommend(run, exclude="history").equals(recbole_kgil.recommend(run))


def test_events_are_stored_in_the_data_file_only(shop):
    paths = shop.run.glob("*.safetensors")
    has_events = {path.stem: any("/events/" in name for name in load_file(path)) for path in paths}
    assert has_events == dict.fromkeys(["model", "validated", "tested", "scorer"], False) | {
        "data": True
    }


def test_the_stored_config_repeats_the_run(run):
    assert have_equal_weights(run, recbole_kgil.run(config_files=run / "config.yaml").output_dir)


def test_a_moved_run_scores_the_same_without_its_source_files(tmp_path):
    result = recbole_kgil.run(**TINY | write_dataset(tmp_path / "data"))
    shutil.rmtree(tmp_path / "data")
    moved = result.output_dir.rename(tmp_path / "moved")
    assert recbole_kgil.evaluate(moved) == {"valid": result.valid, "test": result.test}
    metrics = recbole_kgil.evaluate(moved, topk=[3, 9], metrics="Recall,Hit")["test"]
    assert metrics["recall@9"] > metrics["recall@3"] == result.test["recall@3"]


def test_an_existing_run_is_never_overwritten(tmp_path, run):
    with pytest.raises(RunError, match="never overwritten"):
        recbole_kgil.run(**TINY | write_dataset(tmp_path), output_dir=run)


@pytest.mark.parametrize(
    ("changes", "step"),
    [
        ({}, 1),
        ({"temperature": None}, 4),
        ({"loss": "bpr", "train_batch_size": 20}, 8),
        ({"model": "KGILPlus"}, 4),
    ],
    ids=str,
)
def test_an_interrupted_run_resumes_to_the_same_weights(tmp_path, monkeypatch, changes, step):
    settings = drop_inactive_options(TINY | write_dataset(tmp_path), epochs=5, **changes)
    expected = recbole_kgil.run(**settings)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(trainer, "CHECKPOINT_INTERVAL_SECONDS", 0)
        interrupt_at_step(patch, step)
        recbole_kgil.run(**settings, output_dir="interrupted")
    with pytest.raises(OptionError, match="seed=2020, which resuming cannot change"):
        recbole_kgil.resume("interrupted", seed=1)
    with lock_directory(Path("interrupted")), pytest.raises(RunError, match="Another process"):
        recbole_kgil.resume("interrupted")
    resumed = recbole_kgil.resume("interrupted", **settings)
    assert (resumed.test, resumed.settled) == (expected.test, expected.settled)
    assert have_equal_weights("interrupted", expected.output_dir)
    assert recbole_kgil.recommend("interrupted").equals(recbole_kgil.recommend(expected.output_dir))
    assert ("after epoch" in (resumed.output_dir / "run.log").read_text()) == (step > 1)


def test_a_run_interrupted_before_its_data_file_resumes(tmp_path, run, monkeypatch):
    def interrupt(*_):
        raise KeyboardInterrupt

    settings = TINY | write_dataset(tmp_path)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(tensors, "save_file", interrupt)
        recbole_kgil.run(**settings, output_dir="nested/run")
    with pytest.raises(RunError, match="--resume=nested/run"):
        recbole_kgil.run(**settings, output_dir="nested/run")
    leftover = Path("nested/run/.data.safetensors.0123abcd.partial")
    leftover.write_text("incomplete")
    assert have_equal_weights(run, recbole_kgil.resume("nested/run").output_dir)
    assert not leftover.exists()


def test_a_full_disk_at_any_write_leaves_a_run_that_resumes_or_restarts(tmp_path, monkeypatch):
    settings = TINY | write_dataset(tmp_path)
    (tmp_path / "toy" / "toy.json").write_text('{"format_version": 2}')  # adds conversion.json
    replace, written_names, outcomes = os.replace, [], set()

    def replace_until_full(source, target):
        if len(written_names) == capacity:
            raise OSError(errno.ENOSPC, "No space left on device")
        written_names.append(Path(target).name)
        replace(source, target)

    with monkeypatch.context() as patch:
        capacity = None
        patch.setattr(os, "replace", replace_until_full)
        expected = recbole_kgil.run(**settings)
    assert "conversion.json" in written_names
    for capacity in range(len(written_names)):
        written_names.clear()
        run = Path(f"capacity-{capacity}/run")
        with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
            patch.setattr(os, "replace", replace_until_full)
            recbole_kgil.run(**settings, output_dir=run)
        outcomes.add(can_resume := run.parent.exists())
        if can_resume:
            assert recbole_kgil.resume(run).test == expected.test
            assert have_equal_weights(run, expected.output_dir)
    assert outcomes == {False, True}


def test_an_unfinished_run_serves_its_best_model_so_far(tmp_path, monkeypatch, caplog):
    settings = TINY | write_dataset(tmp_path) | {"eval_step": 2, "popularity": 0.6, "trend": 0.0}
    expected = recbole_kgil.run(**settings | {"epochs": 4})
    interrupt_at_step(monkeypatch, 6)
    with pytest.raises(KeyboardInterrupt):
        recbole_kgil.run(**settings | {"epochs": 8}, output_dir="interrupted")
    assert recbole_kgil.recommend("interrupted").equals(recbole_kgil.recommend(expected.output_dir))
    assert "interrupted is unfinished" in caplog.text


def test_source_files_that_changed_since_the_run_are_refused(tmp_path):
    run = recbole_kgil.run(**TINY | write_dataset(tmp_path)).output_dir
    expected = recbole_kgil.evaluate(run)
    write_dataset(tmp_path, pairs=PAIRS[1:])
    for command in recbole_kgil.evaluate, recbole_kgil.resume:
        with pytest.raises(RunError, match=r"toy.inter has changed since.*--stored_data"):
            command(run)
    assert recbole_kgil.evaluate(run, stored_data=True) == expected
    assert recbole_kgil.resume(run, stored_data=True).test == expected["test"]


def test_a_killed_process_resumes_to_the_same_weights(tmp_path):
    settings = TINY | write_dataset(tmp_path) | {"epochs": 60, "stopping_step": 99}
    with subprocess.Popen([*PROGRAM, *format_flags(settings), "--output_dir=killed"]) as process:
        while process.poll() is None and not Path("killed/model.safetensors").exists():
            time.sleep(0.002)
        process.kill()
    assert not Path("killed/result.json").exists()
    assert len(recbole_kgil.recommend("killed", "u0", k=3)) == 3
    resumed = recbole_kgil.resume("killed")
    assert have_equal_weights(resumed.output_dir, recbole_kgil.run(**settings).output_dir)


class CreatesDirectoryWhenUnpickled:
    def __reduce__(self):
        return os.mkdir, ("unpickled",)


@pytest.mark.parametrize("name", ["model", "data", "tested", "scorer"])
@pytest.mark.parametrize(
    "damage",
    [
        lambda content: content[: len(content) // 2],
        lambda content: content[:-40] + bytes([content[-40] ^ 1]) + content[-39:],
        lambda content: b"",
        lambda content: pickle.dumps(CreatesDirectoryWhenUnpickled()),
    ],
    ids=["truncated", "one_bit", "empty", "pickle"],
)
def test_a_damaged_file_is_refused_and_runs_no_code(run, name, damage):
    file = run / f"{name}.safetensors"
    file.write_bytes(damage(file.read_bytes()))
    if name == "model":  # only an unfinished run is scored from its weights
        (run / "scorer.safetensors").unlink()
    with pytest.raises(RunError, match=f"{file.name} is damaged"):
        (recbole_kgil.recommend if name == "scorer" else recbole_kgil.evaluate)(run)
    assert os.listdir() == ["saved"]


def test_a_newer_format_or_another_models_weights_are_refused(run, monkeypatch):
    (run / "scorer.safetensors").unlink()
    tensors.save_tensors(run / "model.safetensors", {"weights": {"users": torch.zeros(2)}})
    with pytest.raises(RunError, match="stored weights"):
        recbole_kgil.evaluate(run)
    with monkeypatch.context() as patch:
        patch.setattr(tensors, "FORMAT_VERSION", 99)
        tensors.save_tensors(run / "model.safetensors", {})
    with pytest.raises(RunError, match=r"has format 99.*Upgrade"):
        recbole_kgil.evaluate(run)


@pytest.mark.parametrize("table", ["events", "triplets"])
@pytest.mark.parametrize("index", [-1, 10**6])
def test_indices_out_of_range_are_refused_despite_a_valid_checksum(run, table, index):
    state = tensors.load_tensors(run / "data.safetensors")
    snapshot = state["snapshot"]
    indices = {"events": snapshot["events"]["item"], "triplets": snapshot["knowledge"]["triplets"]}
    indices[table][1] = index
    tensors.save_tensors(run / "data.safetensors", state)
    with pytest.raises(RunError, match=f"{table}.* has indices outside"):
        recbole_kgil.evaluate(run)
