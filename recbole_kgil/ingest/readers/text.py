"""Text files as Arrow arrays of lines."""

import codecs
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from recbole_kgil.errors import DataError
from recbole_kgil.ingest.readers.compression import is_binary

MAX_LINE_LENGTH = 10_000_000  # characters; enough for a KGAT line with a million items
_CHUNK_CHARACTERS = 1 << 22


def filter_non_blank(
    texts: pa.Array, line_numbers: np.ndarray, trimmed: pa.Array
) -> tuple[pa.Array, np.ndarray]:
    """Return the elements of `texts` and `line_numbers` for which `trimmed` is not empty."""
    mask = pc.binary_length(trimmed).to_numpy() > 0
    return (texts, line_numbers) if mask.all() else (texts.filter(mask), line_numbers[mask])


def _drop_blank_lines(lines: pa.Array, line_offset: int) -> tuple[pa.Array, np.ndarray]:
    line_numbers = line_offset + 1 + np.arange(len(lines))
    return filter_non_blank(lines, line_numbers, pc.utf8_trim_whitespace(lines))


def iterate_lines(
    path: Path, encoding: str, chunk_characters: int | None = None
) -> Iterator[tuple[pa.Array, np.ndarray]]:
    """Yield the non-blank lines of a file in blocks, each with its one-based line numbers.

    Args:
        path: The text file.
        encoding: Its encoding. A byte-order mark is skipped.
        chunk_characters: The approximate size of a block.

    Raises:
        DataError: If the file cannot be read or decoded, or a line exceeds MAX_LINE_LENGTH.
    """
    is_utf8 = codecs.lookup(encoding).name == "utf-8"
    partial_line, line_count = "", 0
    try:
        with open(path, encoding="utf-8-sig" if is_utf8 else encoding) as file:
            while chunk := file.read(chunk_characters or _CHUNK_CHARACTERS):
                if "\0" in chunk:
                    raise UnicodeError
                text = partial_line + chunk
                lines = pc.split_pattern(pa.array([text], pa.large_string()), "\n").values
                if (
                    len(text) > MAX_LINE_LENGTH
                    and pc.max(pc.utf8_length(lines)).as_py() > MAX_LINE_LENGTH
                ):
                    raise DataError(
                        f"{path} has a line over the limit of {MAX_LINE_LENGTH:,} characters."
                    )
                yield _drop_blank_lines(lines[:-1], line_count)
                partial_line, line_count = lines[-1].as_py(), line_count + len(lines) - 1
    except UnicodeError:
        if is_binary(path):
            raise DataError(
                f"{path} is an archive, a workbook or Parquet, not text. Extract it or save it as"
                " CSV; convert also reads it with the correct suffix, such as .zip, .gz or .xlsx."
            ) from None
        raise DataError(
            f"{path} is not {encoding} text. Save it as UTF-8, or pass its encoding,"
            " as in --encoding=cp1252 or --encoding=utf-16."
        ) from None
    except OSError as error:
        raise DataError(f"Cannot read {path}: {error.strerror}.") from None
    yield _drop_blank_lines(pa.array([partial_line], pa.large_string()), line_count)


def read_lines(
    path: Path, encoding: str, max_lines: int | None = None
) -> tuple[pa.Array, np.ndarray]:
    """Return the first `max_lines` non-blank lines of a file, or all, and their line numbers."""
    blocks, line_count = [], 0
    for block in iterate_lines(path, encoding, max_lines and 1 << 18):
        blocks.append(block)
        line_count += len(block[0])
        if max_lines and line_count >= max_lines:
            break
    lines, line_numbers = zip(*blocks, strict=True)
    return pa.concat_arrays(lines)[:max_lines], np.concatenate(line_numbers)[:max_lines]


def read_ids(path: Path) -> list[str]:
    """Return the ids in a UTF-8 file with one id per line."""
    return pc.utf8_trim_whitespace(read_lines(path, "utf-8")[0]).to_pylist()
