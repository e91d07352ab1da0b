"""A small shop's log with integer ids, and a run of KGILPlus on its first sixty days."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import recbole_kgil

START = 1_704_067_200
DAY = 86_400
SMALL = {"embedding_size": 16, "epochs": 3, "n_negatives": 32, "temperature": 0.2}


class Shop(NamedTuple):
    run: Path
    data_path: Path
    past: pd.DataFrame  # customer_id, product_id, rating, timestamp
    later: pd.DataFrame  # thirty more days, with new users and new items
    products: pd.DataFrame  # product_id, title, aisle, colour


def _generate_log(size, random):
    user = random.integers(120, size=size)
    day = np.sort(random.uniform(0, 90, size))
    user = np.where((day > 60) & (user % 10 == 0), user + 120, user)
    item_rank = random.integers(np.where(day > 70, 26, 24))
    aisle = np.where(random.random(size) < 0.8, user % 6, random.integers(6, size=size))
    return pd.DataFrame(
        {
            "customer_id": 7_310_001 + user,
            "product_id": 1 + 6 * item_rank + aisle,
            "rating": random.choice([1, 4, 5], size, p=[0.1, 0.4, 0.5]),
            "timestamp": START + (day * DAY).astype(int),
        }
    )


def make_shop(root):
    """Convert the first sixty days under `root`, and train KGILPlus on them."""
    log = _generate_log(2400, np.random.default_rng(0))
    number = np.arange(148)  # the last four are in no event of the past
    products = pd.DataFrame(
        {
            "product_id": number + 1,
            "title": [f"Thing {n + 1}" for n in number],
            "aisle": np.array(["Tea", "Jam", "Oil", "Rice", "Soap", "Wine"])[number % 6],
            "colour": np.array(["red", "green", "blue", "white", "black"])[number % 5],
        }
    )
    is_past = log["timestamp"] < START + 60 * DAY
    past = log[is_past]
    recbole_kgil.convert(
        name="shop", data_path=root, interactions=past, items=products, min_rating=3
    )
    run = root / "run"
    recbole_kgil.run(
        "KGILPlus",
        "shop",
        data_path=root,
        output_dir=run,
        repeatable=False,
        show_progress=False,
        **SMALL,
    )
    return Shop(run, root, past, log[~is_past], products)
