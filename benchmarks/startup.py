"""Measurements of start-up and of a hyperparameter search."""

import csv
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
import torch
from harness import measure_time, open_trainer
from recbole.config import Config
from recbole.data import create_dataset, data_preparation
from recbole.model.knowledge_aware_recommender.cke import CKE
from recbole.utils import KGDataLoaderState
from whole_runs import run_command

from recbole_kgil.datasets.loading import load_data
from recbole_kgil.ingest.readers.writing import write_atomic
from recbole_kgil.registry import resolve_options

TRIAL_COUNT = 20


def _write_unsplit_dataset(settings, root):
    """Write all pairs to one file: stock RecBole fails on pre-split data with unused links."""
    splits, directory = load_data(resolve_options((), settings)).splits, Path(root, "whole")
    directory.mkdir()
    pairs = pd.concat(
        map(pd.DataFrame, (splits.train.pairs, splits.valid.pairs, splits.test.pairs))
    )
    items = range(1, splits.n_items)
    tables = {
        "inter": pairs.set_axis(["user_id", "item_id"], axis=1),
        "kg": pd.DataFrame(
            splits.training_knowledge.nodes.triplets, columns=["head_id", "relation_id", "tail_id"]
        ),
        "link": pd.DataFrame({"item_id": items, "entity_id": items}),
    }
    for suffix, table in tables.items():
        write_atomic(table, directory / f"whole.{suffix}")
    torch.optim.Adam([torch.zeros(1)])  # the first optimiser imports much of PyTorch
    return {"dataset": "whole", "data_path": root}


def measure_first_step(settings):
    """Time loading the files and one training step, after the imports."""

    def take_first_step():
        with open_trainer(settings) as (_, take_step):
            return take_step()

    with tempfile.TemporaryDirectory() as root:
        settings = settings | _write_unsplit_dataset(settings, root)
        return measure_time(take_first_step, 0, 1)[0], {}


class _StockConfig(Config):
    def compatibility_settings(self):
        np.float = float

    _load_cmd_line = dict


def measure_stock_first_step(settings):
    """Time the same for CKE, which is RecBole's cheapest KG model."""

    def take_first_step():
        config = _StockConfig("CKE", "whole", config_dict=stock_options)
        train = data_preparation(config, create_dataset(config))[0]
        model = CKE(config, train._dataset)
        optimizer = torch.optim.Adam(model.parameters())
        train.set_mode(KGDataLoaderState.RSKG)
        sum(model.calculate_loss(next(iter(train)))).backward()
        optimizer.step()

    with tempfile.TemporaryDirectory() as root:
        columns = {"inter": ["user_id", "item_id"], "link": ["item_id", "entity_id"]}
        columns["kg"] = ["head_id", "relation_id", "tail_id"]
        stock_options = _write_unsplit_dataset(settings, root) | {
            "load_col": columns,
            "checkpoint_dir": root,
        }
        return measure_time(take_first_step, 0, 1)[0], {}


def measure_search(settings):
    directory = Path(settings["checkpoint_dir"], "search")
    options = settings | {"trials": TRIAL_COUNT, "output_dir": directory}
    return run_command("tune", **options), {}


def measure_separate_runs(settings):
    """Time the search's trials as one command each."""
    with open(Path(settings["checkpoint_dir"], "search", "trials.csv")) as file:
        trials = [*csv.DictReader(file)]
    names = [*trials[0]][[*trials[0]].index("seconds") + 1 : -1]

    return sum(
        run_command(**settings | {name: trial[name] for name in names}) for trial in trials
    ), {}
