"""Every format gives the same table, and none decompresses past the size limit."""

import bz2
import gzip
import json
import lzma
import tracemalloc
import zipfile
from pathlib import Path

import openpyxl
import pandas as pd
import pyarrow as pa
import pyarrow.parquet
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import (
    ITEM_TABLE,
    LOG,
    PAIRS,
    STYLES,
    ConvertedDataset,
    add_column,
    build_frame,
    format_csv,
    save_table,
)

from recbole_kgil.errors import DataError
from recbole_kgil.ingest.readers import compression, delimited, text, workbooks
from recbole_kgil.ingest.source_table import read_source_table
from recbole_kgil.options.conversion import ReadingOptions


def build_compressed_writer(suffix, compress):
    def write(rows):
        Path(f"t.csv{suffix}").write_bytes(compress(format_csv(rows).encode()))
        return Path(f"t.csv{suffix}")

    return write


def save_zip(rows):
    with zipfile.ZipFile("t.zip", "w") as archive:
        archive.writestr("../out/t.csv", format_csv(rows))
        archive.writestr("__MACOSX/._t.csv", b"\0\5")
    return Path("t.zip")


def save_workbook(rows, **other_sheets):
    book = openpyxl.Workbook()
    book.active.title = "Sales"
    for title, cells in ({"Sales": [["A title"], [], *rows]} | other_sheets).items():
        sheet = book[title] if title in book else book.create_sheet(title)
        for row in cells:
            sheet.append([None, *row])
        for cell in (cell for row in sheet for cell in row if cell.data_type in "fe"):
            cell.data_type = "s"
    book.save("t.xlsx")
    return Path("t.xlsx")


def build_pandas_writer(name, method, **style):
    def write(rows):
        getattr(build_frame(rows), method)(name, **style)
        return Path(name)

    return write


def save_directory(rows):
    save_table("Not data", "days/README.md")
    save_table("", "days/_SUCCESS")
    save_table(rows[:2], "days/1.csv")
    save_table([row[::-1] for row in (rows[0], *rows[2:])], "days/2.tsv", STYLES["tabs, capitals"])
    return Path("days")


FORMATS = {
    **{
        name: lambda rows, style=style: save_table(rows, style=style)
        for name, style in STYLES.items()
    },
    "bars": lambda rows: save_table(format_csv(rows, delimiter="|")),
    "gz": build_compressed_writer(".gz", gzip.compress),
    "bz2": build_compressed_writer(".bz2", bz2.compress),
    "xz": build_compressed_writer(".xz", lzma.compress),
    "zst": build_compressed_writer(".zst", lambda raw: pa.compress(raw, "zstd", asbytes=True)),
    "zip": save_zip,
    "xlsx": save_workbook,
    "jsonl": build_pandas_writer("t.jsonl", "to_json", orient="records", lines=True),
    "jsonl.gz": build_pandas_writer("t.jsonl.gz", "to_json", orient="records", lines=True),
    "json": build_pandas_writer("t.json", "to_json", orient="records"),
    "parquet": build_pandas_writer("t.parquet", "to_parquet"),
    "directory": save_directory,
    "frame": build_frame,
    "categories": lambda rows: build_frame(rows).astype("category"),
    "arrow": lambda rows: pa.Table.from_pandas(build_frame(rows)),
}
CELLS = st.text(st.sampled_from("ab7 0.,;|:\t\n\"'\\=-é日"), max_size=6).map(str.strip)
ROWS = st.lists(st.tuples(CELLS.filter(bool), CELLS, CELLS).map(list), min_size=2, max_size=8)


@pytest.mark.parametrize("write", FORMATS.values(), ids=[*FORMATS])
def test_log_converts_from_each_format(write):
    assert ConvertedDataset(write(LOG)).read_rows() == PAIRS


