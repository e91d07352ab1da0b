"""Small synthetic tables, functions that save them, and a reader of convert's output."""

import csv
import io
import itertools
import json
from pathlib import Path

import pandas as pd

import recbole_kgil

# Six users with four of nine items each.
PAIRS = [
    (str(500 + user), str((2 * user + step) % 9 + 1)) for step in range(4) for user in range(6)
]
ITEMS = [str(item) for item in range(1, 10)]
LOG = [["user_id", "item_id"], *map(list, PAIRS)]
_name_counter = itertools.count()


def add_column(rows, name, values):
    """Append a column, repeating `values` to fill it."""
    cells = itertools.chain([name], itertools.cycle(map(str, values)))
    return [[*row, cell] for row, cell in zip(rows, cells, strict=False)]


def build_item_table(**columns):
    rows = [["item_id"], *([item] for item in ITEMS)]
    for name, values in columns.items():
        rows = add_column(rows, name, values)
    return rows


ITEM_TABLE = build_item_table(wood=["oak", "ash", "elm"])


def format_csv(rows, **style):
    text = io.StringIO()
    csv.writer(text, **{"lineterminator": "\n"} | style).writerows(rows)
    return text.getvalue()


STYLES = {
    "commas": format_csv,
    "semicolons": lambda rows: "\ufeff" + format_csv(rows, delimiter=";", lineterminator="\r\n"),
    "tabs, capitals": lambda rows: format_csv([map(str.upper, rows[0]), *rows[1:]], delimiter="\t"),
    "title, empty rows": lambda rows: format_csv(
        [["Export of 3 May, by user Ann"], [], *rows[:3], [""] * len(rows[0]), *rows[3:], []],
        quoting=csv.QUOTE_ALL,
    ),
}


def save_table(rows, name=None, style=format_csv):
    path = Path(name or f"table{next(_name_counter)}.csv")
    path.parent.mkdir(exist_ok=True)
    path.write_bytes((rows if isinstance(rows, str) else style(rows)).encode())
    return path


def build_frame(rows):
    return pd.DataFrame(rows[1:], columns=rows[0])


class ConvertedDataset:
    """Runs convert. A table given as rows or as text is saved to a file first."""

    def __init__(self, interactions=LOG, style=format_csv, **given):
        given["interactions"] = interactions
        for table_name in (
            "interactions",
            "valid",
            "test",
            "items",
            "triplets",
            "links",
            "names",
            "users",
        ):
            table = given.get(table_name)
            if isinstance(table, str) or (isinstance(table, list) and isinstance(table[0], list)):
                given[table_name] = save_table(table, style=style)
        self.name = f"set{next(_name_counter)}"
        self.directory = recbole_kgil.convert(name=self.name, **{"quiet": True} | given)
        self.record = json.loads((self.directory / f"{self.name}.json").read_text("utf-8"))

    def read_rows(self, suffix="inter"):
        path = self.directory / f"{self.name}.{suffix}"
        lines = path.read_bytes().decode().split("\n")[1:-1] if path.exists() else []
        return [tuple(line.split("\t")) for line in lines]

    def read_column(self, field, suffix="inter"):
        header = (self.directory / f"{self.name}.{suffix}").read_text("utf-8").split("\n")[0]
        index = header.split("\t").index(f"{field}:float")
        return [float(row[index]) for row in self.read_rows(suffix)]

    def read_tails(self):
        """Return the set of tails of each head."""
        tails = {}
        for head, _, tail in self.read_rows("kg"):
            tails.setdefault(head, set()).add(tail)
        return tails

    def read_tokens(self, field, suffix="inter"):
        header = (self.directory / f"{self.name}.{suffix}").read_text("utf-8").split("\n")[0]
        index = header.split("\t").index(f"{field}:token")
        return [row[index] for row in self.read_rows(suffix)]

    def check(self):
        return recbole_kgil.check(self.name)
