"""Batch inference: one large `recommend` query, partitioned over a Ray cluster."""

import logging
import math
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import pandas as pd

from recbole_kgil.distributed.cluster import (
    ResourceRequest,
    allocate_cluster_resources,
    connect_to_ray,
)
from recbole_kgil.distributed.runner import Failure, pack_files, run_jobs, unpack_files
from recbole_kgil.errors import KGILError, RunError
from recbole_kgil.options.experiments import ClusterOptions
from recbole_kgil.options.resolve import validate_options
from recbole_kgil.registry import ModelEntry, add_entry, find_model
from recbole_kgil.serving.handler import RankedBlock
from recbole_kgil.serving.query import RecommendQuery
from recbole_kgil.serving.recommender import Recommender
from recbole_kgil.store.directory import RunDirectory

MAX_ROWS_PER_JOB = 1 << 21  # large enough that loading the run is a small part of a job
MIN_JOBS_PER_WORKER = 2  # so that a slow node delays the result less
BASE_BYTES = 5e8
BYTES_PER_STORED_BYTE = 4  # the packed files, their copy on disk, and the scorer's own tables

logger = logging.getLogger(__name__)


class PackedRun(NamedTuple):
    """The files of a run that a query needs, and its model if that must be instantiated."""

    files: dict[Path, bytes]
    entry: ModelEntry | None


class QueryPartition(NamedTuple):
    """The query of one job."""

    query: RecommendQuery
    threads: int | None = None

    def prepare_for_worker(self, threads: int) -> "QueryPartition":
        return self._replace(threads=threads)


def _pack_run(recommender: Recommender, query: RecommendQuery) -> PackedRun:
    run = RunDirectory(recommender.directory)
    scorer = recommender.get_handler(query.options.exclude).scorer
    paths = [run.serving_scorer_path, run.data_path, run.result_path]
    paths += [run.conversion_path, run.rules_path]
    needs_weights = not run.serving_scorer_path.exists()  # unfinished, or of format 1
    if needs_weights:
        paths.append(run.model_path)
    elif query.options.exclude == "history":
        paths.append(run.test_scorer_path)
    entry = find_model(scorer.model) if needs_weights or scorer.ranker.kind == "module" else None
    return PackedRun(pack_files(run.path, paths), entry)


def _rank_partition(partition: QueryPartition, run: PackedRun) -> list[RankedBlock] | KGILError:
    """Rank one partition on a worker. The driver has already logged the query's warnings."""
    if run.entry is not None:
        add_entry(run.entry)
    query, threads = partition
    with tempfile.TemporaryDirectory(prefix="kgil", ignore_cleanup_errors=True) as directory:
        unpack_files(Path(directory), run.files)
        try:
            handler = Recommender(directory, threads).get_handler(query.options.exclude)
            return list(handler.rank_items(query, logger.debug))
        except KGILError as error:
            return error


def _rank_on_cluster(
    recommender: Recommender, query: RecommendQuery, options: ClusterOptions
) -> Iterator[RankedBlock]:
    run = _pack_run(recommender, query)
    request = ResourceRequest(
        BASE_BYTES + BYTES_PER_STORED_BYTE * sum(map(len, run.files.values()))
    )
    list_count = max(len(recommender.get_handler(query.options.exclude).get_list_keys(query)), 1)
    with connect_to_ray(options.ray_address):
        worker_count = allocate_cluster_resources(options, request, list_count).concurrency
        size = min(
            math.ceil(list_count / (MIN_JOBS_PER_WORKER * worker_count)),
            max(MAX_ROWS_PER_JOB // query.options.k, 1),
        )
        partitions = recommender.split_query(query, size) or [query]
        jobs = [(QueryPartition(partition), run) for partition in partitions]
        buffered: dict[int, list[RankedBlock]] = {}  # results that wait for an earlier partition
        next_index = 0
        for index, outcome in run_jobs(_rank_partition, jobs, options, request):
            if isinstance(outcome, Failure):
                raise RunError(f"A worker of the Ray cluster failed: {outcome.cause}")
            if isinstance(outcome, KGILError):
                raise outcome
            buffered[index] = outcome
            while next_index in buffered:
                yield from buffered.pop(next_index)
                next_index += 1


def recommend_on_cluster(
    recommender: Recommender, query: RecommendQuery, ray_address: str
) -> Iterator[pd.DataFrame]:
    """Return the rows of `recommender.stream_query(query)`, computed on a cluster, in order.

    Raises:
        OptionError: The cluster at `ray_address` is unreachable.
        DataError: The query has an invalid id. It is checked before any job is sent.
        RunError: A worker failed.
    """
    options = validate_options(ClusterOptions, {"ray_address": ray_address})
    if options.ray_address is None:
        return recommender.stream_query(query)
    recommender.get_handler(query.options.exclude).validate_query(query, logger.warning)
    return recommender.build_frames(query, _rank_on_cluster(recommender, query, options))
