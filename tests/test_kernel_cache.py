"""The kernel cache under concurrent writers, damage, read-only directories and upgrades."""

import importlib.util
import subprocess
import sys
from pathlib import Path

import numba
import pytest
from helpers import ROOT
from numba.core import caching

from recbole_kgil.kernels import jit

MODULE = """
from recbole_kgil.kernels.jit import serial_kernel

@serial_kernel
def double(value):
    return 2 * value
"""


@pytest.fixture(autouse=True)
def kernel_module(tmp_path, monkeypatch):
    Path("example.py").write_text(MODULE)
    monkeypatch.setattr(numba.config, "CACHE_DIR", "")
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "user-cache"))
    monkeypatch.delenv("NUMBA_CACHE_DIR", raising=False)


def count_cache_hits(monkeypatch, *values):
    """Import the module anew, call its kernel on each value, and return the cache hits."""
    specification = importlib.util.spec_from_file_location("example", Path("example.py").resolve())
    module = importlib.util.module_from_spec(specification)
    monkeypatch.setitem(sys.modules, "example", module)
    specification.loader.exec_module(module)
    assert [module.double(value) for value in values] == [2 * value for value in values]
    return sum(module.double.stats.cache_hits.values())


def test_concurrent_compiles_are_both_kept_and_damaged_files_are_misses(monkeypatch):
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    scripts = [f"import example; example.double({value})" for value in (3, 0.5)]
    processes = [subprocess.Popen([sys.executable, "-c", script]) for script in scripts]
    assert [process.wait() for process in processes] == [0, 0]
    assert count_cache_hits(monkeypatch, 3, 0.5) == 2
    first, second = Path().rglob("*.nbc")
    content = first.read_bytes()
    first.write_bytes(content[:100])
    second.write_bytes(content)  # a valid kernel for the other signature
    assert count_cache_hits(monkeypatch, 3, 0.5) == 0


@pytest.mark.parametrize("cache_directory", ["", "configured"])
@pytest.mark.parametrize("is_user_cache_writable", [False, True])
def test_a_read_only_cache_is_used(monkeypatch, cache_directory, is_user_cache_writable):
    def check_writable(locator):  # permission bits would not stop a test that runs as root
        if not (is_user_cache_writable and isinstance(locator, caching.UserWideCacheLocator)):
            raise PermissionError
        ensure_cache_path(locator)

    ensure_cache_path = caching._CacheLocator.ensure_cache_path
    monkeypatch.setattr(numba.config, "CACHE_DIR", cache_directory)
    assert count_cache_hits(monkeypatch, 3) == 0
    monkeypatch.setattr(caching._CacheLocator, "ensure_cache_path", check_writable)
    assert count_cache_hits(monkeypatch, 3, 0.5) == 1


def test_kernels_run_where_no_cache_can_be_written(tmp_path, monkeypatch):
    for path in Path("__pycache__"), tmp_path / "user-cache":
        path.touch()
    assert [count_cache_hits(monkeypatch, 3) for _ in range(2)] == [0, 0]


def test_a_change_to_any_kernel_file_invalidates_the_cache(monkeypatch):
    assert [count_cache_hits(monkeypatch, 3) for _ in range(2)] == [0, 1]
    assert ROOT / "recbole_kgil" / "kernels" / "simd.py" in jit._SOURCES
    monkeypatch.setattr(jit, "_SOURCE_HASH", "after an upgrade")
    assert count_cache_hits(monkeypatch, 3) == 0
