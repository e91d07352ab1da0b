"""Conversion of the KGAT and S3-Rec layouts."""

import io
import zipfile

import pytest

import recbole_kgil
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.errors import DataError, KGILError
from recbole_kgil.ingest.readers import compression
from recbole_kgil.registry import resolve_options

FILES = {
    "train.txt": b"0 0 1 1 2\n1 2 4\n2\n",
    "test.txt": b"0 4\n2 0\n",
    "kg_final.txt": b"0 0 5\n3 1 6\n6 1 4\n",
    "relation_list.txt": b"org_id remap_id\nmade by 0\ngenre 1\n",
}
EXPECTED = {
    "train.inter": "user_id:token\titem_id:token\n0\t0\n0\t1\n0\t2\n1\t2\n1\t4\n",
    "test.inter": "user_id:token\titem_id:token\n0\t4\n2\t0\n",
    "kg": "head_id:token\trelation_id:token\ttail_id:token\n"
    "0\tmade by\t5\n3\tgenre\t6\n6\tgenre\t4\n",
    "link": "item_id:token\tentity_id:token\n" + "".join(f"{n}\t{n}\n" for n in range(5)),
}

SEPARATELY_NUMBERED = FILES | {"kg_final.txt": b"0 0 0\n1 0 1\n2 1 0\n4 1 2\n"}
SEQUENCES = {
    "Toys.txt": b"1 1 2 3 4\n2 3 1 5\n",
    "Toys_item2attributes.json": b'{"1": [1, 2], "2": [2], "6": [1]}',
}


def write_layout(directory, files):
    directory.mkdir(parents=True)
    for name, content in files.items():
        if content is not None:
            (directory / name).write_bytes(content)
    return directory


def read_atomic_files(directory):
    files = (path for path in directory.iterdir() if path.suffix != ".json")
    return {path.name.partition(".")[2]: path.read_text() for path in files}


def build_zip(member, without=slice(0)):
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        archive.writestr(member, FILES["kg_final.txt"])
    del (raw := bytearray(buffer.getvalue()))[without]
    return {"kg_final.txt": None, "kg_final.txt.zip": raw}


def replace_in_files(old, new):
    return {
        name: content.replace(old, new) for name, content in FILES.items() if "list" not in name
    }


@pytest.mark.parametrize(
    "changes",
    [
        {},
        replace_in_files(b"\n", b" \r\n\r\n"),
        replace_in_files(b" ", b"\t"),
        replace_in_files(b" ", b", "),
        {"train.txt": b"\xef\xbb\xbf" + FILES["train.txt"]},
        {"kg_final.txt": None, "kg.txt": FILES["kg_final.txt"]},
        build_zip("kg_final.txt"),
        build_zip("../../kg_final.txt"),
    ],
)
def test_kgat_formatting_variants_give_the_same_files(tmp_path, changes):
    target = recbole_kgil.convert(write_layout(tmp_path / "raw", FILES | changes), "mine")
    assert read_atomic_files(target) == EXPECTED
    assert sorted(path.name for path in tmp_path.iterdir()) == ["cwd", "raw"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"train.txt": b"0 1\n\n1 x2\n"}, "train.txt, line 3: `x2` is not a whole number"),
        ({"train.txt": b"0 -1\n"}, "line 1: `-1` is not a whole number"),
        ({"train.txt": b"0\n1\n"}, "train.txt has no interaction"),
        ({"test.txt": b""}, "test.txt is empty"),
        ({"test.txt": None}, "Cannot read .*test.txt"),
        ({"kg_final.txt": b"0 0 5\n1 1\n"}, "kg_final.txt, line 2: 2 fields"),
        ({"kg_final.txt": None}, "has no triplets"),
        ({"kg_final.txt": None, "kg_final.txt.zip": b"no zip"}, "cannot be decompressed"),
        (build_zip("kg_final.txt", without=slice(35, 50)), "cannot be decompressed"),
        (build_zip("other.txt"), "must hold one kg_final.txt"),
    ],
)
def test_invalid_kgat_file_is_reported_and_writes_nothing(tmp_path, changes, message):
    with pytest.raises(DataError, match=message):
        recbole_kgil.convert(
            write_layout(tmp_path / "raw", FILES | changes), "mine", tmp_path / "out"
        )
    assert not (tmp_path / "out").exists()


def test_separately_numbered_tails_require_the_tails_option(tmp_path):
    raw = write_layout(tmp_path / "raw", SEPARATELY_NUMBERED)
    with pytest.raises(DataError, match="--tails=own"):
        recbole_kgil.convert(raw, "mine")
    for tails, entities in ("own", 3), ("items", 0):
        recbole_kgil.convert(raw, tails, tails=tails)
        assert recbole_kgil.check(tails).entities == entities


def test_sequences_keep_their_order_and_hold_out_the_last_items(tmp_path):
    recbole_kgil.convert(write_layout(tmp_path / "raw", SEQUENCES), "toys")
    splits = load_data(resolve_options((), {"dataset": "toys", "topk": [1]})).splits
    items = list(splits.knowledge.items)
    for part, expected in (splits.train, "132"), (splits.valid, "13"), (splits.test, "54"):
        assert [items[item] for item in part.item] == [*expected]
    assert recbole_kgil.check("toys").entities == 2


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"Toys_item2attributes.json": b"[1]"}, "must map each item"),
        ({"Pets_item2attributes.json": b"{}"}, "several data sets"),
        ({"Toys_item2attributes.json": None}, "--interactions"),
    ],
)
def test_invalid_sequence_layout_is_reported(tmp_path, changes, message):
    with pytest.raises(DataError, match=message):
        recbole_kgil.convert(write_layout(tmp_path / "raw", SEQUENCES | changes), "toys")


def test_relation_named_like_the_padding_keeps_its_number(tmp_path):
    files = FILES | {"relation_list.txt": b"[PAD] 0\ngenre 1\n"}
    recbole_kgil.convert(write_layout(tmp_path / "raw", files), "mine")
    assert recbole_kgil.check("mine").relations == 2


def test_archive_over_the_size_limit_is_rejected(tmp_path, monkeypatch):
    monkeypatch.setattr(compression, "MAX_DECOMPRESSED_BYTES", 5)
    monkeypatch.setattr(compression, "MAX_EXPANSION", 0)
    with pytest.raises(DataError, match="at most"):
        recbole_kgil.convert(
            write_layout(tmp_path / "raw", FILES | build_zip("kg_final.txt")), "mine"
        )


@pytest.mark.parametrize(("name", "message"), [("mine", "already exists"), ("../up", "not a path")])
def test_convert_never_overwrites_or_escapes(tmp_path, name, message):
    recbole_kgil.convert(write_layout(tmp_path / "raw", FILES), "mine")
    with pytest.raises(KGILError, match=message):
        recbole_kgil.convert(tmp_path / "raw", name)
