"""Tables from and to a SQL database, addressed as `URL#QUERY` or `URL#TABLE`.

No message of this module contains the URL, which may contain a password.
"""

import re
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote

import pandas as pd

from recbole_kgil.errors import DataError, OptionError

BATCH_ROWS = 200_000
_SCHEME_PATTERN = r"[A-Za-z][\w+]+://"
_ADDRESS_PATTERN = re.compile(  # a password may contain #
    rf"(?P<url>{_SCHEME_PATTERN}(?:[^:/@#]*:[^@\s]*@)?[^#]*)#(?P<statement>[^@\s]*(?:\s.*)?)", re.S
)
_TABLE_PATTERN = re.compile(r"(?:(?P<schema>\w+)\.)?(?P<name>\w+)")


def is_sql_url(value: object) -> bool:
    """Return whether `value` is a str that starts with a URL scheme, and so is not a path."""
    return isinstance(value, str) and re.match(_SCHEME_PATTERN, value) is not None


def _split_address(address: str, example: str) -> tuple[str, str]:
    """Return the URL, and the query or table name that follows it."""
    if re.match(r"(?i)(https?|ftp|s3|gs|file)://", address):
        raise OptionError("A table cannot be a web or storage URL. Pass the path of a local file.")
    match = _ADDRESS_PATTERN.fullmatch(address)
    if match is None or not match["statement"].strip():
        raise OptionError(
            f"The database URL must end with a # and {example}. In a password, write # as %23."
        )
    return match["url"], match["statement"].strip()


def _describe_error(error: Exception, url: Any) -> str:
    """Return the first line of the driver's message, without the secrets in `url`."""
    while isinstance(cause := getattr(error, "orig", None) or error.__cause__, Exception):
        error = cause
    message = str(error)
    secrets = [url.password]
    for key, values in url.normalized_query.items():
        if re.search("(?i)pass|pwd|secret|token|key|odbc_connect", key):
            secrets += values
    for secret in filter(None, secrets):
        message = message.replace(secret, "***").replace(quote(secret, safe=""), "***")
    return message.strip().partition("\n")[0].rstrip(".")[:300]


@contextmanager
def _connect(url_text: str, action: str, must_exist: bool) -> Iterator[Any]:
    """Yield a connection whose transaction is rolled back unless the caller commits it."""
    try:
        import sqlalchemy
    except ImportError:
        raise OptionError(
            "A database URL needs SQLAlchemy: pip install 'recbole-kgil[sql]'."
        ) from None
    try:
        url = sqlalchemy.make_url(url_text)
        if url.password and "@" in f"{url.host}{url.database}":
            raise ValueError
    except (sqlalchemy.exc.ArgumentError, ValueError):
        raise OptionError(
            "The database URL is invalid. Write it as postgresql://user:password@host/database,"
            " with any @ in the password as %40."
        ) from None
    is_sqlite_file = url.get_backend_name() == "sqlite" and "uri" not in url.query
    if must_exist and is_sqlite_file and not Path(url.database or "").is_file():
        raise DataError(f"Cannot {action}: the SQLite file {url.database} does not exist.")
    try:
        engine = sqlalchemy.create_engine(url, poolclass=sqlalchemy.NullPool)
    except (ImportError, sqlalchemy.exc.ArgumentError, ValueError) as error:
        raise OptionError(
            f"Cannot load the database driver {url.drivername}: {_describe_error(error, url)}."
            " Install the driver, or correct the URL."
        ) from None
    try:
        with engine.connect() as connection:
            yield connection
    except (
        sqlalchemy.exc.SQLAlchemyError,
        pd.errors.DatabaseError,
        engine.dialect.loaded_dbapi.Error,
    ) as error:
        raise DataError(f"Cannot {action}: {_describe_error(error, url)}.") from None


def iterate_sql(address: str, table_name: str) -> Iterator[pd.DataFrame]:
    """Yield the rows of a query or a table in batches of BATCH_ROWS. Nothing is committed.

    Args:
        address: A SQLAlchemy URL, `#`, and a query or a table name.
        table_name: The role of the table, such as interactions, for error messages.

    Raises:
        OptionError: If `address` is invalid, or SQLAlchemy or the driver is not installed.
        DataError: If the connection or the query fails.
    """
    example = "a table or a query, as in 'sqlite:///shop.db#SELECT * FROM orders'"
    url, statement = _split_address(address, example)
    with _connect(url, f"read {table_name} from the database", must_exist=True) as connection:
        import sqlalchemy

        query: Any = statement
        if match := _TABLE_PATTERN.fullmatch(statement):
            table = sqlalchemy.table(match["name"], schema=match["schema"])
            query = sqlalchemy.select(sqlalchemy.text("*")).select_from(table)
        # Without no_parameters, a driver would read the % of a LIKE pattern as a placeholder.
        connection.execution_options(stream_results=True, no_parameters=True)
        yield from pd.read_sql_query(
            query,
            connection,
            chunksize=BATCH_ROWS,
            coerce_float=False,  # these two keep every digit of a long numeric id
            dtype_backend="numpy_nullable",
        )


def write_sql(blocks: Iterable[pd.DataFrame], address: str) -> None:
    """Replace the rows of a database table in one transaction, or create the table.

    Args:
        blocks: The rows. Every block has the same columns.
        address: A SQLAlchemy URL, `#`, and a table name with an optional schema.

    Raises:
        OptionError: If `address` is invalid, or the table exists with other columns.
        DataError: If the connection or a statement fails. The previous rows are kept.
    """
    example = "a table name, as in 'sqlite:///shop.db#recommendations'"
    url, statement = _split_address(address, example)
    if (match := _TABLE_PATTERN.fullmatch(statement)) is None:
        raise OptionError(f"The output URL must end with a # and {example}.")
    name, schema = match["name"], match["schema"]
    with _connect(url, f"write the database table {statement}", must_exist=False) as connection:
        import sqlalchemy

        with connection.begin():
            inspector = sqlalchemy.inspect(connection)
            for index, block in enumerate(blocks):
                if index == 0 and inspector.has_table(name, schema):
                    columns = [column["name"] for column in inspector.get_columns(name, schema)]
                    if set(columns) != set(block.columns):
                        raise OptionError(
                            f"The database table {statement} has the columns {', '.join(columns)},"
                            f" but the output has {', '.join(block.columns)}. Name a new table."
                        )
                    connection.execute(sqlalchemy.table(name, schema=schema).delete())
                block.to_sql(
                    name,
                    connection,
                    schema=schema,
                    if_exists="append",
                    index=False,
                    chunksize=BATCH_ROWS,
                )
