"""Connecting to Ray, and allocating its resources to jobs."""

import logging
import math
import os
import secrets
import site
import socket
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from recbole_kgil.errors import OptionError
from recbole_kgil.options.experiments import ClusterOptions
from recbole_kgil.registry import get_imported_modules

LOCAL_ADDRESS = "local"
CONNECT_TIMEOUT = 10  # seconds; Ray itself would retry for minutes
_LOGGING_ARGUMENTS = {"logging_level": logging.CRITICAL, "log_to_driver": False}
_TOKEN = secrets.token_hex(32)  # one per process, because Ray reads it only once


class ResourceRequest(NamedTuple):
    """The resources that one job requires on a node."""

    memory: float  # bytes
    threads: int | None = None  # None divides the cores evenly among the jobs
    use_gpu: bool = False


class ResourceAllocation(NamedTuple):
    """How many jobs run concurrently, and the threads and GPUs of each."""

    concurrency: int
    threads: int
    gpus: float


def _count_node_slots(
    node: dict[str, float], options: ClusterOptions, request: ResourceRequest, on_gpu: bool
) -> int:
    """Return how many concurrent jobs fit on `node`; at least one."""
    limits = [node["CPU"] // (request.threads or 1)]
    if on_gpu:
        limits.append(node["GPU"] * int(1 / options.gpus_per_run))
    if not options.concurrency:
        limits.append(node.get("memory", 0) // request.memory)
    return max(int(min(limits)), 1)


def allocate_resources(
    nodes: Sequence[dict[str, float]],
    options: ClusterOptions,
    request: ResourceRequest,
    job_count: int,
) -> ResourceAllocation:
    """Run as many jobs concurrently as fit, and divide the cores among them.

    Args:
        nodes: Each node's `CPU`, `GPU` and `memory`, as Ray reports them.
        options: The user's limits on concurrency and GPUs.
        request: The requirements of one job.
        job_count: Number of jobs to run.

    Raises:
        OptionError: No node has `request.threads` cores.
    """
    on_gpu = request.use_gpu and any(node.get("GPU") for node in nodes)
    if on_gpu:
        nodes = [node for node in nodes if node.get("GPU")]
    nodes = [node for node in nodes if node.get("CPU", 0) >= (request.threads or 1)]
    if not nodes:
        raise OptionError(
            f"threads={request.threads or 1}: no node of the Ray cluster has that many cores."
            " Start its workers first, or lower threads."
        )
    slots = [_count_node_slots(node, options, request, on_gpu) for node in nodes]
    concurrency = min(sum(slots), job_count, options.concurrency or job_count)
    jobs_per_node = math.ceil(concurrency / len(nodes))
    threads = min(
        node["CPU"] // min(count, jobs_per_node) for node, count in zip(nodes, slots, strict=True)
    )
    gpus = options.gpus_per_run if on_gpu else 0
    return ResourceAllocation(concurrency, request.threads or int(threads), gpus)


def allocate_cluster_resources(
    options: ClusterOptions, request: ResourceRequest, job_count: int
) -> ResourceAllocation:
    """Call `allocate_resources` with the live nodes of the connected cluster."""
    import ray

    nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
    return allocate_resources(nodes, options, request, job_count)


def _start_local_cluster(stack: ExitStack) -> None:
    """Start a single-node Ray that listens on loopback and makes no external request.

    By default Ray finds its own address through an external host, listens on that address, and
    queries the cloud metadata addresses even with usage statistics off. Single-node mode stops
    the first two. A cluster file in HOME stops the last, so its processes get a temporary HOME.
    """
    import ray
    from ray._private import ray_constants

    home = stack.enter_context(
        tempfile.TemporaryDirectory(prefix="ray", ignore_cleanup_errors=True)
    )
    Path(home, "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    stack.enter_context(mock.patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False))
    environment = {
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_worker_niceness": "0",  # at Ray's default of 15, other processes starve the trials
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _TOKEN),  # rejects other accounts
        "HOME": home,
        "USERPROFILE": home,
        "PYTHONUSERBASE": site.getuserbase(),
        "XDG_CACHE_HOME": os.environ.get("XDG_CACHE_HOME") or str(Path.home() / ".cache"),
    }
    # A socket path is limited to 107 bytes, so with a long `home` Ray uses its default directory.
    session_directory = home if len(home) < 36 else None
    with mock.patch.dict(os.environ, environment):
        ray.init(
            LOCAL_ADDRESS,
            include_dashboard=False,
            _temp_dir=session_directory,
            **_LOGGING_ARGUMENTS,
        )


def _connect_to_cluster(address: str) -> None:
    import ray

    host, _, port = address.rpartition(":")
    if address != "auto" and not (port.isdigit() and int(port) < 2**16 and "/" not in host):
        raise OptionError(f"ray_address={address}: must be HOST:PORT, auto or {LOCAL_ADDRESS}.")
    try:
        if host:
            socket.create_connection((host.strip("[]"), int(port)), CONNECT_TIMEOUT).close()
        ray.init(address, **_LOGGING_ARGUMENTS)
    except (OSError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
        raise OptionError(f"Cannot use the Ray cluster at {address}: {error}") from None


@contextmanager
def connect_to_ray(address: str | None) -> Iterator[Any]:
    """Connect to Ray for the duration of the context. An existing connection is reused.

    Args:
        address: `HOST:PORT` or `auto`; `local` or None starts a private single-node cluster.

    Yields:
        The module `ray`.

    Raises:
        OptionError: `address` is malformed or unreachable.
    """
    import ray

    for module in get_imported_modules():  # a worker on another machine cannot import these
        ray.cloudpickle.register_pickle_by_value(module)
    with ExitStack() as stack:
        if not ray.is_initialized():
            if address in (None, LOCAL_ADDRESS):
                _start_local_cluster(stack)
            else:
                _connect_to_cluster(str(address))
            stack.callback(ray.shutdown)
        yield ray
