"""docs/nightly.md, run as it is written on a SQLite database."""

import io
import json
import os
import re
import sqlite3
import subprocess
from contextlib import closing, redirect_stdout
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from helpers import ROOT

import recbole_kgil
from recbole_kgil.cli import main

pytest.importorskip("sqlalchemy")

PAGE = (ROOT / "docs" / "nightly.md").read_text("utf-8")
# Forwards each command to the test process, which has already imported PyTorch.
FORWARDING_PROGRAM = """#!/bin/sh
printf '%s\\n' "$#" "$@" > "$REQUESTS"
read status < "$RESPONSES"
cat output
exit $status
"""


def read_code_blocks(language):
    return re.findall(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)


def run_script(script):
    """Run `script` in sh, and each of its recbole-kgil commands in this process."""
    (reader, writer), (status_reader, status_writer) = os.pipe(), os.pipe()
    environment = {"PATH": f"{Path('bin').absolute()}:{os.environ['PATH']}"}
    environment |= {"REQUESTS": f"/dev/fd/{writer}", "DB": "sqlite:///shop.db"}
    environment["RESPONSES"] = f"/dev/fd/{status_reader}"
    with subprocess.Popen(
        ["sh", "-ec", script], env=environment, pass_fds=[writer, status_reader]
    ) as process:
        os.close(writer)
        os.close(status_reader)
        with open(reader) as requests, open(status_writer, "w") as responses:
            for count in requests:
                arguments, status = [next(requests).rstrip("\n") for _ in range(int(count))], 70
                try:
                    with redirect_stdout(io.StringIO()) as output:
                        status = main(arguments)
                finally:
                    Path("output").write_text(output.getvalue())
                    print(status, file=responses, flush=True)
    assert process.returncode == 0


def create_database():
    random, count = np.random.default_rng(0), 900
    customer = random.integers(40, size=count)
    category = np.where(random.random(count) < 0.8, customer % 4, random.integers(4, size=count))
    product = np.char.add("P", (4 * random.integers(15, size=count) + category).astype(str))
    hours = np.sort(random.uniform(0, 20 * 24, count)).round(2)
    times = pd.Timestamp("2024-02-12") + pd.to_timedelta(hours, "h").round("s")
    orders = pd.DataFrame({"customer_id": customer, "product_id": product, "ordered_at": times})
    orders.loc[::6, "product_id"] = "POST"
    ids = [*(f"P{index}" for index in range(60)), "POST"]
    products = pd.DataFrame({"product_id": ids, "title": [f"Product {each}" for each in ids]})
    products["category"] = np.resize(["tea", "jam", "oil", "rice"], len(ids))
    products["price"] = random.uniform(1, 20, len(ids)).round(2)
    with closing(sqlite3.connect("shop.db")) as connection:
        orders.to_sql("orders", connection, index=False)
        products.to_sql("products", connection, index=False)
    return products


def read_stored_lists():
    return pd.read_sql("SELECT * FROM recommendations", "sqlite:///shop.db")


def test_the_page_runs_as_written():
    products = create_database()
    Path("bin").mkdir()
    Path("bin/recbole-kgil").write_text(FORWARDING_PROGRAM)
    Path("bin/recbole-kgil").chmod(0o755)
    *until_promotion, rollback = read_code_blocks("sh")

    run_script("".join(until_promotion))
    comparison = json.loads(Path("runs/2024-03-01-comparison.json").read_text())
    assert comparison["passed"] and comparison["counts"]["rows"] > 0
    assert os.readlink("runs/current") == "2024-03-01-retrained"
    assert "Product POST" in Path("report.html").read_text("utf-8")
    promoted = read_stored_lists()
    assert promoted["item"].tolist() == recbole_kgil.recommend("runs/current")["item"].tolist()
    lists = promoted.merge(products, left_on="item", right_on="product_id")
    assert (
        "POST" not in set(lists["item"]) and lists.groupby(["user", "category"]).size().max() == 4
    )

    run_script(rollback)
    expected = recbole_kgil.recommend("runs/2024-03-01-updated")["item"].tolist()
    assert read_stored_lists()["item"].tolist() == expected != promoted["item"].tolist()

    namespace = {}
    exec("".join(read_code_blocks("python")), namespace)
    assert set(namespace["result"]["segments"]) == {"tea", "jam", "oil", "rice"}
