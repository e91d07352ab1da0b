"""Tables from and to a SQL database, on SQLite."""

import sqlite3
import traceback
from contextlib import closing
from pathlib import Path

import pandas as pd
import pytest
import sqlalchemy
from tables import ITEM_TABLE, LOG, ConvertedDataset, add_column, build_frame

import recbole_kgil
from recbole_kgil.errors import KGILError
from recbole_kgil.ingest.readers import sql

URL = "sqlite:///shop.db"
ORDERS = add_column(add_column(LOG, "quantity", [1, 2.5]), "date", ["2022-01-05", "2022-02-06"])
LISTS = pd.DataFrame({"user": ["a", "b"], "rank": [1, 1], "item": ["007", "x'); --"]})


def run_query(query):
    with closing(sqlite3.connect("shop.db")) as connection, connection:
        return connection.execute(query).fetchall()


@pytest.fixture(autouse=True)
def database(sandbox, monkeypatch):
    monkeypatch.setattr(sql, "BATCH_ROWS", 5)
    with closing(sqlite3.connect("shop.db")) as connection:
        build_frame(ORDERS).to_sql("orders", connection, index=False)
        build_frame(ITEM_TABLE).to_sql("products", connection, index=False)


def test_query_and_table_give_the_result_of_files():
    query = f"{URL}#SELECT * FROM orders WHERE date LIKE '%2022%' AND ' :a@b#' != ''"
    dataset = ConvertedDataset([query], items=[f"{URL}#products"])
    expected = ConvertedDataset(ORDERS, items=ITEM_TABLE)
    assert dataset.read_rows() == expected.read_rows()
    assert dataset.read_tails() == expected.read_tails()
    assert "shop.db" not in str(dataset.record)


def test_nulls_in_some_batches_keep_long_integer_ids():
    user = f"CASE WHEN rowid > 7 THEN {2**60} + rowid END AS user"
    dataset = ConvertedDataset([f"{URL}#SELECT {user}, item_id FROM orders"])
    assert dataset.read_tokens("user_id") == [str(2**60 + row) for row in range(8, 25)]


def test_reading_commits_nothing():
    with pytest.raises(KGILError):
        ConvertedDataset([f"{URL}#DELETE FROM orders"])
    assert run_query("SELECT count(*) FROM orders") == [(24,)]


@pytest.mark.parametrize(
    ("address", "message"),
    [
        (URL, "must end with a #"),
        (f"{URL}#SELECT * FROM absent", "no such table: absent"),
        (f"{URL}#SELECT * FROM orders WHERE 0", "has no rows"),
        (f"{URL}#SELECT *, item_id FROM orders", "two columns named item_id"),
        ("sqlite:///absent.db#orders", "absent.db does not exist"),
        ("https://example.test/log.csv", "local file"),
    ],
)
def test_invalid_source_is_reported(address, message):
    with pytest.raises(KGILError, match=message):
        ConvertedDataset([address])
    assert not Path("absent.db").exists()


@pytest.mark.parametrize(
    "url",
    [
        "nodriver://ann:{0}@db/shop#orders",
        "nodriver://ann:a#{0}@db/shop#orders",
        "nodriver://ann:a#{0}@db/shop",
        "nodriver://ann:a@{0}@db/shop#orders",
        "nodriver://ann:{0}/shop#orders",
        "nodriver://db/shop?password={0}#orders",
        "sqlite://ann:{0}@db/shop.db#orders",
    ],
)
def test_password_is_in_no_error(url):
    password = "Tr0ub4dor"
    address = url.format(password)
    for call in (
        lambda: recbole_kgil.convert(name="a", interactions=address),
        lambda: recbole_kgil.convert(address, name="a"),
        lambda: sql.write_sql([LISTS], address),
    ):
        with pytest.raises(KGILError) as error:
            call()
        assert password not in "".join(traceback.format_exception(error.value))


def test_password_that_a_driver_echoes_is_masked(monkeypatch):
    def create_failing_engine(url, **_):
        def connect():
            raise sqlite3.OperationalError(f"login failed with {url.password}")

        return create_engine("sqlite://", creator=connect)

    create_engine = sqlalchemy.create_engine
    monkeypatch.setattr(sqlalchemy, "create_engine", create_failing_engine)
    with pytest.raises(KGILError, match=r"login failed with \*\*\*\.$"):
        ConvertedDataset(["nodriver://ann:p%40ss@db/shop#orders"])


def test_output_replaces_the_rows_of_an_earlier_output():
    sql.write_sql([LISTS, LISTS], f"{URL}#lists")
    sql.write_sql([LISTS[1:], LISTS[:1]], f"{URL}#lists")
    assert run_query("SELECT * FROM lists") == [("b", 1, "x'); --"), ("a", 1, "007")]


def test_failed_output_keeps_the_earlier_rows():
    def generate_blocks():
        yield LISTS[:1]
        raise KeyboardInterrupt

    sql.write_sql([LISTS], f"{URL}#lists")
    with pytest.raises(KeyboardInterrupt):
        sql.write_sql(generate_blocks(), f"{URL}#lists")
    assert len(run_query("SELECT * FROM lists")) == 2


def test_output_does_not_overwrite_another_table():
    with pytest.raises(KGILError, match="orders has the columns user_id"):
        sql.write_sql([LISTS], f"{URL}#orders")
    assert run_query("SELECT count(*) FROM orders") == [(24,)]
