"""The files of a run directory, and its creation and locking."""

import itertools
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path
from typing import Self

import yaml
from filelock import FileLock, Timeout

from recbole_kgil.errors import RunError
from recbole_kgil.files import (
    LOCK_FILE_NAME,
    is_temporary_path,
    is_unused_path,
    remove_path,
    write_text,
)
from recbole_kgil.options.run import RunOptions


def check_path_unused(path: Path) -> None:
    """Raise RunError if `path` is a file, or a directory with content."""
    if not is_unused_path(path):
        run = RunDirectory(path)
        is_resumable = run.config_path.exists() and not run.result_path.exists()
        advice = f", or continue it with --resume={path}" if is_resumable else ""
        raise RunError(
            f"{path} already exists, and is never overwritten. Choose another name{advice}."
        )


def create_timestamped_directory(parent: Path, stem: str) -> Path:
    """Create and return a new directory in `parent`, named by `stem` and the current time."""
    stem = f"{stem}-{datetime.now():%Y%m%d-%H%M%S}"
    for attempt in itertools.count(1):
        path = parent / (stem if attempt == 1 else f"{stem}-{attempt}")
        with suppress(FileExistsError):
            path.mkdir(parents=True)
            break
    return path


@contextmanager
def lock_directory(path: Path) -> Iterator[None]:
    """Lock the directory `path`, and remove the temporary files of killed processes from it.

    Raises:
        RunError: Another process holds the lock.
    """
    try:
        lock = FileLock(path / LOCK_FILE_NAME).acquire(blocking=False)
    except Timeout:
        raise RunError(f"Another process is working in {path}.") from None
    with lock:
        for child in filter(is_temporary_path, path.iterdir()):
            remove_path(child)
        yield


@dataclass(frozen=True)
class RunDirectory:
    """The paths of a run's files."""

    path: Path

    @classmethod
    @contextmanager
    def create(cls, options: RunOptions) -> Iterator[Self]:
        """Create and lock a run directory, and write config.yaml so that the run can be resumed.

        If the block raises an Exception before the data file exists, everything that was created is
        removed, so that the same command can run again.

        Raises:
            RunError: `options.output_dir` has content, or another process has locked it.
        """
        path = options.output_dir
        deepest = path or options.checkpoint_dir
        new_directories = [each for each in (deepest, *deepest.parents) if not each.exists()]
        if path is None:
            stem = f"{options.model}-{options.dataset}"
            path = create_timestamped_directory(options.checkpoint_dir, stem)
            new_directories.insert(0, path)
        check_path_unused(path)
        path.mkdir(parents=True, exist_ok=True)
        directory = cls(path)
        with lock_directory(path):
            check_path_unused(path)  # another process may have finished since the first check
            try:
                write_config(directory.config_path, options)
                yield directory
            except Exception:
                if not directory.data_path.exists():
                    directory._remove_early_files(new_directories)
                raise

    def _remove_early_files(self, new_directories: list[Path]) -> None:
        """Remove the files that precede the data file, and then `new_directories`."""
        early_files = self.log_path, self.source_path, self.conversion_path, self.config_path
        with suppress(OSError):
            for file in *early_files, self.path / LOCK_FILE_NAME:
                file.unlink(missing_ok=True)
            for new_directory in new_directories:
                new_directory.rmdir()

    @property
    def is_update(self) -> bool:
        """Whether `update` wrote the run, which then has one scorer and no split data."""
        return self.serving_scorer_path.exists() and not self.data_path.exists()

    @property
    def config_path(self) -> Path:
        return self.path / "config.yaml"

    @property
    def data_path(self) -> Path:
        return self.path / "data.safetensors"

    @property
    def model_path(self) -> Path:
        return self.path / "model.safetensors"

    @property
    def serving_scorer_path(self) -> Path:
        """The scorer with every row. It is written after the other two."""
        return self.path / "scorer.safetensors"

    @property
    def test_scorer_path(self) -> Path:
        """The test scorer; written only if it differs from the serving scorer."""
        return self.path / "tested.safetensors"

    @property
    def validation_scorer_path(self) -> Path:
        """The validation scorer; written only if it differs from the test scorer."""
        return self.path / "validated.safetensors"

    @property
    def conversion_path(self) -> Path:
        return self.path / "conversion.json"

    @property
    def rules_path(self) -> Path:
        return self.path / "rules.json"

    @property
    def checkpoint_path(self) -> Path:
        return self.path / "progress.safetensors"

    @property
    def result_path(self) -> Path:
        return self.path / "result.json"

    @property
    def source_path(self) -> Path:
        return self.path / "source.json"

    @property
    def log_path(self) -> Path:
        return self.path / "run.log"


def write_config(path: Path, options: RunOptions, comment: str = "") -> None:
    """Write `options` as a YAML config file that starts with `comment`."""
    settings = options.dump_settings()
    text = yaml.safe_dump(settings, sort_keys=False, default_flow_style=None, allow_unicode=True)
    write_text(path, comment + text)
