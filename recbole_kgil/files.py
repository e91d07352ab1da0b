"""Atomic, durable writes of files and directories."""

import errno
import os
import re
import shutil
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import FileLock

LOCK_FILE_NAME = ".lock"  # locked by the process that writes to its directory


@contextmanager
def atomic_write(target: Path) -> Iterator[Path]:
    """Yield a temporary path, and rename the file or directory written there to `target`.

    The content is synced to disk before the rename, and the rename after it. The temporary path is
    inside a locked staging directory beside `target`. Unlocked staging directories, which killed
    processes have left there, are removed first.

    Args:
        target: The final path. A file replaces an existing file; a directory replaces only an
            unused directory. Missing parents are created, and removed again on failure.

    Raises:
        OSError: The write failed. `target` is unchanged, and the error names it.
    """
    new_parents = [parent for parent in target.parents if not parent.exists()]
    staging = target.with_name(f".{target.name}.{uuid.uuid4().hex[:8]}.partial")
    temporary_path = staging / target.name
    try:
        target.parent.mkdir(parents=True, exist_ok=True)
        for sibling in filter(is_temporary_path, target.parent.glob(".*.partial")):
            _remove_if_abandoned(sibling)
        staging.mkdir()
        with FileLock(staging / LOCK_FILE_NAME):
            yield temporary_path
            for path in temporary_path, *temporary_path.rglob("*"):
                _sync_path(path)
            if temporary_path.is_dir() and is_unused_path(target):
                _remove_if_abandoned(target)
            os.replace(temporary_path, target)
        for path in target, *new_parents:
            _sync_path(path.parent)
    except OSError as error:
        if error.filename is not None and staging.name not in str(error.filename):
            raise
        cause = error.strerror or f"{error}; is the disk full?"
        raise OSError(error.errno or errno.EIO, cause, str(target)) from error
    finally:
        shutil.rmtree(staging, ignore_errors=True)
        with suppress(OSError):  # rmdir fails if the write succeeded
            for parent in new_parents:
                parent.rmdir()


def _sync_path(path: Path) -> None:
    """Flush a file's content or a directory's entries to disk."""
    is_windows = os.name == "nt"  # it syncs only descriptors that are writable, so no directory
    if is_windows and path.is_dir():
        return
    descriptor = os.open(path, os.O_RDWR if is_windows else os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _remove_if_abandoned(directory: Path) -> None:
    """Remove `directory` if it has a lock file that no process holds."""
    lock_path = directory / LOCK_FILE_NAME
    with suppress(OSError):  # includes filelock.Timeout
        if lock_path.exists():
            with FileLock(lock_path, blocking=False):
                shutil.rmtree(directory, ignore_errors=True)


def is_temporary_path(path: Path) -> bool:
    """Return whether `path` is named like a staging directory of `atomic_write`."""
    return bool(re.fullmatch(r"\..+\.[0-9a-f]{8}\.partial", path.name))


def is_unused_path(path: Path) -> bool:
    """Return whether `path` is absent, or contains only a lock file and temporary paths."""
    if not path.is_dir():
        return not path.exists()
    return all(child.name == LOCK_FILE_NAME or is_temporary_path(child) for child in path.iterdir())


def remove_path(path: Path) -> None:
    """Remove a file or a directory tree, if it exists."""
    if path.is_dir():
        shutil.rmtree(path)
    path.unlink(missing_ok=True)


def write_text(target: Path, text: str) -> None:
    """Write `text` to `target` atomically, as UTF-8."""
    with atomic_write(target) as temporary_path:
        temporary_path.write_text(text, encoding="utf-8")