@pytest.mark.parametrize("write", FORMATS.values(), ids=[*FORMATS])
@settings(max_examples=settings.default.max_examples // 3)
@given(rows=ROWS)
def test_table_round_trips_through_each_format(write, rows):
    table = read_source_table(
        write([["user", "item", "note"], *rows]), "interactions", ReadingOptions()
    )
    assert [column.lower() for column in table.columns] == ["user", "item", "note"]
    read = zip(*map(table.get_texts, table.columns), strict=True)
    assert [[*map(str.split, row)] for row in read] == [[*map(str.split, row)] for row in rows]


@pytest.mark.parametrize("separator", ["::", ",", "\t", " ", ";"])
@pytest.mark.parametrize("title", ["", "Ratings\n\n"])
def test_file_without_a_header_is_named_by_a_flag(separator, title):
    content = title + "".join(separator.join([*pair, "4"]) + "\n" for pair in PAIRS)
    assert ConvertedDataset(content, interactions_header="user,item,rating").read_rows() == PAIRS
    with pytest.raises(DataError, match=r"no header row.*--interactions_header") as error:
        ConvertedDataset(content)
    assert "500" not in str(error.value)
    with pytest.raises(DataError, match="names 2 columns"):
        ConvertedDataset(content, interactions_header="user,item")


def test_first_row_of_words_is_not_offered_as_names():
    with pytest.raises(DataError, match="--interactions_header") as error:
        ConvertedDataset("ann,stool\nbo,bench\n")
    assert "stool" not in str(error.value)


def test_item_table_without_a_header():
    for rows in ITEM_TABLE[1:], [["a", "oak"], ["b", "ash"]]:
        with pytest.raises(DataError, match="--items_header"):
            ConvertedDataset([*LOG, ["500", "a"]], items=rows)
    assert ConvertedDataset(items=ITEM_TABLE[1:], items_header="id,wood").read_tails()["1"] == {
        "wood=oak"
    }


def test_repeated_header_is_skipped():
    assert ConvertedDataset([*LOG[:5], LOG[0], *LOG[5:]]).read_rows() == PAIRS


def test_files_of_one_table_need_the_same_columns():
    with pytest.raises(DataError, match="need the same columns"):
        ConvertedDataset([save_table(LOG), save_table(add_column(LOG, "rating", [1]))])


def test_unpaired_quote_between_tabs_is_literal():
    dataset = ConvertedDataset('user\titem\nann\t"Up\nbo\t12"\ncy\t"a, b"\n')
    assert [item for _, item in dataset.read_rows()] == ['"Up', '12"', "a, b"]


def test_unclosed_quote_is_rejected():
    with pytest.raises(DataError, match="line 3: a quoted field must close"):
        ConvertedDataset('user,item\nann,1\nbo,"2\ncy,3\n')


def test_another_encoding_is_named():
    Path("t.csv").write_text("user,item\nzoë,1\n", "utf-16")
    assert ConvertedDataset(Path("t.csv"), encoding="utf-16").read_rows() == [("zoë", "1")]
    with pytest.raises(DataError, match="--encoding"):
        ConvertedDataset(Path("t.csv"))


@pytest.mark.parametrize("kind", ["zip", "gz", "xlsx", "parquet"])
def test_binary_file_with_a_text_suffix_is_identified(kind):
    with pytest.raises(DataError, match="correct suffix") as error:
        ConvertedDataset(FORMATS[kind](LOG).rename("log.csv"))
    assert "encoding" not in str(error.value)


@pytest.mark.parametrize("kind", ["zip", "gz", "bz2", "xz", "xlsx", "parquet", "jsonl"])
def test_truncated_file_is_rejected(kind):
    path = FORMATS[kind](LOG)
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(DataError, match=path.name):
        ConvertedDataset(path)


def test_workbook_sheet_is_named_if_it_has_several_tables():
    path = save_workbook(LOG, Notes=[["Made in May"]], Stock=ITEM_TABLE)
    with pytest.raises(DataError, match=r"Sales, Stock. Name one, as in t.xlsx#Sales"):
        ConvertedDataset(path, items=path)
    dataset = ConvertedDataset(path, items=Path("t.xlsx#Stock"))
    assert dataset.read_rows() == PAIRS and len(dataset.read_rows("kg")) == 9


def test_workbook_numbers_and_dates():
    dataset = ConvertedDataset(
        save_workbook([["user", "item", "date"], [7, 1.0, pd.Timestamp("1970-01-02")]])
    )
    assert dataset.read_rows() == [("7", "1", "86400")]


def test_only_typed_integers_are_marked_as_integers():
    assert ConvertedDataset(build_frame(LOG).astype({"item_id": int})).record["integer_ids"] == [
        "item"
    ]
    assert ConvertedDataset(LOG).record["integer_ids"] == []


def test_formula_without_a_stored_value_is_rejected():
    book = openpyxl.Workbook()
    for row in ["=TODAY()"], ["user", "item", "quantity"], [1, 2, 3], [1, 3, "=0-C3"]:
        book.active.append(row)
    book.save("t.xlsx")
    with pytest.raises(DataError, match="cell C4: the formula has no stored value"):
        ConvertedDataset(Path("t.xlsx"))


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('{"user": 1, "item": }', "line 4: invalid JSON"),
        ("17", "line 4: expected a JSON object"),
        ('{"user": 1, "item": 2, "rating": "good"}', "line 4: rating must be a number"),
    ],
)
def test_json_lines_error_names_its_line(line, message):
    valid = '{"user": 1, "item": 1, "rating": 4}\n'
    with pytest.raises(DataError, match=message):
        ConvertedDataset(save_table(f"{valid}\n{valid}{line}\n{valid}", "t.jsonl"))


def test_json_lines_keep_long_ids_and_keys_of_later_batches(monkeypatch):
    monkeypatch.setattr(text, "_CHUNK_CHARACTERS", 40)
    records = [{"user": 2**60 + 1, "item": 1}, {"user": None, "item": 1}] * 2
    records.append({"user": "bo", "item": 2.0, "detail": {"quantity": 3}})
    dataset = ConvertedDataset(save_table("\n".join(map(json.dumps, records)), "t.jsonl"))
    assert dataset.read_rows() == [(str(2**60 + 1), "1", "1")] * 2 + [("bo", "2", "3")]


