"""Model set-up and timing, shared by the benchmarks."""

import statistics
import tempfile
import time
from contextlib import contextmanager, nullcontext
from itertools import chain, repeat
from pathlib import Path

from recbole.utils import init_seed

from recbole_kgil.datasets.loading import load_data
from recbole_kgil.models.building import build_model
from recbole_kgil.recbole import compat
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.registry import get_trainer_class, resolve_options
from recbole_kgil.resources import configure_compute
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.training.baselines import BaselineTrainer
from recbole_kgil.training.sampling import build_training_loader


class ModelSetup:
    """An untrained model, with its config, data set and loader."""

    def __init__(self, settings):
        options = resolve_options((), settings)
        self.splits, self.config = load_data(options).splits, KGILConfig(options)
        self.scratch = tempfile.TemporaryDirectory()
        self.dataset = KGDataset(self.config, self.splits)
        self.model = build_model(self.config, self.dataset)
        self.loader = build_training_loader(self.config, self.dataset)
        init_seed(options.seed, reproducibility=True)  # a peer then draws the same samples


@contextmanager
def open_trainer(settings):
    """Yield a trainer as a run builds it, and a function that takes one ranking step."""
    with configure_compute():
        setup = ModelSetup(settings)
        directory = RunDirectory(Path(setup.scratch.name))
        trainer = get_trainer_class(setup.config["model"])(
            setup.config, setup.model.train(), directory
        )
        kg_losses = getattr(setup.model, "kg_losses", None)
        phases = trainer.iterate_phases(setup.loader, 1)
        loader, losses = next(phase for phase in phases if phase[1] != kg_losses)
        batches = chain.from_iterable(repeat(loader))
        determinism = (
            compat.use_deterministic_algorithms()
            if isinstance(trainer, BaselineTrainer)
            else nullcontext()
        )
        with trainer.tensorboard, determinism:
            yield trainer, lambda: {"loss": sum(trainer.train_step(next(batches), losses).values())}


def measure_time(work, warm_ups, repeats):
    """Return the median seconds of the `repeats` calls of `work`, and its first result."""
    times, values = [], []
    for _ in range(warm_ups + repeats):
        start = time.perf_counter()
        values.append(work())
        times.append(time.perf_counter() - start)
        del values[1:]
    return statistics.median(times[warm_ups:]), values[0]
