"""Rank cold-start items from description and price: KGILPlus beside TF-IDF cosine.

    python benchmarks/new_items.py retail.csv.gz [--tenth=valid]

The file is UCI's Online Retail (Chen, Sain, Guo). A tenth of its items is held out, and each
user's purchases of them are ranked among all held-out items. Choices are made on `--tenth=valid`,
which never reads the rows of the reported tenth.
"""

import argparse
import json
import tempfile
from pathlib import Path

import numpy as np
import pandas as pd
from scipy import sparse
from sklearn.feature_extraction.text import TfidfVectorizer

import recbole_kgil

K = 20


def read_purchases(path):
    log = pd.read_csv(path, dtype={"StockCode": str, "CustomerID": "Int64"})
    log = log[log["CustomerID"].notna() & (log["Quantity"] > 0)]
    return log.assign(CustomerID=log["CustomerID"].astype(str))


def hold_out_items(log, tenth, seed):
    """Return the training rows, and the rows of the held-out items."""
    items = np.random.default_rng(seed).permutation(sorted(set(log["StockCode"])))
    reported, validation = np.array_split(items, 10)[:2]
    if tenth == "valid":
        log = log[~log["StockCode"].isin(reported)]
    hidden = log["StockCode"].isin(validation if tenth == "valid" else reported)
    known = log[~hidden]
    return known, log[hidden & log["CustomerID"].isin(known["CustomerID"])]


def build_item_table(log):
    by_item = log.groupby("StockCode")
    description = by_item["Description"].agg(lambda texts: texts.mode()[0])
    return pd.DataFrame({"Description": description, "UnitPrice": by_item["UnitPrice"].median()})


def compute_metrics(lists, hidden):
    """Return the mean Recall and NDCG of a table of user, rank and item."""
    targets = hidden[["CustomerID", "StockCode"]].drop_duplicates()
    counts = targets.groupby("CustomerID").size()
    hits = lists.merge(targets, left_on=["user", "item"], right_on=["CustomerID", "StockCode"])
    gains = 1 / np.log2(np.arange(K) + 2)
    ideal = gains.cumsum()[np.minimum(counts, K) - 1]
    hits["gain"] = gains[hits["rank"] - 1]
    hits_by_user = (
        hits.groupby("user")["gain"].agg(["size", "sum"]).reindex(counts.index, fill_value=0)
    )
    return {
        "recall": (hits_by_user["size"] / counts).mean(),
        "ndcg": (hits_by_user["sum"] / ideal).mean(),
    }


def recommend_by_cosine(known, items, users, candidates, with_price):
    """Rank by the sum of the cosines with each of the user's items."""
    texts = items["Description"]
    if with_price:
        texts = texts + " price" + pd.qcut(items["UnitPrice"], 10, labels=False).astype(str)
    vectors = TfidfVectorizer().fit_transform(texts)
    pairs = known[known["CustomerID"].isin(users)].drop_duplicates(["CustomerID", "StockCode"])
    indices = users.get_indexer(pairs["CustomerID"]), items.index.get_indexer(pairs["StockCode"])
    history = sparse.csr_array((np.ones(len(pairs)), indices), (len(users), len(items)))
    scores = (history @ vectors @ vectors[items.index.get_indexer(candidates)].T).toarray()
    best = np.argsort(-scores, axis=1, kind="stable")[:, :K]
    ranks = np.tile(np.arange(1, K + 1), len(users))
    return pd.DataFrame({"user": users.repeat(K), "rank": ranks, "item": candidates[best.ravel()]})


def recommend_by_kgilplus(known, hidden, items, users, candidates, options):
    columns = ["CustomerID", "StockCode"]
    with tempfile.TemporaryDirectory() as directory:
        tables = {"interactions": known[columns], "test": hidden[columns], "items": items}
        recbole_kgil.convert(name="retail", data_path=directory, quiet=True, **tables)
        settings = {
            "data_path": directory,
            "output_dir": Path(directory, "run"),
            "show_progress": False,
        }
        result = recbole_kgil.run("KGILPlus", "retail", **settings | options)
        return recbole_kgil.load(result.output_dir).recommend(
            [*users], k=K, items=[*candidates], exclude="history"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("log", help="the Online Retail CSV")
    parser.add_argument("--tenth", choices=["valid", "test"], default="test")
    parser.add_argument("--seed", type=int, default=0, help="of the choice of items")
    parser.add_argument("--options", type=json.loads, default={}, help="KGILPlus's, as JSON")
    args = parser.parse_args()
    known, hidden = hold_out_items(read_purchases(args.log), args.tenth, args.seed)
    items = build_item_table(pd.concat([known, hidden]))
    users, candidates = (pd.Index(sorted(set(hidden[c]))) for c in ("CustomerID", "StockCode"))
    lists = {
        "TF-IDF cosine": recommend_by_cosine(known, items, users, candidates, with_price=False),
        "TF-IDF cosine with price": recommend_by_cosine(
            known, items, users, candidates, with_price=True
        ),
        "KGILPlus": recommend_by_kgilplus(known, hidden, items, users, candidates, args.options),
    }
    print(f"{len(candidates)} hidden items ({args.tenth}), {len(users):,} users, at {K}")
    print(
        pd.DataFrame({name: compute_metrics(rows, hidden) for name, rows in lists.items()}).T.round(
            4
        )
    )


if __name__ == "__main__":
    main()