@pytest.mark.parametrize("is_text", [False, True])
def test_each_element_of_an_item_list_is_an_event(is_text):
    lists = [[{"sku": "a", "qty": 2}, {"sku": "b", "qty": 1}], [], [{"sku": "a", "qty": 5}]]
    log = pd.DataFrame({"user": ["ann", "bo", "cy"], "products": lists})
    if is_text:
        log["products"] = log["products"].map(json.dumps)
    dataset = ConvertedDataset(log)
    assert dataset.read_rows() == [("ann", "a", "2"), ("ann", "b", "1"), ("cy", "a", "5")]
    assert dataset.record["summary"]["left_out"] == {"no item": 1}
    assert ConvertedDataset("user;item\nann;[4, 5]\n").read_rows() == [("ann", "4"), ("ann", "5")]


def test_ntriples_give_iris_and_literals():
    lines = [
        "# a comment",
        "<urn:a> <urn:maker> _:b1 .",
        r'<urn:a> <urn:note> "a \"caf\u00E9\" table"@en-GB . # another',
        '<urn:a> <urn:legs> "4"^^<urn:integer> .',
        '<urn:a> <urn:note> "" .',
    ]
    log = "user,item\nann,urn:a\n"
    dataset = ConvertedDataset(log, triplets=save_table("\n".join(lines), "t.nt"))
    assert dataset.read_tails() == {"urn:a": {"_:b1", 'a "café" table', "4"}}
    with pytest.raises(DataError, match="line 6: expected an N-Triples statement"):
        ConvertedDataset(log, triplets=save_table("\n".join([*lines, "a b"]), "t.nt"))


@pytest.mark.parametrize("separator", [",", "\t"])
@pytest.mark.parametrize("note", ["plain", 'two\n"lines"'])
def test_batch_size_does_not_change_the_result(monkeypatch, separator, note):
    log = add_column(
        add_column(LOG, "note", [note, "", "x"]), "date", ["13/01/2020 8:00", "14/01/2020 9:00"]
    )
    path = save_table(format_csv([*log, ["", "", "", ""], *log[1:]], delimiter=separator))
    expected = ConvertedDataset(path)
    expected_report = expected.check()
    monkeypatch.setattr(text, "_CHUNK_CHARACTERS", 17)
    monkeypatch.setattr(delimited, "_BLOCK_BYTES", 100)
    monkeypatch.setattr(delimited, "BATCH_BYTES", 200)
    dataset = ConvertedDataset(path)
    assert dataset.read_rows() == expected.read_rows() and len(dataset.read_rows()) == 48
    assert dataset.check().interactions == expected_report.interactions == 24
    line_number = path.read_text().count("\n") + 1
    path.write_text(path.read_text() + separator.join(["7", "7", "", "soon"]))
    with pytest.raises(DataError, match=f"line {line_number}: date"):
        ConvertedDataset(path)


def write_oversized_files():
    """Write small files that each decompress to more than 4 MiB, and return their names."""
    block, names = b"1,1\n" * 2**18, ["big.zip", "big.xlsx", "far.xlsx", "long.pq", "tall.pq"]
    compressors = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress}
    compressors["zst"] = lambda raw: pa.compress(raw, "zstd", True)
    for suffix, compress in compressors.items():
        names.append(f"big.csv.{suffix}")  # concatenated streams, 64 MiB in all
        Path(names[-1]).write_bytes(compress(block[: 2**16]) * 1024)
    for name in "big.zip", "big.xlsx":
        with zipfile.ZipFile(name, "w", zipfile.ZIP_DEFLATED) as archive:
            archive.writestr("t.csv", block * 5)
    book = openpyxl.Workbook()
    book.active["A1"] = book.active["XFD1048576"] = "user"
    book.save("far.xlsx")
    codes = pa.repeat(pa.scalar(0, pa.int32()), 100_000)
    repeated = pa.DictionaryArray.from_arrays(codes, ["x" * 20_000])
    pyarrow.parquet.write_table(pa.table({"user": repeated}), "long.pq", store_schema=False)
    pyarrow.parquet.write_table(pa.table({"user": pa.chunked_array([codes] * 10)}), "tall.pq")
    return names


def test_decompression_bomb_is_rejected_before_it_is_allocated(monkeypatch):
    names = write_oversized_files()
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", 2**22)
    monkeypatch.setattr(workbooks, "MAX_WORKBOOK_BYTES", 2**22)
    previous_peak = pa.default_memory_pool().max_memory()
    tracemalloc.start()
    try:
        for name in names:
            with pytest.raises(DataError, match=f"{name}.* the limit"):
                ConvertedDataset(Path(name))
        assert tracemalloc.get_traced_memory()[1] < 2**25
    finally:
        tracemalloc.stop()
    assert pa.default_memory_pool().max_memory() <= max(previous_peak, 2**26)


def test_large_file_with_a_normal_compression_ratio_is_read(monkeypatch):
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", 10)
    assert ConvertedDataset(FORMATS["gz"](LOG)).read_rows() == PAIRS
