"""Measure KGILPlus on each recommendation task, and what each kind of shop data adds.

    python benchmarks/tasks.py DATA_DIRECTORY [TASK ...] [--variants full without noise peer]

`public_logs.py` describes the data directory. Each run appends one line to --output, and a run that
is already there is skipped, so the script can be interrupted. The variants are:

    full      KGILPlus at its defaults, with all of the data
    without   without the task's event types, basket ids, item vectors or user attributes
    noise     with random values in that column
    peer      LightGBM (two_stage.py); for baskets and cold start, the rule in simple_peers.py
"""

import argparse
import json
import sys
import tempfile
from collections.abc import Callable
from functools import partial
from itertools import product
from pathlib import Path
from typing import NamedTuple

sys.path.insert(1, str(Path(__file__).resolve().parents[1]))

import recbole_kgil  # isort: skip  (first, since it configures OpenMP)

import numpy as np
import pandas as pd
import public_logs
import simple_peers
from public_logs import ID_COLUMNS, NO_TEST_SPLIT, TEST_START, K, compute_recall, train_run
from two_stage import evaluate_peer

from recbole_kgil.datasets.loading import load_data
from recbole_kgil.registry import resolve_options

VARIANTS = ("full", "without", "noise", "peer")
TEXT_ENCODER = "sentence-transformers/all-MiniLM-L6-v2"
MAX_TEXT_TOKENS = 48
LEAVE_ONE_OUT = {"order": "TO", "split": {"LS": "valid_and_test"}}
MIN_BASKET_SIZE = 4
MAX_GIVEN_ITEMS = 5
COLD_START_MODULUS = 5  # ids with remainder 0 are the test users, and with 1 the validation users


class Trial(NamedTuple):
    """The inputs of one run."""

    data_directory: Path
    vector_directory: Path
    work_directory: Path
    variant: str
    seed: int
    options: dict  # of KGILPlus
    valid_only: bool

    def shuffle(self, values):
        return np.random.default_rng(self.seed).permutation(np.asarray(values))

    def train(self, tables, **options):
        return train_run(tables, self.work_directory, seed=self.seed, **options | self.options)


class Task(NamedTuple):
    measure: Callable[[Trial], dict]
    variants: tuple[str, ...] = VARIANTS


def measure_split(trial, tables, k=K, **options):
    """Return the Recall@k of one run on the splits that its options define."""
    if trial.variant == "peer":
        location = {"data_path": trial.work_directory}
        recbole_kgil.convert(name="log", quiet=True, **location, **tables)
        splits = load_data(resolve_options((), location | options | {"dataset": "log"})).splits
        return evaluate_peer(splits, splits.repeatable, k, trial.seed)
    result, metric = trial.train(tables, **options), f"recall@{k}"
    row = {"valid": result.valid[metric], "seconds": sum(result.seconds.values())}
    if not trial.valid_only:
        row["test"] = result.test[metric]
        row["simple_rules"] = {name: scores[metric] for name, scores in result.baselines.items()}
    return row


def measure_movietweetings(trial):
    return measure_split(trial, public_logs.read_movietweetings(trial.data_directory))


def read_retail(trial):
    """Return Online Retail's events, with the trial's variant of the basket ids."""
    events = public_logs.read_retail(trial.data_directory)["interactions"]
    if trial.variant == "without":
        return events.drop(columns="basket_id")
    if trial.variant == "noise":
        return events.assign(basket_id=trial.shuffle(events["basket_id"]))
    return events


def measure_retail(trial, repeatable):
    return measure_split(trial, {"interactions": read_retail(trial)}, repeatable=repeatable)


