"""Small event logs in atomic files, and their splits as plain rows."""

import json

import pandas as pd

from recbole_kgil.datasets.loading import load_data
from recbole_kgil.registry import resolve_options

COLUMNS = "user_id", "item_id", "timestamp", "weight"
TEMPORAL = {"order": "TO", "group_by": "none"}
LEAVE_ONE_OUT = {"order": "TO", "split": {"LS": "valid_and_test"}}
LOG = [(f"u{n % 7}", f"i{n * n % 23}", 100 + n, 1) for n in range(50)]


def write_table(root, suffix, rows, columns):
    (root / "log").mkdir(exist_ok=True)
    table = pd.DataFrame(rows, columns=columns)
    table.to_csv(root / "log" / f"log.{suffix}", sep="\t", index=False)


def write_log(root, rows=LOG, columns=COLUMNS, metadata=None, **splits):
    """Write the data set `log`, and return the options that name it."""
    files = {f"{split}.inter": part for split, part in splits.items()} or {"inter": rows}
    for suffix, part in files.items():
        write_table(root, suffix, part, columns)
    if metadata is not None:
        (root / "log" / "log.json").write_text(json.dumps({"format_version": 2} | metadata))
    return {"dataset": "log", "data_path": root}


def load_split_dataset(data, **options):
    return load_data(resolve_options((), {"topk": [1]} | data | options)).splits


def list_rows(dataset, events):
    """Return (user, item, time, weight) tuples, given the splits or snapshot of `events`."""
    times = [None] * len(events) if events.time is None else events.time
    ids = dataset.users.take(events.user), dataset.items.take(events.item)
    return list(zip(*ids, times, events.weights, strict=True))


def list_split_rows(splits):
    return [list_rows(splits, events) for events in (splits.train, splits.valid, splits.test)]
