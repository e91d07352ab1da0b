"""The writer of atomic files."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from recbole_kgil.ingest.readers.cells import cast_to_text

BATCH_ROWS = 1 << 16
_MAX_PENDING_BATCHES = 64
_WRITE_OPTIONS = pyarrow.csv.WriteOptions(
    include_header=False, batch_size=1 << 13, delimiter="\t", quoting_style="none"
)


def _format_lines(batch: pa.Table) -> pa.Buffer | bytes:
    columns, stream = [cast_to_text(column) for column in batch.columns], pa.BufferOutputStream()
    try:
        pyarrow.csv.write_csv(pa.table(columns, batch.column_names), stream, _WRITE_OPTIONS)
    except pa.ArrowInvalid:  # Arrow refuses to write an unescaped quote
        return "\n".join([*pc.binary_join_element_wise(*columns, "\t").to_pylist(), ""]).encode()
    return stream.getvalue()


def write_atomic(table: pd.DataFrame, path: Path) -> None:
    """Write a table as an atomic file, in batches.

    Args:
        table: Float columns are written as `:float`, and the others as `:token`. Tokens must not
            contain a tab or a line break. Quotes are not escaped.
        path: The output file.
    """
    cells = pa.table({column: pa.array(table[column]) for column in table})
    header = [
        f"{field.name}:{'float' if pa.types.is_floating(field.type) else 'token'}"
        for field in cells.schema
    ]
    batches = [cells.slice(start, BATCH_ROWS) for start in range(0, len(cells), BATCH_ROWS)]
    with open(path, "wb") as file, ThreadPoolExecutor(pa.cpu_count()) as pool:
        file.write(("\t".join(header) + "\n").encode())
        for start in range(0, len(batches), _MAX_PENDING_BATCHES):
            file.writelines(pool.map(_format_lines, batches[start : start + _MAX_PENDING_BATCHES]))
