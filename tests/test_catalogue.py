"""The catalogue, served from a loopback server."""

import functools
import hashlib
import http.server
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest
import urllib3.util.retry
from event_logs import list_split_rows, load_split_dataset
from helpers import write_dataset

import recbole_kgil
from recbole_kgil.datasets import download
from recbole_kgil.datasets.catalogue import CATALOGUE, CatalogueEntry
from recbole_kgil.errors import DataError

FILES = {
    "train.txt": b"0 2 1 1 0\n1 2 4\n2\n",
    "test.txt": b"0 4\n2 0\n",
    "kg_final.txt": b"0 0 5\n3 1 6\n6 1 4\n",
}


@pytest.fixture
def publish(tmp_path, monkeypatch):
    """A function that serves files as the catalogue's data set `public`, and returns the requests.

    `failures` answer the first requests for test.txt: a status with its Retry-After header. The
    status 200 has a truncated body.
    """
    requests, pending_failures = [], []

    class Handler(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.path)

        def do_GET(self):
            if not pending_failures or not self.path.endswith("test.txt"):
                return super().do_GET()
            status, retry_after = pending_failures.pop(0)
            self.send_response(status)
            self.send_header("Content-Length", "100")
            if retry_after:
                self.send_header("Retry-After", retry_after)
            self.end_headers()
            self.wfile.write(b"0 4")

    def publish_files(files, served=None, failures=(), **fields):
        pending_failures.extend(failures)
        directory = tmp_path / "site/owner/repo/c0ffee/data"
        directory.mkdir(parents=True, exist_ok=True)
        for name, content in (files | (served or {})).items():
            if content is not None:
                (directory / name).write_bytes(content)
        blobs = {
            name: hashlib.sha1(b"blob %d\0%b" % (len(content), content)).hexdigest()
            for name, content in files.items()
        }
        entry = CatalogueEntry("A. Author", "owner/repo", "c0ffee", "data", blobs, **fields)
        monkeypatch.setitem(CATALOGUE, "public", entry)
        return requests

    handler = functools.partial(Handler, directory=tmp_path / "site")
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        monkeypatch.setenv("RECBOLE_KGIL_MIRROR", f"http://127.0.0.1:{server.server_port}")
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        yield publish_files
        server.shutdown()


@pytest.fixture
def delays(monkeypatch):
    """The seconds that retries would have slept."""
    slept = []
    clock = SimpleNamespace(sleep=slept.append, time=lambda: 0)
    monkeypatch.setattr(urllib3.util.retry, "time", clock)
    return slept


def test_first_use_downloads_once_with_terms_and_progress(publish, capsys, tmp_path):
    requests = publish(FILES)
    assert recbole_kgil.check("public").interactions == 7
    output = capsys.readouterr().err
    assert "A. Author" in output and "non-commercial" in output and "kg_final.txt: 100%" in output
    assert recbole_kgil.check("public").triplets == 3
    assert len(requests) == len(FILES) and not any((tmp_path / "cwd").iterdir())


def test_concurrent_first_uses_share_one_download(publish):
    requests = publish(FILES)
    with ThreadPoolExecutor(2) as pool:
        directories = set(pool.map(lambda _: download.download_dataset("public", False), range(2)))
    assert len(directories) == 1 and len(requests) == len(FILES)


@pytest.mark.parametrize(
    "files",
    [
        {"theirs.inter": b"user_id\titem_id\n" + b"".join(b"u\t%d\n" % n for n in range(7))},
        {"Toys.txt": b"1 1 2 3 4\n2 3 1 5\n", "Toys_item2attributes.json": b'{"1": [1, 2]}'},
    ],
    ids=["atomic", "sequences"],
)
def test_other_layouts_download(publish, files):
    publish(files)
    assert recbole_kgil.check("public").interactions == 7


def test_an_ordered_data_set_validates_on_each_users_last_item(publish):
    publish(FILES, is_ordered=True)
    splits = load_split_dataset({"dataset": "public"})
    train, valid, test = list_split_rows(splits)
    assert [row[:3] for row in train] == [("0", "2", 1 / 3), ("1", "2", 1 / 2), ("0", "1", 2 / 3)]
    assert [row[:3] for row in valid] == [("0", "0", 1), ("1", "4", 1)]
    assert splits.order == "time" and len(test) == 2 and splits.test.time.min() > 1
    for option in {"use_order": False}, {"protocol": "published"}:
        blind = load_split_dataset({"dataset": "public"}, **option)
        assert blind.order == "random" and blind.train.time is None


def test_a_cache_without_the_order_is_upgraded_without_a_download(publish, tmp_path):
    requests = publish(FILES)
    unordered = load_split_dataset({"dataset": "public"})
    record = tmp_path / "cache/public-c0ffee/public.json"
    metadata = json.loads(record.read_text())
    del metadata["ordered"]
    record.write_text(json.dumps(metadata))
    publish(FILES, is_ordered=True)
    assert load_split_dataset({"dataset": "public"}).order == "time"
    assert load_split_dataset({"dataset": "public"}, use_order=False).digest == unordered.digest
    assert len(requests) == len(FILES)


def test_an_entry_can_keep_only_the_triplets_of_items(publish):
    publish(FILES, item_heads_only=True)
    assert recbole_kgil.check("public").triplets == 2


def test_a_local_directory_takes_precedence(publish, tmp_path):
    requests = publish(FILES)
    for name in "public", "ml-100k":
        assert recbole_kgil.check(**write_dataset(tmp_path, name)).interactions == 63
    assert not requests


@pytest.mark.parametrize(("content", "cause"), [(b"0 4\n", "checksum is wrong"), (None, "404")])
def test_a_failed_download_can_be_completed_manually(publish, tmp_path, content, cause):
    publish(FILES, {"test.txt": content})
    with pytest.raises(DataError, match=cause) as failure:
        recbole_kgil.check("public")
    message, directory = str(failure.value), tmp_path / "cache/public-c0ffee.download"
    assert str(directory) in message and "ml-100k needs no download" in message
    assert [name for name in FILES if f"/c0ffee/data/{name}" in message] == [*FILES][1:]
    (directory / "test.txt").write_bytes(FILES["test.txt"])
    assert recbole_kgil.check("public").interactions == 7


def test_a_download_retries_and_respects_retry_after(publish, delays):
    failures = [(429, "30"), (503, None), (200, None), (503, "Thu, 01 Jan 1970 00:01:00 GMT")]
    requests = publish(FILES, failures=failures)
    assert recbole_kgil.check("public").interactions == 7
    assert delays == [30, 2, 4, 60] and len(requests) == len(FILES) + 4


@pytest.mark.parametrize("failures", [[(503, None)] * 5, [(429, "3600")], [(200, None)] * 5])
def test_completed_files_are_kept_for_the_next_attempt(publish, delays, tmp_path, failures):
    requests = publish(FILES, failures=failures)
    with pytest.raises(DataError, match=r"Could not download test\.txt"):
        recbole_kgil.check("public")
    assert len(requests) == 1 + len(failures)
    assert recbole_kgil.check("public").interactions == 7
    assert sum(path.endswith("train.txt") for path in requests) == 1
    assert not [*(tmp_path / "cache").glob("*.download")]


def test_a_download_over_the_limit_stops(publish, monkeypatch):
    monkeypatch.setattr(download, "MAX_DOWNLOAD_BYTES", 5)
    publish(FILES)
    with pytest.raises(DataError, match="over the limit"):
        recbole_kgil.check("public")


def test_an_unknown_name_gets_a_suggestion():
    with pytest.raises(DataError, match="Did you mean lastfm"):
        recbole_kgil.check("last-fm")
