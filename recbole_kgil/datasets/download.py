"""Downloading a catalogue data set into the user's cache, atomically."""

import hashlib
import http.client
import json
import logging
import os
import shutil
import urllib.error
import urllib.request
from pathlib import Path

from filelock import FileLock
from platformdirs import user_cache_path
from tqdm import tqdm
from urllib3 import HTTPResponse, Retry
from urllib3.exceptions import InvalidHeader

from recbole_kgil.datasets.catalogue import CATALOGUE, TERMS, CatalogueEntry
from recbole_kgil.datasets.description import read_conversion
from recbole_kgil.errors import DataError
from recbole_kgil.files import atomic_write, remove_path
from recbole_kgil.ingest.kgat import convert_kgat
from recbole_kgil.ingest.sequences import convert_sequences, find_sequence_file

HOST = "https://raw.githubusercontent.com"
MAX_DOWNLOAD_BYTES = 2**30  # of one file
TIMEOUT_SECONDS = 15
MAX_RETRY_AFTER_SECONDS = 120
RETRY = Retry(total=4, backoff_factor=1, status_forcelist=(408, 429, 500, 502, 503, 504))

logger = logging.getLogger(__name__)


def _build_url(entry: CatalogueEntry, file_name: str) -> str:
    host = os.environ.get("RECBOLE_KGIL_MIRROR", HOST).rstrip("/")
    return f"{host}/{entry.repository}/{entry.commit}/{entry.directory}/{file_name}"


def _compute_blob_id(path: Path) -> str:
    """Return what `git hash-object` prints."""
    header = b"blob %d\0" % path.stat().st_size
    with open(path, "rb") as file:
        return hashlib.file_digest(file, lambda: hashlib.sha1(header)).hexdigest()


def _transfer_file(url: str, target: Path, blob_id: str, show_progress: bool) -> None:
    """Make one attempt. urllib is the transport because it handles proxies and file: URLs."""
    with (
        urllib.request.urlopen(url, timeout=TIMEOUT_SECONDS) as response,
        atomic_write(target) as temporary,
    ):
        size = int(response.headers.get("Content-Length") or 0)
        style = {"unit": "B", "unit_scale": True, "disable": not show_progress}
        with open(temporary, "wb") as file, tqdm(desc=target.name, total=size, **style) as bar:
            while chunk := response.read(1 << 18):
                bar.update(file.write(chunk))
                if max(file.tell(), size) > MAX_DOWNLOAD_BYTES:
                    raise ValueError(f"it is over the limit of {MAX_DOWNLOAD_BYTES:,} bytes")
        if _compute_blob_id(temporary) != blob_id:
            if temporary.stat().st_size == size:
                raise ValueError("its checksum is wrong, so it was modified")
            raise http.client.HTTPException("it is truncated, and its checksum is wrong")


def _download_file(url: str, target: Path, blob_id: str, show_progress: bool) -> None:
    """Download `url` unless `target` already has its checksum, with retries under `RETRY`."""
    retry = RETRY
    while not target.exists() or _compute_blob_id(target) != blob_id:
        try:
            return _transfer_file(url, target, blob_id, show_progress)
        except (OSError, http.client.HTTPException) as error:
            response = HTTPResponse()
            if isinstance(error, urllib.error.HTTPError):
                response = HTTPResponse(status=error.code, headers=dict(error.headers))
                delay = retry.get_retry_after(response) or 0
                is_transient = (
                    retry.is_retry("GET", error.code) and delay <= MAX_RETRY_AFTER_SECONDS
                )
            elif isinstance(error, urllib.error.URLError):  # without a network, fail at once
                is_transient = isinstance(error.reason, ConnectionResetError)
            else:
                is_transient = not isinstance(error, OSError) or isinstance(
                    error, ConnectionError | TimeoutError
                )
            if not (is_transient and retry.total):
                raise
            logger.warning("%s: %s. Retrying.", target.name, error)
            retry = retry.increment("GET", url)
            retry.sleep(response)


def _download_files(name: str, directory: Path, show_progress: bool) -> None:
    entry = CATALOGUE[name]
    logger.warning("Downloading %s from github.com/%s.\n%s", entry.credit, entry.repository, TERMS)
    for file_name, blob_id in entry.files.items():
        try:
            url = _build_url(entry, file_name)
            _download_file(url, directory / file_name, blob_id, show_progress)
        except (OSError, ValueError, http.client.HTTPException, InvalidHeader) as error:
            directory.mkdir(exist_ok=True)
            missing = [other for other in entry.files if not (directory / other).exists()]
            urls = "".join(f"  {_build_url(entry, other)}\n" for other in missing or [file_name])
            raise DataError(
                f"Could not download {file_name} of {name}: {error}. Run the command again, or"
                f" first save these files in {directory}:\n{urls}--dataset=ml-100k needs no"
                " download."
            ) from None


def _convert_files(name: str, source: Path, target: Path) -> None:
    entry = CATALOGUE[name]
    target.mkdir()
    if entry.is_atomic:
        for file_name in entry.files:
            shutil.copyfile(source / file_name, target / f"{name}.{file_name.partition('.')[2]}")
    elif sequence_file := find_sequence_file(source):
        convert_sequences(sequence_file, target, name)
    else:
        convert_kgat(
            source, target, name, "utf-8", entry.tails, entry.is_ordered, entry.item_heads_only
        )


def download_dataset(name: str, show_progress: bool) -> Path:
    """Return the cache directory of a catalogue data set, which is downloaded on first use.

    Args:
        name: A key of `CATALOGUE`.
        show_progress: Whether to show a progress bar for each file.

    Raises:
        DataError: If a file cannot be downloaded. The completed files are kept for the next call.
    """
    entry = CATALOGUE[name]
    cache = Path(os.environ.get("RECBOLE_KGIL_CACHE") or user_cache_path("recbole-kgil"))
    unordered = cache / f"{name}-{entry.commit[:8]}"
    target = cache / f"{unordered.name}-ordered" if entry.is_ordered else unordered
    if target.is_dir():
        return target
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(cache / f"{name}.lock"):
        if target.is_dir():  # another process downloaded it while this one waited
            return target
        if conversion := read_conversion(unordered, name):
            # Release 0.3 cached the rows in the same order, but did not mark them as ordered.
            with atomic_write(target) as temporary:
                shutil.copytree(unordered, temporary)
                (temporary / f"{name}.json").write_text(json.dumps(conversion | {"ordered": True}))
            return target
        downloads = cache / f"{unordered.name}.download"
        _download_files(name, downloads, show_progress)
        with atomic_write(target) as temporary:
            _convert_files(name, downloads, temporary)
        remove_path(downloads)
    return target
