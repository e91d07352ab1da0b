"""Training jobs: a run's options in a form that can be sent to another process."""

from typing import Any, NamedTuple

from recbole_kgil.data.dataset import SplitDataset
from recbole_kgil.distributed.cluster import ResourceRequest
from recbole_kgil.evaluation.metrics import find_custom_metrics, register_metrics
from recbole_kgil.options.resolve import merge_layers
from recbole_kgil.options.run import RunOptions
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.registry import ModelEntry, add_entry, find_model, resolve_options

# Approximate peak memory of a KGILPlus run.
BASE_BYTES = 1.2e9
BYTES_PER_EDGE = 1000


class Job(NamedTuple):
    """A run's settings, with the user-registered classes that a worker cannot look up."""

    entry: ModelEntry
    custom_metrics: dict[str, type]
    settings: dict[str, Any]
    argument: Any = None  # for the function that runs the job; JSON-serializable

    @classmethod
    def from_options(cls, options: RunOptions, argument: Any = None) -> "Job":
        metrics = find_custom_metrics(options.metrics)
        return cls(find_model(options.model), metrics, options.dump_settings(), argument)

    def with_settings(self, **settings: Any) -> "Job":
        """Return a copy with `settings` overridden. A dotted name sets a nested option."""
        return self._replace(settings=merge_layers([self.settings, settings]))

    def prepare_for_worker(self, threads: int) -> "Job":
        """Return the job for a Ray worker, on which the assigned GPU has index 0."""
        return self.with_settings(threads=threads, gpu_id=0, show_progress=False)

    def resolve_options(self) -> RunOptions:
        """Register the job's classes in this process, and return its validated options."""
        add_entry(self.entry)
        register_metrics(self.custom_metrics)
        return resolve_options((), self.settings)

    def build_config(self, splits: SplitDataset) -> KGILConfig:
        """Return the configuration for training on `splits`, which decide `repeatable`."""
        return KGILConfig(self.resolve_options().with_repeatable(splits.repeatable))


def estimate_resources(options: RunOptions, splits: SplitDataset) -> ResourceRequest:
    """Return the memory, threads and GPU that training on `splits` requires."""
    edge_count = splits.train.pair_count + len(splits.training_knowledge.nodes.triplets)
    memory = BASE_BYTES + BYTES_PER_EDGE * edge_count
    return ResourceRequest(memory, options.threads, options.use_gpu)
