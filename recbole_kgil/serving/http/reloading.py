"""The run that a server has loaded, and the switch to another when its path changes."""

import logging
import os
import time
from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import Literal, NamedTuple

from recbole_kgil.errors import KGILError, RunError
from recbole_kgil.resources import release_freed_pages
from recbole_kgil.serving import explaining
from recbole_kgil.serving.recommender import Recommender
from recbole_kgil.store.directory import RunDirectory

logger = logging.getLogger(__name__)


class RunVersion(NamedTuple):
    """Changes when a link is repointed, or a file that serving reads appears or is replaced."""

    directory: Path
    file_stamps: tuple[tuple[int, int], ...]  # inode and modification time; empty if no run


def _read_run_version(path: Path) -> RunVersion:
    run, stamps = RunDirectory(Path(os.path.realpath(path))), []
    for file in run.serving_scorer_path, run.data_path, run.model_path, run.result_path:
        with suppress(OSError):
            status = file.stat()
            stamps.append((status.st_ino, status.st_mtime_ns))
    return RunVersion(run.path, tuple(stamps))


class LoadedRun(NamedTuple):
    recommender: Recommender
    seconds_per_list: float  # CPU time, measured on loading


def _load_and_warm_up(directory: Path) -> LoadedRun:
    """Load a run, and make each kind of request once so that its kernels are loaded."""
    if not directory.is_dir():
        raise RunError(f"{directory} is missing. Pass a directory that a run wrote.")
    recommender = Recommender(directory, threads=1)
    recommender.warm_up()
    handler = recommender.get_handler()
    user = next(filter(None, islice(handler.users, 1, None)), "")
    item = handler.items[1]

    def rank_items(**keywords: object) -> None:
        list(handler.rank_items(recommender.build_query(**keywords), logger.debug))

    for keywords in (
        {"users": user, "history": item},
        {"basket": item},
        {"similar_to": item},
        {"users": user},
    ):
        with suppress(KGILError):  # not every model supports every request
            rank_items(**keywords, reasons=True)
    with suppress(KGILError):
        query = recommender.build_explain_query(user=user, item=item)
        explaining.build_explanation(handler, query, logger.debug)
    start = time.thread_time()
    rank_items(users=user)
    return LoadedRun(recommender, time.thread_time() - start)


class RunReloader:
    """Follows a path to each run that it names.

    A request reads `loaded_run` once, so that one run answers all of it.

    Args:
        path: The run directory, or a link to it.
        initial_run: The directory to load first, in place of `path`.
        on_switch: Called with the directory of each later run, once it is loaded.

    Raises:
        RunError: The first run cannot be loaded.
    """

    def __init__(
        self,
        path: Path,
        initial_run: Path | None = None,
        on_switch: Callable[[Path], None] | None = None,
    ) -> None:
        self._path, self._on_switch = path, on_switch
        self._loaded_version = _read_run_version(initial_run or path)
        self._attempted_version = self._polled_version = self._loaded_version
        self._has_just_switched = False
        self.loaded_run = _load_and_warm_up(self._loaded_version.directory)

    def reload_if_changed(self) -> Literal["done", "failed"] | None:
        """Load the run at the path if it has changed. Return the outcome, or None if it has not."""
        if self._has_just_switched:  # the requests that held the previous run have ended by now
            self._has_just_switched = False
            release_freed_pages()
        version = _read_run_version(self._path)
        previous_version, self._polled_version = self._polled_version, version
        if version == self._loaded_version:
            self._attempted_version = version
        # A swap in two steps has no run in between, so a missing run counts on the second poll.
        if version == self._attempted_version or (
            not version.file_stamps and version != previous_version
        ):
            return None
        self._attempted_version = version
        try:
            self.loaded_run = _load_and_warm_up(version.directory)
        except Exception as error:  # whatever the cause, the loaded run stays in service
            logger.error("Still serving %s: %s", self._loaded_version.directory.name, error)
            return "failed"
        self._loaded_version, self._has_just_switched = version, True
        logger.info("Now serving %s", version.directory)
        if self._on_switch is not None:
            self._on_switch(version.directory)
        return "done"
