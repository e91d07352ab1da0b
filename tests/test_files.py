"""Atomic writes, tensor files, log files and cgroup limits."""

import errno
import logging
import os
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as numpy_strategies
from safetensors.numpy import load_file

from recbole_kgil import logs, resources
from recbole_kgil.errors import DataError, RunError
from recbole_kgil.files import atomic_write, write_text
from recbole_kgil.store import tensors

MB = 1 << 20


def test_a_failed_write_keeps_the_earlier_file_and_names_it():
    write_text(Path("lists.csv"), "earlier")
    for target in "lists.csv", "new/nested/lists.csv":
        with (
            pytest.raises(OSError, match=f"No space.*'{target}'"),
            atomic_write(Path(target)) as path,
        ):
            path.write_text("incomplete")
            raise OSError(errno.ENOSPC, "No space left on device", str(path))
    assert os.listdir() == ["lists.csv"] and Path("lists.csv").read_text() == "earlier"


def test_content_is_synced_before_the_rename_and_the_parent_after_it(monkeypatch):
    target, synced = Path("run"), []
    monkeypatch.setattr(
        os, "fsync", lambda fd: synced.append((os.fstat(fd).st_ino, target.exists()))
    )
    with atomic_write(target) as path:
        (path / "nested").mkdir(parents=True)
        (path / "nested" / "file").write_text("content")
    expected = {(path.stat().st_ino, False) for path in [target, *target.rglob("*")]}
    assert set(synced) == expected | {(Path().stat().st_ino, True)}


def test_a_write_removes_the_leftovers_of_killed_processes_only():
    for abandoned in Path(".yesterday.0123abcd.partial"), Path("today"):
        abandoned.mkdir()
        (abandoned / ".lock").touch()
    Path(".not-ours.0123abcd.partial").mkdir()
    with atomic_write(Path("concurrent")) as concurrent_path:
        concurrent_path.write_text("in progress")
        with atomic_write(Path("today")) as path:
            path.mkdir()
            (path / "file").touch()
    assert sorted(os.listdir()) == [".not-ours.0123abcd.partial", "concurrent", "today"]
    assert os.listdir("today") == ["file"] and Path("concurrent").read_text() == "in progress"


@pytest.mark.parametrize("min_mapped_bytes", [0, MB])
@given(
    arrays=st.lists(
        numpy_strategies.arrays(
            st.sampled_from(["?", "u1", "i1", "i2", "i4", "i8", "u8", "f2", "f4", "f8"]),
            numpy_strategies.array_shapes(min_dims=0, min_side=0),
        )
    )
)
def test_loaded_arrays_equal_those_of_the_safetensors_library(
    monkeypatch, min_mapped_bytes, arrays
):
    monkeypatch.setattr(tensors, "MIN_MAPPED_BYTES", min_mapped_bytes)
    tensors.save_tensors(Path("file"), {"arrays": arrays, "text": "é"})
    loaded, expected = tensors.load_tensors(Path("file")), load_file("file")
    assert (loaded["text"], len(loaded["arrays"])) == ("é", len(arrays))
    for index, array in enumerate(loaded["arrays"]):
        np.testing.assert_array_equal(array, expected[f"/arrays/{index}"], strict=True)
        np.testing.assert_array_equal(array, arrays[index], strict=True)
        assert type(array) is np.ndarray and array.flags.writeable and array.flags.aligned


def test_a_large_file_is_mapped_copy_on_write_and_still_verified(monkeypatch):
    monkeypatch.setattr(tensors, "MIN_MAPPED_BYTES", MB)
    path = Path("large.safetensors").resolve()
    tensors.save_tensors(path, {"table": np.zeros(MB, np.int32)})
    table = tensors.load_tensors(path)["table"]
    assert str(path) in {mapping.path for mapping in psutil.Process().memory_maps()}
    table[0] = 1
    assert not tensors.load_tensors(path)["table"].any()
    with open(path, "r+b") as file:
        file.seek(2 * MB)
        file.write(b"\x01")
    with pytest.raises(RunError, match="checksum"):
        tensors.load_tensors(path)


def test_long_stages_report_progress_in_the_log_file(monkeypatch):
    monkeypatch.setattr(logs, "PROGRESS_INTERVAL_SECONDS", 0.001)
    path = Path("run.log")
    with logs.log_to_file(path), logs.log_stage("Ranking"):
        for _ in logs.track_progress(range(2), "Blocks", 2):
            time.sleep(0.002)
        for _ in range(10_000):
            if "Ranking: running for" in path.read_text():
                break
            time.sleep(0.002)
    for line in "Ranking: started", "Blocks: 2 of 2", "Ranking: running for", "Ranking: finished":
        assert line in path.read_text()


def test_a_full_disk_does_not_fail_the_log_file(capsys):
    with logs.log_to_file(Path("/dev/full")):
        logging.getLogger("recbole_kgil.runs").info("epoch 1")
    assert capsys.readouterr().err == ""


@pytest.mark.parametrize(
    ("membership", "files"),
    [
        (
            "0::/service/job",
            {
                "service/memory.max": 100 * MB,
                "service/memory.current": 70 * MB,
                "service/memory.stat": f"anon {40 * MB}\nfile {30 * MB}",
                "service/cpu.max": "150000 100000",
                "service/job/memory.max": "max",
                "service/job/memory.current": MB,
                "service/job/cpu.max": "max 100000",
            },
        ),
        (
            "4:memory:/docker/1\n3:cpu,cpuacct:/docker/1",  # a container sees its group as the root
            {
                "memory/memory.limit_in_bytes": 100 * MB,
                "memory/memory.usage_in_bytes": 70 * MB,
                "memory/memory.stat": f"cache 1\ntotal_cache {30 * MB}",
                "cpu,cpuacct/cpu.cfs_quota_us": 150000,
                "cpu,cpuacct/cpu.cfs_period_us": 100000,
            },
        ),
    ],
    ids=["v2", "v1"],
)
def test_limits_follow_the_cgroup(monkeypatch, membership, files):
    for name, content in {"membership": membership, **files}.items():
        write_text(Path(name), f"{content}\n")
    monkeypatch.setattr(resources, "_CGROUP_ROOT", Path())
    monkeypatch.setattr(resources, "_CGROUP_MEMBERSHIP", Path("membership"))
    monkeypatch.setattr(resources, "_read_cpu_quotas", resources._read_cpu_quotas.__wrapped__)
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64))
    assert (resources.get_total_memory(), resources.get_available_memory()) == (100 * MB, 60 * MB)
    assert resources.get_cpu_count() == 2


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("postgresql://ada:s3@cret@db/shop", "postgresql://ada:***@db/shop"),
        ("postgresql:/ada:secret@db is missing", "postgresql:/ada:***@db is missing"),
        ("mysql://db/shop?Password=secret&ssl=1", "mysql://db/shop?Password=***&ssl=1"),
        ("http://host:8000/a and ada@example.com", "http://host:8000/a and ada@example.com"),
    ],
)
def test_error_messages_have_no_database_password(text, expected):
    assert str(DataError(text)) == expected
