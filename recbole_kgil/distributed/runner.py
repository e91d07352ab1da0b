"""Running independent jobs, in this process or on Ray."""

import copy
import logging
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Protocol, Self, TypeVar

from recbole_kgil.distributed.cluster import (
    ResourceRequest,
    allocate_cluster_resources,
    connect_to_ray,
)
from recbole_kgil.errors import KGILError
from recbole_kgil.options.experiments import ClusterOptions
from recbole_kgil.scoring.channel import CHANNELS
from recbole_kgil.scoring.reranker import RERANKERS
from recbole_kgil.scoring.retriever import RETRIEVERS

_STAGE_REGISTRIES: list[dict[str, Any]] = [CHANNELS, RETRIEVERS, RERANKERS]

logger = logging.getLogger(__name__)


class RemoteJob(Protocol):
    """A job that can be sent to another machine."""

    def prepare_for_worker(self, threads: int) -> Self:
        """Return the same job, configured for a worker with `threads` cores."""


AnyJob = TypeVar("AnyJob", bound=RemoteJob)
Shared = TypeVar("Shared")  # input of many jobs, such as a data set; sent once to each node
Outcome = TypeVar("Outcome")


class Failure(NamedTuple):
    """The outcome of a job that raised an exception, or whose worker died."""

    cause: str

    @classmethod
    def from_exception(cls, error: BaseException) -> "Failure":
        prefix = "" if isinstance(error, KGILError) else f"{type(error).__name__}: "
        return cls(prefix + " ".join(str(error).split())[:300])


def pack_files(directory: Path, paths: Iterable[Path]) -> dict[Path, bytes]:
    """Return the contents of the files among `paths`, keyed by path relative to `directory`.

    A worker shares no file system with the driver, so files go through the object store.
    """
    return {path.relative_to(directory): path.read_bytes() for path in paths if path.is_file()}


def unpack_files(directory: Path, files: dict[Path, bytes]) -> None:
    """Write the result of `pack_files` under `directory`."""
    for path, content in files.items():
        (directory / path).parent.mkdir(parents=True, exist_ok=True)
        (directory / path).write_bytes(content)


def try_job(
    function: Callable[[AnyJob, Shared], Outcome], job: AnyJob, shared: Shared
) -> Outcome | Failure:
    """Return `function(job, shared)`, or a `Failure` if it raises."""
    try:
        return function(job, shared)
    except Exception as error:
        logger.debug("A job failed", exc_info=True)
        return Failure.from_exception(error)


def find_custom_stages() -> list[dict[str, Any]]:
    """Return the channels, retrievers and rerankers that the user registered, by name."""
    return [
        {
            name: stage
            for name, stage in registry.items()
            if not stage.__module__.startswith("recbole_kgil.")
        }
        for registry in _STAGE_REGISTRIES
    ]


def try_job_on_worker(
    function: Callable[[AnyJob, Shared], Outcome],
    job: AnyJob,
    shared: Shared,
    custom_stages: list[dict[str, Any]],
) -> Outcome | Failure:
    """Register the driver's `custom_stages`, and call `try_job` with a writable copy of `shared`.

    Arrays from Ray's object store are read-only. PyTorch does not support those, and numba
    would compile every kernel again for them.
    """
    for registry, stages in zip(_STAGE_REGISTRIES, custom_stages, strict=True):
        registry.update(stages)
    return try_job(function, job, copy.deepcopy(shared))


def run_jobs(
    function: Callable[[AnyJob, Shared], Outcome],
    jobs: Sequence[tuple[AnyJob, Shared]],
    options: ClusterOptions,
    request: ResourceRequest,
) -> Iterator[tuple[int, Outcome | Failure]]:
    """Run `function` on each job: on Ray if `options.ray_address` is set, else in this process.

    Args:
        function: Takes a job and its shared input.
        jobs: Pairs of a job and its shared input.
        options: The cluster's address and the limits on concurrency.
        request: The resources that one job requires.

    Yields:
        Each job's index and outcome, in order of completion.
    """
    if options.ray_address is None or not jobs:
        for index, (job, shared) in enumerate(jobs):
            yield index, try_job(function, job, shared)
        return
    with connect_to_ray(options.ray_address) as ray:
        allocation = allocate_cluster_resources(options, request, len(jobs))
        task = ray.remote(num_cpus=allocation.threads, num_gpus=allocation.gpus)(try_job_on_worker)
        distinct = {id(shared): shared for _, shared in jobs}
        references = {key: ray.put(shared) for key, shared in distinct.items()}
        stages = ray.put(find_custom_stages())
        pending = deque(enumerate(jobs))
        running: dict[Any, int] = {}
        while pending or running:
            while pending and len(running) < allocation.concurrency:
                index, (job, shared) = pending.popleft()
                job = job.prepare_for_worker(allocation.threads)
                running[task.remote(function, job, references[id(shared)], stages)] = index
            (finished,), _ = ray.wait(list(running))
            try:
                outcome = ray.get(finished)
            except ray.exceptions.RayError as error:  # such as a worker that ran out of memory
                outcome = Failure.from_exception(error)
            yield running.pop(finished), outcome
