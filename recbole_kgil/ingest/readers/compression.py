"""Decompression of input files to a temporary directory, up to a size limit."""

import bz2
import gzip
import lzma
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path, PurePosixPath
from typing import Any

import pyarrow as pa

from recbole_kgil.errors import DataError

# A file may decompress to MAX_DECOMPRESSED_BYTES, or to MAX_EXPANSION times its size if that is
# more. Real logs compress about 3 to 20 times, so only a decompression bomb reaches the limit.
MAX_DECOMPRESSED_BYTES = 2**31
MAX_EXPANSION = 50
DECOMPRESSION_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    lzma.LZMAError,
    EOFError,
    RuntimeError,
    OSError,
    ValueError,
)
_STREAM_OPENERS: dict[str, Callable[[Path], Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": partial(pa.input_stream, compression="zstd"),
}
COMPRESSED_SUFFIXES = (*_STREAM_OPENERS, ".zip")
_BINARY_SIGNATURES = (
    *(b"PK\x03\x04", b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd"),
    *(b"PAR1", b"\xd0\xcf\x11\xe0", b"7z\xbc\xaf"),
)


def is_binary(path: Path) -> bool:
    """Return whether a file starts with the signature of an archive, a workbook or Parquet."""
    with open(path, "rb") as file:
        return file.read(8).startswith(_BINARY_SIGNATURES)


def is_hidden(path: PurePosixPath | Path) -> bool:
    """Return whether a path is system metadata, such as .DS_Store, _SUCCESS or ~$book.xlsx."""
    return any(part.startswith((".", "_", "~$")) and part != ".." for part in path.parts)


def check_decompressed_size(path: Path, size: int, limit: int | None = None) -> None:
    """Raise DataError if `size` bytes exceed `limit`, by default the limit for the file `path`."""
    limit = limit or max(MAX_DECOMPRESSED_BYTES, MAX_EXPANSION * path.stat().st_size)
    if size > limit:
        raise DataError(
            f"{path} decompresses to more than the limit: at most {limit:,} bytes are read from"
            " this file. Pass it as plain CSV, or as a directory of smaller files."
        )


def _copy_stream(stream: Any, target: Path, source_path: Path) -> None:
    with stream, open(target, "wb") as file:
        while chunk := stream.read(1 << 22):
            check_decompressed_size(source_path, file.tell() + len(chunk))
            file.write(chunk)


def _extract_zip(path: Path, directory: Path) -> dict[str, Path]:
    files = {}
    with zipfile.ZipFile(path) as archive:
        check_decompressed_size(path, sum(member.file_size for member in archive.infolist()))
        for index, member in enumerate(archive.infolist()):
            member_path = PurePosixPath(member.filename)
            if not member.is_dir() and not is_hidden(member_path):
                target = directory / f"{index}{member_path.suffix}"  # prevents path traversal
                _copy_stream(archive.open(member), target, path)
                files[f"{path}/{member_path}"] = target
    return dict(sorted(files.items()))


@contextmanager
def open_decompressed(path: Path) -> Iterator[dict[str, Path]]:
    """Yield the files that `path` contains, by display name. An uncompressed file yields itself.

    Raises:
        DataError: If the file is corrupt or exceeds the size limit.
    """
    suffix = path.suffix.lower()
    if suffix not in COMPRESSED_SUFFIXES:
        yield {str(path): path}
        return
    with tempfile.TemporaryDirectory() as directory:
        try:
            if suffix == ".zip":
                files = _extract_zip(path, Path(directory))
            else:
                files = {str(path): Path(directory, path.stem)}
                _copy_stream(_STREAM_OPENERS[suffix](path), files[str(path)], path)
        except DECOMPRESSION_ERRORS as error:
            raise DataError(f"{path} cannot be decompressed: {error}.") from None
        try:
            yield files
        except DataError as error:  # messages name the user's file, not the temporary one
            message = str(error)
            for name, file in files.items():
                message = message.replace(str(file), name)
            raise DataError(message) from None
