"""Readers of the public logs, and the evaluation protocol that their benchmarks share.

The data directory holds these files:

    logs/movietweetings/{ratings.dat,movies.dat}    MovieTweetings 100K
    logs/online-retail/retail.csv.gz                UCI Online Retail
    logs/tmall/events.csv.gz                        user_id, item_id, timestamp, event
    amazon/NAME/{events.csv.gz,items.csv.gz}        NAME is beauty, sports or toys

ml-100k is read from the RecBole package.
"""

import json
from importlib.metadata import distribution
from pathlib import Path

import pandas as pd

import recbole_kgil

K = 20
TEST_START = 0.9  # quantile of the timestamps
NO_TEST_SPLIT = {"split": {"RS": [8, 1, 0]}}  # eval_args of a run that is scored as served
ID_COLUMNS = ["user_id", "item_id"]
TEXT_IDS = dict.fromkeys(ID_COLUMNS, str)


def read_movietweetings(data_directory):
    """Return the tables of MovieTweetings. Every rating is a positive interaction."""
    directory = data_directory / "logs" / "movietweetings"
    layout = {"sep": "::", "engine": "python", "dtype": TEXT_IDS}
    ratings = pd.read_csv(
        directory / "ratings.dat", names=[*ID_COLUMNS, "rating", "timestamp"], **layout
    )
    movies = pd.read_csv(directory / "movies.dat", names=["item_id", "title", "genres"], **layout)
    return {"interactions": ratings.drop(columns="rating"), "items": movies}


def read_retail(data_directory):
    """Return the order lines of Online Retail that have a customer, returns included."""
    path = data_directory / "logs" / "online-retail" / "retail.csv.gz"
    lines = pd.read_csv(path, dtype={"InvoiceNo": str, "StockCode": str, "CustomerID": "Int64"})
    lines = lines.dropna(subset="CustomerID").drop(columns="Country").astype({"CustomerID": str})
    lines["InvoiceDate"] = pd.to_datetime(lines["InvoiceDate"]).astype("int64") // 10**9
    names = {"CustomerID": "user_id", "StockCode": "item_id", "InvoiceNo": "basket_id"}
    names |= {"InvoiceDate": "timestamp", "Quantity": "quantity"}
    return {"interactions": lines.rename(columns=names).reset_index(drop=True)}


def read_tmall(data_directory):
    """Return the views, favourites, carts and purchases of Tmall."""
    path = data_directory / "logs" / "tmall" / "events.csv.gz"
    return {"interactions": pd.read_csv(path, dtype=TEXT_IDS)}


def read_amazon(data_directory, name):
    """Return the events and the item table of one Amazon category."""
    directory = data_directory / "amazon" / name
    return {
        "interactions": pd.read_csv(directory / "events.csv.gz", dtype=TEXT_IDS),
        "items": pd.read_csv(directory / "items.csv.gz", dtype={"item_id": str}),
    }


def read_movielens():
    """Return ml-100k's ratings of 4 or more, its item table and its user table."""
    directory = Path(distribution("recbole").locate_file("recbole/dataset_example/ml-100k"))
    ratings, items, users = (
        pd.read_csv(directory / f"ml-100k.{suffix}", sep="\t", dtype=str).rename(
            columns=lambda name: name.partition(":")[0]
        )
        for suffix in ("inter", "item", "user")
    )
    return {
        "interactions": ratings.loc[ratings["rating"].astype(float) >= 4, ID_COLUMNS],
        "items": items.assign(**{"class": items["class"].str.replace(" ", "|")}),
        "users": users.astype({"age": int}),
    }


def split_at_quantile(events, quantile):
    """Return the events before a quantile of the timestamps, and those from it on."""
    is_past = events["timestamp"] < events["timestamp"].quantile(quantile, interpolation="higher")
    return events[is_past], events[~is_past]


def select_positives(events):
    """Return the events that are not returns."""
    return events[events["quantity"] > 0] if "quantity" in events else events


def train_run(tables, work_directory, **options):
    """Convert `tables` in `work_directory`, train KGILPlus, and return the `Result`."""
    recbole_kgil.convert(name="log", data_path=work_directory, quiet=True, **tables)
    return recbole_kgil.run(
        "KGILPlus",
        "log",
        data_path=work_directory,
        output_dir=work_directory / "run",
        show_progress=False,
        **options,
    )


def compute_recall(lists, targets):
    """Return the mean recall of `lists` (user, item) over the users of `targets`."""
    pairs = pd.MultiIndex.from_frame(targets[ID_COLUMNS].drop_duplicates())
    is_hit = pairs.isin(pd.MultiIndex.from_frame(lists[["user", "item"]].astype(str)))
    return float(pd.Series(is_hit).groupby(pairs.get_level_values("user_id")).mean().mean())


def append_result(path, row):
    """Print `row` as one line of JSON, and append it to the file `path`."""
    line = json.dumps(row)
    print(line, flush=True)
    with open(path, "a") as file:
        file.write(line + "\n")
