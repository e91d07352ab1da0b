"""A grocer's log with every optional column, and a repeatable KGILPlus run on it."""

from functools import cache
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pandas as pd

import recbole_kgil

START = pd.Timestamp("2024-01-01")
END = START + pd.Timedelta(days=60)
ITEM_COUNT = 96
AISLES = ["Tea", "Jam", "Oil", "Rice", "Soap", "Wine"]
TAGS = ["vegan", "organic", "local", "frozen"]
COLUMNS = ["CustomerID", "StockCode", "Quantity", "InvoiceDate", "InvoiceNo", "event"]


class Grocery(NamedTuple):
    run: Path
    log: pd.DataFrame
    products: pd.DataFrame  # indexed by item id; `tags` is a list and `brand` may be None


def _generate_log(random):
    """Item 2n and item 2n + 1 are bought together, often after a view of one of them."""
    rows = []
    activity = 1 / np.arange(5, 85)
    for order, day in enumerate(np.sort(random.uniform(1, 60, 700))):
        user = random.choice(80, p=activity / activity.sum())
        time = (START + pd.Timedelta(days=day)).floor("s")
        pairs = {6 * random.integers(8) + user % 6, random.integers(ITEM_COUNT // 2)}
        customer = f"{14_000 + user}.0"  # as pandas exports an integer column with blanks
        for pair in pairs:
            earlier = time - pd.Timedelta(hours=random.integers(1, 20))
            rows.append((customer, f"p{2 * pair}", 1, str(earlier), "", "view"))
            for item in 2 * pair, 2 * pair + 1:
                rows.append((customer, f"p{item}", 2, str(time), f"o{order}", "purchase"))
    return pd.DataFrame(rows, columns=COLUMNS)


@cache
def create_grocery(parent):
    root, random = parent / "grocery", np.random.default_rng(0)
    numbers = range(ITEM_COUNT)
    products = pd.DataFrame(
        {
            "aisle": [AISLES[n // 2 % 6] for n in numbers],
            "brand": [None if n % 7 == 0 else f"Brand {n % 5}" for n in numbers],
            "tags": [[*random.choice(TAGS, 1 + n % 2, replace=False).tolist()] for n in numbers],
            "price": [np.nan if n % 11 == 0 else 1 + n * 37 % 90 / 4 for n in numbers],
        },
        pd.Index([f"p{n}" for n in numbers], name="StockCode"),
    )
    users = pd.DataFrame({"CustomerID": range(14_000, 14_080)})
    users["region"] = [f"region{n % 6}" for n in range(80)]
    log = _generate_log(random)
    items = products.assign(tags=products["tags"].str.join("|")).reset_index()
    recbole_kgil.convert(name="grocery", data_path=root, interactions=log, items=items, users=users)
    options = {"embedding_size": 16, "epochs": 2, "n_negatives": 32, "temperature": 0.2}
    options |= {"shortlist_size": 8, "repeatable": True, "show_progress": False}
    recbole_kgil.run("KGILPlus", "grocery", data_path=root, output_dir=root / "run", **options)
    return Grocery(root / "run", log, products)
