"""A stored run, opened for reading, and the run that an update derives from it."""

import json
import shutil
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any

import yaml
from numpy import ndarray

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.errors import RunError
from recbole_kgil.files import atomic_write, write_text
from recbole_kgil.options.run import RunOptions
from recbole_kgil.options.yaml_files import read_options_file
from recbole_kgil.scoring.histories import Histories
from recbole_kgil.scoring.protocols import Ranker
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import build_serving_scorer, build_test_histories
from recbole_kgil.store import records
from recbole_kgil.store.directory import RunDirectory, check_path_unused
from recbole_kgil.store.inputs import (
    load_data_state,
    load_splits,
    resolve_stored_options,
    translate_decode_errors,
)
from recbole_kgil.store.migration import migrate_settings
from recbole_kgil.store.result import Result
from recbole_kgil.store.scorers import load_scorer, save_scorer


def _read_json_object(path: Path, content: str) -> dict[str, Any] | None:
    if not path.exists():
        return None
    with translate_decode_errors(path, content):
        return dict(json.loads(path.read_bytes()))


def _find_module_ranker(kind: str) -> type[Ranker]:
    from recbole_kgil.models.module_ranker import ModuleRanker, SequenceRanker  # imports RecBole

    return {"module": ModuleRanker, "sequence": SequenceRanker}[kind]


class StoredRun:
    """A run directory of any format. Each file is read on first use.

    Methods and properties raise RunError if a file that they need is missing or damaged.
    """

    def __init__(self, path: Path, machine_options: Mapping[str, Any] = {}) -> None:
        self.directory, self.machine_options = RunDirectory(path), machine_options

    @property
    def is_finished(self) -> bool:
        return self.directory.result_path.exists()

    @property
    def is_update(self) -> bool:
        return self.directory.is_update

    @cached_property
    def result(self) -> Result | None:
        """The training result, which an update copies; None if the run is unfinished."""
        return Result.load(self.directory.result_path) if self.is_finished else None

    @cached_property
    def conversion(self) -> dict[str, Any] | None:
        """The settings with which `convert` read the source tables, if it did."""
        return _read_json_object(self.directory.conversion_path, "conversion settings")

    @cached_property
    def rules(self) -> dict[str, Any] | None:
        """The stored business rules, if there are any."""
        return _read_json_object(self.directory.rules_path, "business rules")

    @cached_property
    def settings(self) -> dict[str, Any]:
        """The option values as stored: not migrated or validated, so they need no model class."""
        if self.directory.config_path.exists() or self.is_update:
            return read_options_file(self.directory.config_path)
        return load_data_state(self.directory)["options"]

    @cached_property
    def splits(self) -> SplitDataset:
        """The split data of a trained run."""
        return load_splits(self.directory)

    def load_options(self) -> RunOptions:
        """Return the options that a finished run, or the run that it updates, was trained with."""
        if self.result is None:
            raise RunError(f"{self.directory.result_path} is missing: the run is unfinished.")
        format_version = records.read_format_version(self.directory.result_path)
        settings = {"model": self.result.model} | self.settings
        return resolve_stored_options(migrate_settings(settings, format_version))

    def _load_scorer(self, path: Path) -> Scorer:
        return load_scorer(path, self.machine_options, _find_module_ranker)

    def _load_evaluation_scorer(self, is_test: bool) -> Scorer:
        directory = self.directory
        if not directory.serving_scorer_path.exists():  # unfinished, or of format 1
            from recbole_kgil.loading.rebuilding import rebuild_scorer  # imports RecBole

            return rebuild_scorer(directory, self.machine_options, is_test)
        if self.is_update:
            load_data_state(directory)  # raises the error that explains it
        paths = [directory.test_scorer_path, directory.serving_scorer_path]
        if not is_test:
            paths.insert(0, directory.validation_scorer_path)
        return self._load_scorer(next(filter(Path.exists, paths)))

    @cached_property
    def _test_scorer(self) -> Scorer:
        return self._load_evaluation_scorer(is_test=True)

    @cached_property
    def _serving_scorer(self) -> Scorer:
        if self.directory.serving_scorer_path.exists():
            return self._load_scorer(self.directory.serving_scorer_path)
        return build_serving_scorer(self._test_scorer, self.splits)

    def load_validation_scorer(self) -> Scorer:
        """Return the scorer that has the training rows only."""
        return self._load_evaluation_scorer(is_test=False)

    def load_test_scorer(self) -> Scorer:
        """Return the scorer of the test metrics. Its ids are a prefix of the serving scorer's."""
        return self._test_scorer

    def load_serving_scorer(self) -> Scorer:
        """Return the scorer that has every row."""
        return self._serving_scorer

    def build_test_histories(self, users: ndarray) -> Histories:
        """Return the input events and excluded items that `users` had in the test."""
        return build_test_histories(self.load_test_scorer(), self.splits, users)


def open_run(path: str | Path, **machine_options: Any) -> StoredRun:
    """Return the run at `path`, without reading any file.

    Args:
        path: The run directory.
        machine_options: threads, use_gpu, gpu_id and eval_batch_size. None is the same as absent.
    """
    return StoredRun(
        Path(path), {key: value for key, value in machine_options.items() if value is not None}
    )


def write_inherited_records(
    directory: RunDirectory, conversion: dict[str, Any] | None, rules: dict[str, Any] | None
) -> None:
    """Write the conversion settings and business rules that a run passes on to the next."""
    if conversion is not None:  # the examples in its summary name a user, who may be erased
        settings = {key: value for key, value in conversion.items() if key != "summary"}
        write_text(directory.conversion_path, json.dumps(settings, indent=1))
    if rules:
        write_text(directory.rules_path, json.dumps(rules, indent=1))


def write_updated_run(
    old: StoredRun,
    scorer: Scorer,
    path: Path,
    conversion: dict[str, Any] | None = None,
    rules: dict[str, Any] | None = None,
) -> None:
    """Write a run of one scorer atomically, with the options and result of `old`.

    Args:
        old: The finished run that was updated.
        scorer: The updated scorer.
        path: The new run directory.
        conversion: The conversion settings; None keeps those of `old`.
        rules: The business rules; None keeps those of `old`, and an empty dict removes them.

    Raises:
        RunError: `path` has content.
    """
    check_path_unused(path)
    with atomic_write(path) as temporary_path:
        temporary_path.mkdir()
        directory = RunDirectory(temporary_path)
        save_scorer(directory.serving_scorer_path, scorer)
        shutil.copyfile(old.directory.result_path, directory.result_path)
        if old.directory.config_path.exists():
            shutil.copyfile(old.directory.config_path, directory.config_path)
        elif not old.is_update:
            directory.config_path.write_text(yaml.safe_dump(old.settings), "utf-8")
        write_inherited_records(
            directory,
            old.conversion if conversion is None else conversion,
            old.rules if rules is None else rules,
        )
