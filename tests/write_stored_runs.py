"""Write the stored runs of the current format, with the lists that later releases must repeat.

    python tests/write_stored_runs.py

Run it once, just before a format is released. After that, its runs are never written again.
"""

import shutil
from contextlib import chdir
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np
import pandas as pd
from test_stored_runs import QUERIES, STORED

import recbole_kgil
from recbole_kgil.store.records import FORMAT_VERSION

USER_COUNT, ITEM_COUNT, ORDER_COUNT = 30, 36, 170
START, DAY = 1_704_067_200, 86_400
SETTINGS = {"embedding_size": 16, "epochs": 4, "shortlist_size": 8, "topk": [5], "use_gpu": False}
COPIED_PATTERNS = "*.safetensors", "result.json", "conversion.json", "rules.json", "config.yaml"


def generate_events(random):
    """Return orders of two items, each after a view of the first."""
    rows = []
    for order, day in enumerate(np.sort(random.uniform(1, 60, ORDER_COUNT))):
        user, time = random.integers(USER_COUNT), START + int(day * DAY)
        first_item = 2 * (3 * random.integers(ITEM_COUNT // 6) + user % 3)
        rows.append((f"c{user}", f"p{first_item}", time - 600, "view", ""))
        for item in first_item, first_item + 1:
            rows.append((f"c{user}", f"p{item}", time, "purchase", f"o{order}"))
    return pd.DataFrame(rows, columns=["user_id", "item_id", "timestamp", "event", "order_id"])


def convert_tables(events, random):
    """Convert the events with an item table and a user table, which sets every optional part."""
    numbers = np.arange(ITEM_COUNT + 2)  # the last two items have no event
    items = pd.DataFrame(
        {
            "item_id": [f"p{number}" for number in numbers],
            "aisle": np.array(["Tea", "Jam", "Oil"])[numbers // 2 % 3],
            "price": 1 + numbers * 37 % 90 / 4,
            "embedding": random.normal(size=(len(numbers), 8)).round(3).tolist(),
        }
    )
    users = pd.DataFrame({"user_id": [f"c{number}" for number in range(USER_COUNT)]})
    users["region"] = [f"region{number % 3}" for number in range(USER_COUNT)]
    recbole_kgil.convert(
        name="shop", data_path="data", interactions=events, items=items, users=users
    )


def copy_run(run, name, query_names):
    target = STORED / f"format-{FORMAT_VERSION}-{name}"
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    for file in (file for pattern in COPIED_PATTERNS for file in run.glob(pattern)):
        shutil.copyfile(file, target / file.name)
    for query_name in query_names:
        lists = recbole_kgil.recommend(run, k=5, **QUERIES[query_name])
        lists.to_csv(target / query_name, index=False, float_format="%.6g")


def write_stored_runs():
    random = np.random.default_rng(0)
    events = generate_events(random)
    convert_tables(events[:-30], random)
    settings = SETTINGS | {"data_path": "data", "repeatable": True}
    run = recbole_kgil.run("KGILPlus", "shop", output_dir="run", **settings).output_dir
    copy_run(run, "kgilplus", QUERIES)
    Path("rules.yaml").write_text("where: [price<20]")
    changes = {"remove_users": ["c3"], "remove_items": ["p2"], "rules": "rules.yaml"}
    updated = recbole_kgil.update(run, interactions=events[-30:], output_dir="updated", **changes)
    copy_run(updated.output_dir, "updated", QUERIES.keys() - {"recommended.csv"})


if __name__ == "__main__":
    with TemporaryDirectory() as directory, chdir(directory):
        write_stored_runs()
