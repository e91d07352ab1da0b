"""The decorators that compile and cache kernels."""

import hashlib
import inspect
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import numba
from filelock import FileLock
from numba.core import caching

_SOURCES = sorted(Path(__file__).parent.glob("*.py"))
_SOURCE_HASH = hashlib.sha256(b"".join(path.read_bytes() for path in _SOURCES)).hexdigest()


class _ReadOnlyLocator(caching.InTreeCacheLocator):
    """The last locator tried, so that a kernel has a cache where no directory is writable."""

    def ensure_cache_path(self) -> None:
        """Skip numba's check that the directory is writable."""


class _KernelCacheImpl(caching.CompileResultCacheImpl):
    _locator_classes = [*caching.CompileResultCacheImpl._locator_classes, _ReadOnlyLocator]


class _KernelCache(caching.FunctionCache):
    """numba's cache, with four changes.

    Writes hold a lock, or two processes could store different signatures in one file. A full disk
    or a damaged file is a cache miss. A change to any file of this package invalidates every entry,
    since kernels inline functions from other files. Read-only directories are searched too.
    """

    _impl_class = _KernelCacheImpl

    def __init__(self, function: Callable[..., Any]) -> None:
        super().__init__(function)
        self._cache_file._source_stamp = _SOURCE_HASH
        locators = [caching.InTreeCacheLocator, caching.UserWideCacheLocator]
        if numba.config.CACHE_DIR:
            locators = [caching.UserProvidedCacheLocator]
        source_path = inspect.getfile(function)
        directories = [locator(function, source_path).get_cache_path() for locator in locators]
        self._readable_files = [
            caching.IndexDataCacheFile(directory, self._impl.filename_base, _SOURCE_HASH)
            for directory in dict.fromkeys([self.cache_path, *directories])
        ]

    def load_overload(self, sig: Any, target_context: Any) -> Any:
        target_context.refresh()
        key = self._index_key(sig, target_context.codegen())
        for cache_file in self._readable_files:
            with suppress(Exception):  # unpickling a damaged file can raise anything
                if (data := cache_file.load(key)) is not None:
                    compiled = self._impl.rebuild(target_context, data)
                    if compiled.signature.args == tuple(sig):
                        return compiled
        return None

    def save_overload(self, sig: Any, data: Any) -> None:
        with suppress(OSError), FileLock(Path(self.cache_path, "kernels.lock")):
            try:
                super().save_overload(sig, data)
            except Exception:  # the index file is damaged
                self.flush()


def _create_jit_decorator(**options: Any) -> Callable[[Callable[..., Any]], Any]:
    def compile_function(function: Callable[..., Any]) -> Any:
        # The numpy error model leaves division unchecked.
        compiled = numba.njit(function, nogil=True, error_model="numpy", **options)
        with suppress(RuntimeError):  # NUMBA_CACHE_LOCATOR_CLASSES names no usable locator
            compiled._cache = _KernelCache(function)
        return compiled

    return compile_function


parallel_kernel = _create_jit_decorator(parallel=True)
serial_kernel = _create_jit_decorator()
inline_kernel = _create_jit_decorator(inline="always")