def measure_tmall(trial):
    """Predict purchases of new items, after the 90% point of the events of all types."""
    events = public_logs.read_tmall(trial.data_directory)["interactions"]
    is_purchase = events["event"] == "purchase"
    shares = [
        len(public_logs.split_at_quantile(events, quantile)[0].query("event == 'purchase'"))
        for quantile in (0.8, TEST_START)
    ]
    split = {"RS": np.diff([0, *shares, is_purchase.sum()]).tolist()}
    if trial.variant == "without":
        events = events[is_purchase]
    if trial.variant == "noise":
        events.loc[~is_purchase, "item_id"] = trial.shuffle(events["item_id"][~is_purchase])
    return measure_split(trial, {"interactions": events}, eval_args={"split": split})


def load_text_vectors(items, path):
    """Return a vector for each item's title, brand and categories. `path` caches them."""
    if not path.exists():
        from sentence_transformers import SentenceTransformer

        encoder = SentenceTransformer(TEXT_ENCODER)
        encoder.max_seq_length = MAX_TEXT_TOKENS
        text = items[["title", "brand", "categories"]].fillna("")
        titles = text["title"].str.split().str[: MAX_TEXT_TOKENS // 2].str.join(" ")
        sentences = titles + ". " + text["brand"] + ". " + text["categories"].str.replace("|", ", ")
        path.parent.mkdir(parents=True, exist_ok=True)
        np.save(path, encoder.encode(sentences.tolist(), normalize_embeddings=True))
    return np.load(path)


def measure_amazon(trial, name, **options):
    tables = public_logs.read_amazon(trial.data_directory, name)
    if trial.variant != "without":
        vectors = load_text_vectors(tables["items"], trial.vector_directory / f"{name}.npy")
        if trial.variant == "noise":
            vectors = np.random.default_rng(trial.seed).standard_normal(vectors.shape, np.float32)
        tables["items"]["text_vector"] = list(vectors)
        tables["column_kinds"] = {"text_vector": "vector"}
    return measure_split(trial, tables, **options)


def split_first_baskets(events, seed):
    """Split each user's first basket of at least 4 items into the given items and the targets."""
    lines = public_logs.select_positives(events).drop_duplicates(["basket_id", "item_id"])
    lines = lines[lines.groupby("basket_id")["item_id"].transform("size") >= MIN_BASKET_SIZE]
    lines = lines.sort_values("timestamp", kind="stable")
    lines = lines[lines["basket_id"] == lines.groupby("user_id")["basket_id"].transform("first")]
    lines = lines.sample(frac=1, random_state=seed)[ID_COLUMNS]
    by_user = lines.groupby("user_id")["item_id"]
    is_given = by_user.cumcount() < np.minimum(by_user.transform("size") // 2, MAX_GIVEN_ITEMS)
    return lines[is_given], lines[~is_given]


def measure_baskets(trial):
    """Complete baskets after the cutoff, with a run that has only the events before it."""
    events = public_logs.read_retail(trial.data_directory)["interactions"]
    past, future = public_logs.split_at_quantile(events, TEST_START)
    earlier, latest = public_logs.split_at_quantile(past, 8 / 9)
    if trial.valid_only:
        past, future = earlier, latest
    given, targets = split_first_baskets(future, trial.seed)
    key = "valid" if trial.valid_only else "test"
    if trial.variant == "peer":
        tuning_problem = earlier, *split_first_baskets(latest, trial.seed)
        rule = simple_peers.recommend_by_cooccurrence
        return {key: simple_peers.evaluate_rule(rule, tuning_problem, (past, given, targets))}
    tables = {"interactions": read_retail(trial).loc[past.index]}
    result = trial.train(tables, eval_args=NO_TEST_SPLIT)
    users = given["user_id"].unique()
    if trial.variant == "without":  # the basket is given as fresh events, and filtered from lists
        lists = recbole_kgil.recommend(
            result.output_dir, users, k=K + MAX_GIVEN_ITEMS, history=given
        )
        pairs = pd.MultiIndex.from_frame(lists[["user", "item"]])
        lists = lists[~pairs.isin(pd.MultiIndex.from_frame(given))].groupby("user").head(K)
    else:
        lists = recbole_kgil.recommend(result.output_dir, users, k=K, basket=given)
    return {key: compute_recall(lists, targets), "seconds": sum(result.seconds.values())}


def measure_cold_start(trial):
    """Recommend to held-out ml-100k users, who are known only by their attributes."""
    tables = public_logs.read_movielens()
    events, users = tables["interactions"], tables.pop("users")
    remainder = events["user_id"].astype(int) % COLD_START_MODULUS
    validation = events[remainder > 1], users, events[remainder == 1]
    test = events[remainder > 0], users, events[remainder == 0]
    key, (known, _, targets) = ("valid", validation) if trial.valid_only else ("test", test)
    if trial.variant == "peer":
        rule = simple_peers.recommend_by_ridge_regression
        return {key: simple_peers.evaluate_rule(rule, validation, (known, users, targets))}
    if trial.variant == "noise":
        users = users.assign(user_id=trial.shuffle(users["user_id"]))
    if trial.variant != "without":
        tables["users"] = users[users["user_id"].isin(known["user_id"])]
    result = trial.train(tables | {"interactions": known}, eval_args={"split": {"RS": [9, 1, 0]}})
    run, new_users = result.output_dir, targets["user_id"].unique()
    if trial.variant != "without":
        attributes = users[users["user_id"].isin(new_users)]
        run = trial.work_directory / "updated"
        recbole_kgil.update(result.output_dir, users=attributes, output_dir=run)
    lists = recbole_kgil.recommend(run, new_users, k=K)
    return {key: compute_recall(lists, targets), "seconds": sum(result.seconds.values())}


TASKS = {
    "tmall": Task(measure_tmall),
    "retail-baskets": Task(measure_baskets),
    "ml-100k-cold-start": Task(measure_cold_start),
    **{
        name: Task(partial(measure_amazon, name=name, k=10, eval_args=LEAVE_ONE_OUT))
        for name in ("beauty", "sports", "toys")
    },
    "movietweetings": Task(measure_movietweetings, ("full", "peer")),
    "retail": Task(partial(measure_retail, repeatable=False)),
    "retail-repeats": Task(partial(measure_retail, repeatable=True)),
    "beauty-dates": Task(partial(measure_amazon, name="beauty")),
}


def read_results(path):
    return [json.loads(line) for line in path.read_text().splitlines()] if path.exists() else []


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("data_directory", type=Path)
    parser.add_argument("tasks", nargs="*", metavar="TASK", help=f"of {', '.join(TASKS)}")
    parser.add_argument("--variants", nargs="+", choices=VARIANTS, default=VARIANTS)
    parser.add_argument("--seeds", nargs="+", type=int, default=[2020, 2021, 2022])
    parser.add_argument("--output", type=Path, default=Path("task-results.jsonl"))
    parser.add_argument("--vector_directory", type=Path, default=Path("saved", "text-vectors"))
    parser.add_argument("--options", type=json.loads, default={}, help="of KGILPlus, as JSON")
    parser.add_argument("--valid_only", action="store_true", help="report no test score")
    args = parser.parse_intermixed_args()
    if unknown := set(args.tasks) - set(TASKS):
        parser.error(f"unknown task {unknown.pop()!r}; choose from {', '.join(TASKS)}")
    settings = {"options": args.options, "valid_only": args.valid_only}
    for seed, name, variant in product(args.seeds, args.tasks or TASKS, args.variants):
        key = {"task": name, "variant": variant, "seed": seed} | settings
        is_measured = any(row | key == row for row in read_results(args.output))
        if variant in TASKS[name].variants and not is_measured:
            with tempfile.TemporaryDirectory() as work_directory:
                directories = args.data_directory, args.vector_directory, Path(work_directory)
                row = TASKS[name].measure(Trial(*directories, variant, seed, **settings))
            public_logs.append_result(args.output, key | row)
    if rows := [row for row in read_results(args.output) if row | settings == row]:
        scores = pd.DataFrame(rows).groupby(["task", "variant"], sort=False)
        print(scores["valid" if args.valid_only else "test"].agg(["mean", "std", "count"]).round(4))


if __name__ == "__main__":
    main()
