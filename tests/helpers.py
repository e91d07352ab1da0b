import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import torch

from recbole_kgil import ops
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.loading.rebuilding import load_model
from recbole_kgil.models.building import build_model
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.registry import resolve_options
from recbole_kgil.store import tensors
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.store.inputs import load_inputs

ROOT = Path(__file__).parents[1]
PROGRAM = [sys.executable, str(ROOT / "run_recbole_kgil.py")]
BACKENDS = {"numba": nullcontext, "sparse": ops.use_sparse_backend}


def build_untrained_model(settings, **changes):
    """Return an untrained model, with its config, dataset and splits."""
    options = resolve_options((), settings | changes)
    config, splits = KGILConfig(options), load_data(options).splits
    dataset = KGDataset(config, splits)
    return build_model(config, dataset), config, dataset, splits


def drop_inactive_options(settings, **changes):
    """Return the settings with `changes`, without the options that then have no effect."""
    settings = settings | changes
    inactive = resolve_options((), settings).find_inactive_options()
    return {key: value for key, value in settings.items() if key not in inactive}


def reload_model(result):
    directory = RunDirectory(result.output_dir)
    options, splits, _ = load_inputs(directory)
    config = KGILConfig(options)
    return load_model(directory, config, splits), config, splits


def load_run_weights(run):
    stored = tensors.load_tensors(Path(run) / "model.safetensors")["weights"]
    return {name: torch.from_numpy(values) for name, values in stored.items()}


def have_equal_weights(first, second):
    first, second = load_run_weights(first), load_run_weights(second)
    return first.keys() == second.keys() and all(torch.equal(first[k], second[k]) for k in first)


def format_flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def run_command(*arguments):
    return subprocess.run([*PROGRAM, *map(str, arguments)], capture_output=True, text=True)


def format_atomic_rows(header, rows):
    return "\n".join(["\t".join(f"{name}:token" for name in header), *map("\t".join, rows), ""])


PAIRS = [(f"u{u}", f"i{(3 * u + 5 * n) % 17}") for u in range(7) for n in range(9)]
TRIPLETS = [(f"e{i}", f"r{i % 2}", f"a{i % 5}") for i in range(17)]
LINKS = [(f"i{i}", f"e{i}") for i in range(17)]


def write_dataset(root, name="toy", pairs=PAIRS, facts=TRIPLETS, links=LINKS, edit=None, **splits):
    """Write atomic files. `edit` rewrites each file's text, and may return bytes or None."""
    texts = {
        "kg": format_atomic_rows(["head_id", "relation_id", "tail_id"], facts),
        "link": format_atomic_rows(["item_id", "entity_id"], links),
    }
    for suffix, rows in ({f"{k}.inter": v for k, v in splits.items()} or {"inter": pairs}).items():
        texts[suffix] = format_atomic_rows(["user_id", "item_id"], rows)
    (root / name).mkdir(parents=True, exist_ok=True)
    for suffix, text in texts.items():
        content = edit(text, suffix) if edit else text
        if content is not None:
            raw = content.encode() if isinstance(content, str) else content
            (root / name / f"{name}.{suffix}").write_bytes(raw)
    return {"dataset": name, "data_path": root}


TINY = {
    "embedding_size": 16,
    "epochs": 2,
    "topk": [3],
    "n_negatives": 8,
    "temperature": 0.2,
    "use_gpu": False,
    "show_progress": False,
}


def to_dense(matrix):
    """Return a `Csr` as a float64 array, with repeated entries summed."""
    table = np.zeros((matrix.n_rows, matrix.n_cols))
    rows = np.repeat(np.arange(matrix.n_rows), np.diff(matrix.ptr))
    np.add.at(table, (rows, matrix.col), matrix.weight)
    return table


def compute_all_scores(scorer, histories=None):
    """Return (users, items), by default for all users and the cold-start index 0."""
    if histories is None:
        histories = scorer.build_histories(np.arange(len(scorer.data.users)))
    return scorer.compute_scores(histories)[:, : len(scorer.data.items)]
