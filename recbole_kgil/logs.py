"""Log handlers and progress reports."""

import logging
import sys
import threading
import time
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from tqdm import tqdm

PROGRESS_INTERVAL_SECONDS = 30.0
_PACKAGE_LOGGER = logging.getLogger("recbole_kgil")

Element = TypeVar("Element")


class _TqdmHandler(logging.Handler):
    """Writes to standard error without breaking an active progress bar."""

    def emit(self, record: logging.LogRecord) -> None:
        tqdm.write(self.format(record), sys.stderr)


class _LogFileHandler(logging.FileHandler):
    """Ignores write errors: on a full disk, the write of a result reports the error."""

    def handleError(self, record: logging.LogRecord) -> None:
        if not isinstance(sys.exception(), OSError):
            super().handleError(record)

    def close(self) -> None:
        with suppress(OSError):
            super().close()


@contextmanager
def _attach_handler(handler: logging.Handler) -> Iterator[None]:
    level, propagate = _PACKAGE_LOGGER.level, _PACKAGE_LOGGER.propagate
    _PACKAGE_LOGGER.setLevel(logging.DEBUG)
    _PACKAGE_LOGGER.propagate = False
    _PACKAGE_LOGGER.addHandler(handler)
    try:
        yield
    finally:
        _PACKAGE_LOGGER.removeHandler(handler)
        _PACKAGE_LOGGER.setLevel(level)
        _PACKAGE_LOGGER.propagate = propagate
        handler.close()


def log_to_console(show_progress: bool = True) -> AbstractContextManager[None]:
    """Return a context that logs to standard error: from INFO, or else from WARNING."""
    return _attach_handler(_TqdmHandler(logging.INFO if show_progress else logging.WARNING))


def log_to_file(path: Path) -> AbstractContextManager[None]:
    """Return a context that appends records of all levels to `path`, with timestamps."""
    handler = _LogFileHandler(path, encoding="utf-8")
    handler.setFormatter(logging.Formatter("%(asctime)s %(message)s"))
    return _attach_handler(handler)


@contextmanager
def suppress_info_logs(name: str) -> Iterator[None]:
    """Drop the records below WARNING of the logger `name` and its children."""
    logger = logging.getLogger(name)
    level = logger.level
    logger.setLevel(logging.WARNING)
    try:
        yield
    finally:
        logger.setLevel(level)


@contextmanager
def log_stage(name: str) -> Iterator[None]:
    """Log a stage's start, its elapsed time at intervals, and its duration, at DEBUG level."""
    start, finished = time.perf_counter(), threading.Event()

    def log_elapsed_time() -> None:
        while not finished.wait(PROGRESS_INTERVAL_SECONDS):
            _PACKAGE_LOGGER.debug("%s: running for %.0f s", name, time.perf_counter() - start)

    _PACKAGE_LOGGER.debug("%s: started", name)
    thread = threading.Thread(target=log_elapsed_time, daemon=True)
    thread.start()
    try:
        yield
    finally:
        finished.set()
        thread.join()
    _PACKAGE_LOGGER.debug("%s: finished in %.1f s", name, time.perf_counter() - start)


def track_progress(elements: Iterable[Element], name: str, total: int) -> Iterator[Element]:
    """Yield `elements`, and log at intervals how many of `total` are done, at DEBUG level."""
    last_report = time.perf_counter()
    for done_count, element in enumerate(elements, 1):
        yield element
        if (now := time.perf_counter()) - last_report >= PROGRESS_INTERVAL_SECONDS:
            _PACKAGE_LOGGER.debug("%s: %d of %d done", name, done_count, total)
            last_report = now
