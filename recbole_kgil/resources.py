"""The threads and memory of the process, within the limits of its cgroup."""

import ctypes
import gc
import math
import os
import platform
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Self

import psutil

if TYPE_CHECKING:  # serving does not import PyTorch
    import torch

_TRIM_THRESHOLD, _MMAP_MAX = -1, -4  # parameters of glibc's mallopt
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None
_CGROUP_MEMBERSHIP = Path("/proc/self/cgroup")
_CGROUP_ROOT = Path("/sys/fs/cgroup")
# For cgroup v2 and v1: the limit's file, the usage's file, and the page cache's key in memory.stat.
_MEMORY_FILES = (
    ("memory.max", "memory.current", "file"),
    ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_cache"),
)


def _read_words(path: Path) -> list[str]:
    """Return the words of a kernel file, or none if it cannot be read."""
    try:
        return path.read_text().split()
    except OSError:
        return []


def _find_cgroup_directories(controller: str) -> Iterator[Path]:
    """Yield the process's cgroup directory and its ancestors, whose limits all apply."""
    for line in _read_words(_CGROUP_MEMBERSHIP):
        controllers, _, group = line.partition(":")[2].partition(":")
        if group and (not controllers or controller in controllers.split(",")):  # none in v2
            relative_path = Path(group.lstrip("/"))
            for path in relative_path, *relative_path.parents:
                yield _CGROUP_ROOT / controllers / path


def _read_memory_limits() -> Iterator[tuple[int, int]]:
    """Yield the limit and the usage without page cache, in bytes, of each limited cgroup."""
    for directory in _find_cgroup_directories("memory"):
        for limit_file, usage_file, cache_key in _MEMORY_FILES:
            values = _read_words(directory / limit_file) + _read_words(directory / usage_file)
            if len(values) == 2 and values[0].isdecimal():
                words = _read_words(directory / "memory.stat")
                statistics = dict(zip(words[::2], words[1::2], strict=True))
                yield int(values[0]), int(values[1]) - int(statistics.get(cache_key, 0))


def get_total_memory() -> int:
    """Return the bytes of memory that the process may use: the machine's, or the cgroup's limit."""
    return min([psutil.virtual_memory().total, *(limit for limit, _ in _read_memory_limits())])


def get_available_memory() -> int:
    """Return the bytes of memory that the process can still allocate."""
    unused = [max(limit - usage, 0) for limit, usage in _read_memory_limits()]
    return min([psutil.virtual_memory().available, *unused])


@cache
def _read_cpu_quotas() -> list[int]:
    """Return the CPU quota of each limited cgroup, rounded up to whole cores."""
    quotas = []
    for directory in _find_cgroup_directories("cpu"):
        names = "cpu.max", "cpu.cfs_quota_us", "cpu.cfs_period_us"  # v2 has both values in one file
        values = [word for name in names for word in _read_words(directory / name)]
        if len(values) == 2 and values[0].isdecimal():
            quotas.append(math.ceil(int(values[0]) / int(values[1])))
    return quotas


def get_cpu_count() -> int:
    """Return the number of cores that the process may use, by its affinity and CPU quota."""
    has_affinity = hasattr(os, "sched_getaffinity")
    core_count = len(os.sched_getaffinity(0)) if has_affinity else os.cpu_count() or 1
    return min([core_count, *_read_cpu_quotas()])


def release_freed_pages() -> None:
    """Return freed heap pages to the operating system. Call it between stages."""
    if _GLIBC:
        _GLIBC.malloc_trim(0)


@contextmanager
def _reuse_large_blocks() -> Iterator[None]:
    """Keep the pages of freed tensors for the next training step, and release them on exit.

    glibc maps every large block anew, and the page faults cost more than a step's arithmetic.
    Other allocators already keep the pages.
    """
    if not _GLIBC:
        yield
        return
    release_freed_pages()
    _GLIBC.mallopt(_MMAP_MAX, 0)
    _GLIBC.mallopt(_TRIM_THRESHOLD, -1)
    try:
        yield
    finally:
        _GLIBC.mallopt(_MMAP_MAX, 65536)
        _GLIBC.mallopt(_TRIM_THRESHOLD, 1 << 26)
        release_freed_pages()


@contextmanager
def configure_compute(threads: int | None = None) -> Iterator[None]:
    """Set PyTorch's thread count and tune the allocator, and restore both on exit.

    Args:
        threads: The thread count. None keeps PyTorch's, up to `get_cpu_count()`.
    """
    import torch

    previous_threads = torch.get_num_threads()
    torch.set_num_threads(threads or min(previous_threads, get_cpu_count()))
    try:
        with _reuse_large_blocks():
            yield
    finally:
        torch.set_num_threads(previous_threads)


def get_device_memory(device: "torch.device") -> int:
    """Return the total memory of `device` in bytes."""
    if device.type == "cuda":
        import torch

        return torch.cuda.get_device_properties(device).total_memory
    return get_total_memory()


def get_peak_memory_mb() -> int:
    """Return the peak resident set size of this process in MB."""
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset >> 20
    if sys.platform == "linux":  # getrusage would include the parent's peak
        with open("/proc/self/status") as status:
            return next(int(line.split()[1]) for line in status if line.startswith("VmHWM")) >> 10
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 20


class MemoryMonitor:
    """Samples the resident set size during a `with` block, and keeps its maximum in `peak_mb`."""

    SAMPLE_INTERVAL_SECONDS = 0.02

    def __enter__(self) -> Self:
        gc.collect()
        self.peak_mb, self._finished = 0, threading.Event()
        self._thread = threading.Thread(target=self._sample_memory, daemon=True)
        self._thread.start()
        return self

    def _sample_memory(self) -> None:
        process = psutil.Process()
        while not self._finished.wait(self.SAMPLE_INTERVAL_SECONDS) or not self.peak_mb:
            self.peak_mb = max(self.peak_mb, process.memory_info().rss >> 20)

    def __exit__(self, *_: object) -> None:
        self._finished.set()
        self._thread.join()
