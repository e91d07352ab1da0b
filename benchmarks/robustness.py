"""Measure served recall after corrupting a real log, and after an update instead of retraining.

    python benchmarks/robustness.py DATA_DIRECTORY [--logs ...] [--checks ...] [--seeds ...]

Every run has the first 90% of the events, and is scored on the clean last 10%, cold-start users
included. `ratio` compares with the clean run of the same seed. A corruption reaches the run through
training; a bot also through an update of the clean run. `public_logs.py` describes the data.
"""

import argparse
import sys
import tempfile
import time
from itertools import product
from pathlib import Path

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import recbole_kgil  # isort: skip  (first, since it configures OpenMP)

import numpy as np
import pandas as pd
import public_logs
from public_logs import ID_COLUMNS, NO_TEST_SPLIT, TEST_START, K, train_run

LOGS = {"movietweetings": public_logs.read_movietweetings, "retail": public_logs.read_retail}
BOT_ID = "99999999"
BOT_EVENT_COUNT = 2500
WRONG_DATE_SHARE = 0.001
SECONDS_PER_YEAR = 365 * 86_400
# name -> (distinct items, share of the log's duration that the events span, up to its end)
BOTS = {
    "bot-one-item": (1, 0.001),
    "bot-few-items": (25, 0.001),
    "bot-crawler": (BOT_EVENT_COUNT, 0.001),
    "bot-one-timestamp": (BOT_EVENT_COUNT, 0.0),
    "bot-long-lived": (25, 1.0),
}
# name -> (share of the rows, at least one; the errors in years)
WRONG_DATES = {
    "one-wrong-date": (0.0, [10]),
    "future-dates": (WRONG_DATE_SHARE, [1, 10]),
    "wrong-dates": (WRONG_DATE_SHARE, [-10, -1, 1, 10]),
}
CHECKS = [*BOTS, *WRONG_DATES, "update"]


def build_bot_events(events, item_count, duration_share, random):
    """Return one new user's events, with items drawn uniformly from the catalogue."""
    catalogue = public_logs.select_positives(events).drop_duplicates("item_id")
    rows = np.resize(random.permutation(len(catalogue))[:item_count], BOT_EVENT_COUNT)
    start, end = events["timestamp"].min(), events["timestamp"].max()
    times = np.linspace(end - duration_share * (end - start), end, BOT_EVENT_COUNT).astype(np.int64)
    bot = catalogue.iloc[rows].assign(user_id=BOT_ID, timestamp=times)
    return bot.assign(basket_id=(times // 60).astype(str)) if "basket_id" in bot else bot


def corrupt_dates(events, share, errors_in_years, random):
    """Return `events` with the wrong year in a random share of the rows."""
    rows = random.permutation(len(events))[: max(round(share * len(events)), 1)]
    times = events["timestamp"].to_numpy().copy()
    times[rows] += random.choice(errors_in_years, len(rows)) * SECONDS_PER_YEAR
    return events.assign(timestamp=times)


class Experiment:
    """The runs of one log and seed."""

    def __init__(self, tables, seed, work_directory):
        self.tables, self.seed, self.work_directory = tables, seed, work_directory
        self.past, future = public_logs.split_at_quantile(tables["interactions"], TEST_START)
        pairs = pd.MultiIndex.from_frame(future[ID_COLUMNS])
        is_repeat = pairs.isin(pd.MultiIndex.from_frame(self.past[ID_COLUMNS]))
        self.targets = public_logs.select_positives(future[~is_repeat])
        self.clean_run = self.train(self.past)

    def create_directory(self):
        return Path(tempfile.mkdtemp(dir=self.work_directory))

    def train(self, events):
        options = {"seed": self.seed, "eval_args": NO_TEST_SPLIT, "repeatable": False}
        tables = self.tables | {"interactions": events}
        return train_run(tables, self.create_directory(), **options).output_dir

    def update(self, run, events):
        output_directory = self.create_directory() / "run"
        recbole_kgil.update(run, interactions=events, output_dir=output_directory)
        return output_directory

    def measure_recall(self, run):
        lists = recbole_kgil.recommend(run, self.targets["user_id"].unique(), k=K)
        return public_logs.compute_recall(lists, self.targets)

    def build_runs(self, check):
        """Yield the label and the directory of each run of `check`."""
        random = np.random.default_rng(self.seed)
        if check in BOTS:
            bot = build_bot_events(self.past, *BOTS[check], random)
            yield "training", self.train(pd.concat([self.past, bot], ignore_index=True))
            yield "update", self.update(self.clean_run, bot)
        elif check in WRONG_DATES:
            yield "training", self.train(corrupt_dates(self.past, *WRONG_DATES[check], random))
        else:
            earlier, latest = public_logs.split_at_quantile(self.past, 8 / 9)
            yield "trained on 80%", (stale := self.train(earlier))
            yield "updated to 90%", (updated := self.update(stale, latest))
            retrained = self.create_directory() / "run"
            yield "retrained", recbole_kgil.retrain(updated, output_dir=retrained).output_dir


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("--logs", nargs="+", choices=LOGS, default=[*LOGS])
    parser.add_argument("--checks", nargs="+", choices=CHECKS, default=CHECKS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[2020, 2021, 2022])
    parser.add_argument("--output", type=Path, default=Path("robustness-results.jsonl"))
    args, rows = parser.parse_args(), []
    for seed, name in product(args.seeds, args.logs):
        with tempfile.TemporaryDirectory() as work_directory:
            experiment = Experiment(LOGS[name](args.data_directory), seed, work_directory)
            clean_recall = experiment.measure_recall(experiment.clean_run)
            for check in args.checks:
                start = time.perf_counter()
                for route, run in experiment.build_runs(check):
                    row = {"log": name, "check": check, "route": route, "seed": seed}
                    row["seconds"] = time.perf_counter() - start
                    row["recall"] = experiment.measure_recall(run)
                    rows.append(row | {"ratio": row["recall"] / clean_recall})
                    public_logs.append_result(args.output, rows[-1])
                    start = time.perf_counter()
    by_check = pd.DataFrame(rows).groupby(["log", "check", "route"], sort=False)
    print(by_check[["recall", "ratio", "seconds"]].mean().round(4).to_string())


if __name__ == "__main__":
    main()
