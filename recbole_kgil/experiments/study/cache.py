"""A cache of finished runs, so that a study runs only the missing ones."""

import hashlib
import json
import logging
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from recbole_kgil.datasets.loading import LoadedDataset
from recbole_kgil.distributed.jobs import Job, estimate_resources
from recbole_kgil.distributed.runner import Failure, run_jobs
from recbole_kgil.errors import RunError
from recbole_kgil.logs import suppress_info_logs
from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.experiments import ClusterOptions
from recbole_kgil.options.run import MACHINE_OPTIONS, PATH_OPTIONS
from recbole_kgil.store import records
from recbole_kgil.version import __version__

Record = TypeVar("Record", bound=Any)  # a TypedDict with the key "seconds"

# These options only select the data, which the cache key covers by its digest.
_DATA_SOURCE_OPTIONS = {"dataset", "encoding", "field_separator", "load_col", "benchmark_filename"}
_DATA_SOURCE_OPTIONS |= {name for name in DataOptions.model_fields if name.endswith("_FIELD")}

logger = logging.getLogger(__name__)


class PlannedRun(NamedTuple):
    """A job with its data."""

    name: str  # for log messages
    job: Job
    data: LoadedDataset

    @property
    def identity(self) -> dict[str, Any]:
        """Everything that determines the scores."""
        job = self.job
        ignored = {*_DATA_SOURCE_OPTIONS, *MACHINE_OPTIONS, *PATH_OPTIONS}
        return {
            "code": __version__ + job.entry.source_digest,
            "data": self.data.splits.digest,
            "argument": job.argument,
            "settings": {key: value for key, value in job.settings.items() if key not in ignored},
        }

    @property
    def cache_key(self) -> str:
        return hashlib.sha256(json.dumps(self.identity, sort_keys=True).encode()).hexdigest()[:32]


class RunCache(NamedTuple):
    """One JSON file for each finished run. Other versions use other keys; their files are kept."""

    directory: Path
    cluster: ClusterOptions

    def load_or_run(
        self,
        function: Callable[[Job, LoadedDataset], Record],
        record_type: type[Record],
        runs: Sequence[PlannedRun],
    ) -> Iterator[tuple[int, Record | Failure]]:
        """Load the cached outcomes of `runs`, and compute and store the others.

        Args:
            function: Computes the outcome of one run.
            record_type: The schema of an outcome.
            runs: Runs with the same cache key are computed once.

        Yields:
            Each run's index and outcome: the cached ones first, then in order of completion.
        """
        missing: dict[Path, list[int]] = defaultdict(list)
        for index, run in enumerate(runs):
            path = self.directory / f"{run.cache_key}.json"
            try:
                record = records.load_record(path, record_type)
            except (FileNotFoundError, RunError):  # a damaged record is computed again
                missing[path].append(index)
            else:
                yield index, record
        logger.info("%d of %d runs are not in %s yet", len(missing), len(runs), self.directory)
        if not missing:
            return
        paths = list(missing)
        pending = [runs[indices[0]] for indices in missing.values()]
        resources = estimate_resources(pending[0].job.resolve_options(), pending[0].data.splits)
        outcomes = run_jobs(function, [(r.job, r.data) for r in pending], self.cluster, resources)
        with (
            suppress_info_logs("recbole_kgil.training"),
            suppress_info_logs("recbole_kgil.scoring"),
        ):
            for count, (position, outcome) in enumerate(outcomes, 1):
                run = pending[position]
                progress = f"{count} of {len(pending)}: {run.name}"
                if isinstance(outcome, Failure):
                    logger.warning("%s failed: %s", progress, outcome.cause)
                else:
                    records.save_record(paths[position], {"identity": run.identity} | outcome)
                    logger.info("%s, %.0f s", progress, outcome["seconds"])
                for index in missing[paths[position]]:
                    yield index, outcome
