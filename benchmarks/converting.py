"""Time `convert` on ten million rows, beside `pandas.read_csv` on the same file."""

import argparse
import shutil
import statistics
import tempfile
import time
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

import recbole_kgil

SECONDS_PER_YEAR = 365 * 86_400


def write_log(path, layout, rows):
    """Write a CSV log with 50 rows per user and 200 per item, on average."""
    random = np.random.default_rng(0)
    users = random.integers(rows // 50, size=rows)
    items = (random.random(rows) ** 3 * (rows // 200)).astype(int)
    seconds = 1_704_067_200 + random.integers(SECONDS_PER_YEAR, size=rows)
    ratings = random.integers(1, 6, size=rows)
    if layout == "numbers":  # as MovieLens: grouped by user, so convert must sort every row
        table = {"user_id": np.sort(users), "item_id": items, "rating": ratings}
        table["timestamp"] = seconds
    else:  # as a shop exports it: text ids and dates, oldest first
        table = {
            name: pc.binary_join_element_wise(prefix, pa.array(ids).cast(pa.string()), "")
            for name, prefix, ids in (("customer", "C-", users), ("sku", "SKU-", items))
        }
        table |= {"quantity": ratings, "date": pa.array(np.sort(seconds), pa.timestamp("s"))}
    if layout == "us-dates":  # which Arrow does not parse
        table["date"] = pc.strftime(table["date"], "%m/%d/%Y %H:%M:%S")
    pyarrow.csv.write_csv(pa.table(table), path, pyarrow.csv.WriteOptions(quoting_style="none"))


def measure_seconds(work):
    wall, cpu = time.perf_counter(), time.process_time()
    work()
    return time.perf_counter() - wall, time.process_time() - cpu


def compare_with_pandas(path, repeats):
    """Return the median wall and CPU seconds of reading and of converting, run alternately."""
    reading, converting = [], []
    settings = {"name": "log", "data_path": path.parent, "quiet": True}
    for _ in range(repeats):
        reading.append(measure_seconds(lambda: pd.read_csv(path)))
        converting.append(
            measure_seconds(lambda: recbole_kgil.convert(interactions=path, **settings))
        )
        shutil.rmtree(path.parent / "log")
    return [[*map(statistics.median, zip(*times, strict=True))] for times in (reading, converting)]


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--repeats", type=int, default=3)
    args = parser.parse_args()
    print(f"{args.rows:,} rows, {pa.cpu_count()} thread(s); wall seconds (CPU seconds)")
    for layout in ("numbers", "text", "us-dates"):
        with tempfile.TemporaryDirectory() as directory:
            write_log(path := Path(directory, "log.csv"), layout, args.rows)
            (read, read_cpu), (ours, our_cpu) = compare_with_pandas(path, args.repeats)
        print(
            f"{layout:8} pandas {read:.2f} ({read_cpu:.2f})  convert {ours:.2f} ({our_cpu:.2f})"
            f"  ratio {ours / read:.2f} ({our_cpu / read_cpu:.2f})"
        )


if __name__ == "__main__":
    main()
