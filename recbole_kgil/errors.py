"""Errors that the user can fix. The command line prints them without a traceback."""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from difflib import get_close_matches

# The lengths are bounded, so that the time is linear in the length of a message.
_URL_PASSWORD = re.compile(r"(:/{1,2}[^\s:/@]{0,256}:)\S{0,1024}@")
_QUERY_PASSWORD = re.compile(r"\b(password|pwd)(=|%3D)[^\s&;#]+", re.IGNORECASE)
_OUT_OF_MEMORY_PATTERN = re.compile(
    "out of memory|can't allocate memory|not enough memory|ALLOC_FAILED|bad_alloc", re.IGNORECASE
)


def redact_passwords(text: str) -> str:
    """Return `text` with the passwords of database URLs replaced by asterisks."""
    return _QUERY_PASSWORD.sub(r"\1\2***", _URL_PASSWORD.sub(r"\1***@", text))


class KGILError(Exception):
    """Base class. The message states what is wrong, where, and the fix."""

    def __init__(self, message: str = "") -> None:
        super().__init__(redact_passwords(str(message)))


class OptionError(KGILError):
    """An unknown option, or an invalid value."""


class DataError(KGILError):
    """Input data that is missing, malformed or unusable."""


class RunError(KGILError):
    """A run directory that cannot be written or read."""


class TrainingError(KGILError):
    """A loss or a score that is not a finite number."""


class OutOfMemoryError(KGILError, MemoryError):
    """An allocation failed in host or GPU memory."""


@contextmanager
def translate_memory_errors() -> Iterator[None]:
    """Convert MemoryError, and PyTorch's RuntimeError for a failed allocation.

    Raises:
        OutOfMemoryError: In place of either. Its message suits every model and command.
    """
    try:
        yield
    except OutOfMemoryError:
        raise
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not _OUT_OF_MEMORY_PATTERN.search(str(error)):
            raise
        if re.search("CUDA|CUBLAS|CUSPARSE", str(error)):
            message = "The GPU is out of memory. Pass --use_gpu=false, or use less data."
        else:
            message = "The machine is out of memory. Raise its memory limit, or use less data."
        raise OutOfMemoryError(message) from error


def suggest_name(name: str, known_names: Iterable[str]) -> str:
    """Return " Did you mean X?" for the most similar known name, or "" if none is similar."""
    by_lowercase = {known.lower(): known for known in known_names}
    matches = get_close_matches(name.lower(), by_lowercase, n=1)
    return f" Did you mean {by_lowercase[matches[0]]}?" if matches else ""
