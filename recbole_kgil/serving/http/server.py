"""Starting uvicorn, with one process or with several workers."""

import copy
import gc
import json
import logging
import multiprocessing
import os
import shutil
import signal
import socket
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import uvicorn
from fastapi import FastAPI
from uvicorn.config import LOGGING_CONFIG, STARTUP_FAILURE

from recbole_kgil.errors import OptionError, RunError
from recbole_kgil.files import write_text
from recbole_kgil.options.serving import ServerOptions
from recbole_kgil.registry import import_inherited_modules
from recbole_kgil.resources import release_freed_pages
from recbole_kgil.serving.http.app import create_app
from recbole_kgil.serving.http.reloading import RunReloader
from recbole_kgil.serving.http.timeouts import StallTimeoutProtocol

_WORKER_SETTINGS = "RECBOLE_KGIL_WORKER"  # the environment variable that configures a worker
_DRAIN_SECONDS = 30  # for requests in progress at shutdown
# Files in the workers' shared directory, beside their Prometheus counters.
_LAST_RUN, _STARTUP_ERROR = "last_run", "startup_error"

logger = logging.getLogger(__name__)


def _check_port_available(host: str, port: int) -> None:
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        socket.create_server((host, port), family=family).close()
    except (OSError, TypeError) as error:
        raise OptionError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --host or --port."
        ) from None


@contextmanager
def _override_environment(**values: str) -> Iterator[None]:
    previous = {name: os.environ[name] for name in values if name in os.environ}
    os.environ.update(values)
    try:
        yield
    finally:
        for name in values:
            del os.environ[name]
        os.environ.update(previous)


def _exit_with_parent(shared_directory: Path) -> None:
    """Wait for the parent process to die, and then shut this worker down gracefully."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    shutil.rmtree(shared_directory, ignore_errors=True)
    signal.raise_signal(signal.SIGTERM)


def create_worker_app() -> FastAPI:
    """Return a worker's app. uvicorn spawns the worker, and passes it only this function's name.

    A worker starts on the last run that any worker loaded, since the served link may have come to
    name a damaged run. If that fails, its exit status makes uvicorn stop, and not restart it.
    """
    settings = json.loads(os.environ[_WORKER_SETTINGS])
    shared_directory = Path(settings["shared_directory"])
    threading.Thread(target=_exit_with_parent, args=[shared_directory], daemon=True).start()

    def record_run(directory: Path) -> None:
        with suppress(OSError):
            write_text(shared_directory / _LAST_RUN, json.dumps(str(directory)))

    try:
        import_inherited_modules()
        last_run = Path(json.loads((shared_directory / _LAST_RUN).read_bytes()))
        app = create_app(Path(settings["run"]), settings["token"], last_run, record_run)
    except Exception as error:
        logger.error("A worker cannot load its run: %s", error)
        with suppress(OSError):
            write_text(shared_directory / _STARTUP_ERROR, str(error))
        sys.exit(STARTUP_FAILURE)
    gc.freeze()
    return app


def _run_workers(run: Path, token: str | None, uvicorn_settings: dict[str, Any]) -> None:
    # Loading it here refuses a damaged run with one message, and compiles the kernels once.
    initial_run = RunReloader(run).loaded_run.recommender.directory
    gc.collect()
    release_freed_pages()
    with tempfile.TemporaryDirectory() as shared_directory:
        write_text(Path(shared_directory, _LAST_RUN), json.dumps(str(initial_run)))
        settings = {"run": str(run.absolute()), "token": token}
        settings["shared_directory"] = shared_directory
        variables = {_WORKER_SETTINGS: json.dumps(settings)}
        with _override_environment(**variables, PROMETHEUS_MULTIPROC_DIR=shared_directory):
            uvicorn.run(f"{__name__}:create_worker_app", factory=True, **uvicorn_settings)
        if (error_path := Path(shared_directory, _STARTUP_ERROR)).exists():
            raise RunError(f"A worker could not start: {error_path.read_text('utf-8')}")


def serve(run: Path, options: ServerOptions) -> None:
    """Serve `run` until the process is interrupted or terminated.

    Raises:
        OptionError: The host and port cannot be bound.
        RunError: The run cannot be loaded.
    """
    _check_port_available(options.host, options.port)
    log_config = copy.deepcopy(LOGGING_CONFIG)
    logger_config = {"handlers": ["default"], "level": "INFO", "propagate": False}
    log_config["loggers"]["recbole_kgil.serving.http"] = logger_config
    uvicorn_settings: dict[str, Any] = {
        "host": options.host,
        "port": options.port,
        "workers": options.workers,
        "http": StallTimeoutProtocol,
        "log_config": log_config,
        "access_log": False,
        "proxy_headers": False,
        "ws": "none",
        "timeout_graceful_shutdown": _DRAIN_SECONDS,
    }
    if options.workers == 1:
        uvicorn.run(create_app(run, options.token), **uvicorn_settings)
    else:
        _run_workers(run, options.token, uvicorn_settings)
