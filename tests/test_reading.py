"""Atomic files as users save them: the clean file's result, or an error with the cause."""

import re

import pytest
from event_logs import load_split_dataset
from helpers import LINKS, PAIRS, TINY, TRIPLETS, drop_inactive_options, write_dataset
from hypothesis import given
from hypothesis import strategies as st

import recbole_kgil
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.ingest.readers import text
from recbole_kgil.ingest.readers.atomic_table import read_table


def edit_each_line(change):
    return lambda text, _: "".join(change(line) + "\n" for line in text.splitlines())


def edit_header(change):
    return lambda text, _: change(text.split("\n", 1)[0]) + "\n" + text.split("\n", 1)[1]


def edit_file(suffix, change):
    return lambda text, actual: change(text) if actual == suffix else text


EQUIVALENT_VARIANTS = {
    "bom": lambda text, _: "\ufeff" + text,
    "crlf": lambda text, _: text.replace("\n", "\r\n"),
    "old_mac": lambda text, _: text.replace("\n", "\r"),
    "no_last_newline": lambda text, _: text.rstrip(),
    "blank_lines": lambda text, _: "\n" + text.replace("\n", "\n\n \n\t\t\n"),
    "title": lambda text, _: "Export of 3 May, by user_id\n\n" + text,
    "commas": edit_each_line(lambda line: line.replace("\t", ",")),
    "semicolons": edit_each_line(lambda line: line.replace("\t", "; ")),
    "spaces": edit_each_line(lambda line: line.replace("\t", "   ")),
    "quoted_csv": edit_each_line(lambda line: '"' + line.replace("\t", '","') + '"'),
    "quoted_tsv": edit_each_line(lambda line: '"' + line.replace("\t", '"\t"') + '"'),
    "trailing_tabs": edit_each_line(lambda line: line + "\t"),
    "trailing_tabs_on_rows": lambda text, _: re.sub(r"(\d)\n", r"\1\t\t\n", text),
    "padded_ids": edit_each_line(lambda line: " " + line.replace("\t", " \t ") + " "),
    "column_order": edit_each_line(lambda line: "\t".join(reversed(line.split("\t")))),
    "header_case": edit_header(lambda header: header.upper().replace("_", " ")),
    "no_types": edit_header(lambda header: header.replace(":token", "")),
    "blank_unused_column": lambda text, _: text.replace("\n", "\t\n").replace(
        "\t\n", "\tx:float\n", 1
    ),
    "every_row_twice": lambda text, _: text + text.split("\n", 1)[1],
}


@pytest.mark.parametrize("edit", EQUIVALENT_VARIANTS.values(), ids=EQUIVALENT_VARIANTS)
def test_an_equivalent_variant_gives_the_clean_result(tmp_path, edit):
    clean = load_split_dataset(write_dataset(tmp_path, "clean"))
    other = load_split_dataset(write_dataset(tmp_path, "other", edit=edit))
    assert other.digest == clean.digest


FAULTS = {
    "short_row": (
        edit_file("kg", lambda t: t + "e1\tr0\n"),
        r"toy.kg, line 19: 2 fields, but the header has 3",
    ),
    "long_row": (
        edit_file("inter", lambda t: t + "\nu1\ti2\t5\n"),
        r"toy.inter, line 66: 3 fields",
    ),
    "mixed": (edit_file("kg", lambda t: t + "e1 r0 a1\n"), r"line 19: .* not separated by tabs"),
    "blank_id": (edit_file("inter", lambda t: t + "\ti2\n"), r"line 65: user_id is blank"),
    "padding": (edit_file("inter", lambda t: t + "u1\t[PAD]\n"), r"line 65: item_id is \[PAD\]"),
    "empty": (edit_file("kg", lambda t: "\n"), r"toy.kg is empty"),
    "header_only": (
        edit_file("kg", lambda t: t.split("\n")[0]),
        r"toy.kg has a header but no triplet",
    ),
    "no_header": (
        edit_file("link", lambda t: t.split("\n", 1)[1]),
        r"toy.link needs one column named item_id",
    ),
    "joined_files": (edit_file("inter", lambda t: t + t), r"line 65: the header appears again"),
    "missing": (edit_file("link", lambda t: None), r"toy.link is missing"),
    "two_entities": (edit_file("link", lambda t: t + "i0\te9\n"), r"line 19: item i0 .* e0 and e9"),
    "latin1": (
        edit_file("kg", lambda t: (t + "é\tr\tx\n").encode("cp1252")),
        r"toy.kg is not utf-8.*--encoding",
    ),
    "utf16_without_a_mark": (
        edit_file("kg", lambda t: t.encode("utf-16-le")),
        "toy.kg is not utf-8",
    ),
    "nul": (edit_file("inter", lambda t: t.replace("u1", "u1\0", 1)), "toy.inter is not utf-8"),
    "utf16": (edit_file("kg", lambda t: t.encode("utf-16")), r"toy.kg is not utf-8.*--encoding"),
    "open_quote": (
        edit_file("link", lambda t: t.replace("\t", ",").replace("e3", '"e3')),
        r"line 5: .*",
    ),
    "open_quote_at_end": (
        edit_file("link", lambda t: t.replace("\t", ",").replace("e16", '"e16')),
        r"line 18: .*",
    ),
}


@pytest.mark.parametrize(("edit", "message"), FAULTS.values(), ids=FAULTS)
def test_a_fault_is_named(tmp_path, edit, message):
    with pytest.raises(DataError, match=message):
        recbole_kgil.check(**write_dataset(tmp_path, edit=edit))


def test_the_encoding_option_reads_other_encodings(tmp_path):
    pairs = [*PAIRS, ("Zoë", "i1")]
    data = write_dataset(tmp_path, pairs=pairs, edit=lambda text, _: text.encode("utf-16"))
    assert "Zoë" in load_split_dataset(data, encoding="utf-16").users


def test_an_overlong_line_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(text, "MAX_LINE_LENGTH", 100)
    with pytest.raises(DataError, match="over the limit"):
        recbole_kgil.check(**write_dataset(tmp_path, pairs=[("u", "x" * 200)]))


def test_lines_that_span_read_chunks_are_not_split(tmp_path, monkeypatch):
    data = write_dataset(tmp_path, edit=EQUIVALENT_VARIANTS["crlf"])
    whole = load_split_dataset(data)
    monkeypatch.setattr(text, "_CHUNK_CHARACTERS", 7)
    assert load_split_dataset(data).digest == whole.digest


UNUSUAL_IDS = st.sampled_from(
    ["NA", "null", "None", "nan", "007", "7", "7.0", '"a', "=1+1", "東京", ",", "|"]
)
PRINTABLE_IDS = st.text(st.characters(exclude_categories=["C", "Z"]), min_size=1)
IDS = st.one_of(UNUSUAL_IDS, PRINTABLE_IDS).filter(lambda text: text != "[PAD]")


@given(rows=st.lists(st.tuples(IDS, IDS), min_size=1))
def test_any_id_survives_as_text(tmp_path, rows):
    write_dataset(tmp_path, pairs=rows)
    table = read_table(tmp_path / "toy" / "toy.inter", ["user_id", "item_id"], row_name="row")
    assert list(table.itertuples(index=False, name=None)) == rows


@given(body=st.text('ab"\t,; \n\r\x00[]:', max_size=40), separator=st.sampled_from("\t,; "))
def test_no_text_crashes_the_reader(tmp_path, body, separator):
    path = tmp_path / "fuzz.inter"
    path.write_text(f"user_id{separator}item_id\n{body}")
    try:
        table = read_table(path, ["user_id", "item_id"], row_name="row")
    except DataError as error:
        assert "fuzz.inter" in str(error)
    else:
        assert len(table) and all(cell and cell == cell.strip() for cell in table.to_numpy().flat)


def test_items_without_triplets_are_kept_and_are_reported(tmp_path):
    links = [("I0", "e0"), *LINKS[3:], ("spare", "e1")]
    data = write_dataset(tmp_path, pairs=PAIRS * 2, facts=TRIPLETS[:-2], links=links)
    report, splits = recbole_kgil.check(**data), load_split_dataset(data)
    assert (report.users, report.items, report.interactions) == (7, 17, 63)
    assert (report.triplets, report.linked_items, report.items_with_facts) == (15, 14, 12)
    assert len(splits.train.pairs) + len(splits.valid.pairs) + len(splits.test.pairs) == 63
    for part in "counted once: 63", "no link: 3", "i0 and I0", "no triplet: 2":
        assert part in str(report)
    assert recbole_kgil.check(**data, include_new_items=True).items == 19
    assert load_split_dataset(data, include_new_items=True).items[-2:] == ["I0", "spare"]


def test_items_that_share_an_entity_both_get_its_triplets(tmp_path):
    triplets = [*TRIPLETS, ("e0", "r9", "a0"), ("e5", "r9", "e0")]
    data = write_dataset(tmp_path, facts=triplets, links=[("i1", "e0"), LINKS[0], *LINKS[2:]])
    splits = load_split_dataset(data)
    name = splits.training_knowledge.get_node_id
    found = {
        (name(h), splits.training_knowledge.relations[r], name(t))
        for h, r, t in splits.training_knowledge.nodes.triplets
    }
    for item in "i0", "i1":
        assert {(item, "r0", "a0"), (item, "r9", "a0"), ("i5", "r9", item)} <= found
    assert (len(found), recbole_kgil.check(**data).triplets) == (22, 19)


def test_value_filters_report_what_they_drop_and_need_numbers(tmp_path):
    def write_ratings(last):
        rows = [f"{u}\t{i}\t{n % 5}" for n, (u, i) in enumerate(PAIRS)] + [f"u0\ti99\t{last}"]
        edit = edit_file("inter", lambda _: "\n".join(["user_id\titem_id\trating", *rows]))
        return write_dataset(tmp_path, edit=edit) | {"val_interval": '{rating: "(2,inf)"}'}

    report = recbole_kgil.check(**write_ratings("2.5"))
    assert report.interactions == 25 and "rating outside (2,inf): 39" in str(report)
    with pytest.raises(DataError, match="line 65: rating must be a number, but is `good`"):
        recbole_kgil.check(**write_ratings("good"))
    with pytest.raises(OptionError, match="load_col leaves out rating"):
        recbole_kgil.check(**write_ratings("3"), load_col={"inter": ["user_id", "item_id"]})


@pytest.mark.parametrize("separator", [" ", "+"])
def test_an_item_file_supplies_the_triplets(tmp_path, separator):
    def load_triplets(**options):
        knowledge = load_split_dataset(data, seq_separator=separator, **options).training_knowledge
        return {
            (
                knowledge.get_node_id(head),
                knowledge.relations[relation],
                knowledge.get_node_name(tail),
            )
            for head, relation, tail in knowledge.nodes.triplets
        }

    data = write_dataset(tmp_path)
    rows = [f"i{n}\tg{n % 2}{separator}h{n % 3}\tb{n % 4}\n" for n in range(17)]
    header = "item_id:token\tclass:token_seq\tbrand:token\n"
    (tmp_path / "toy" / "toy.item").write_text(header + "".join(rows))
    classes = {(f"i{n}", "class", c) for n in range(17) for c in (f"g{n % 2}", f"h{n % 3}")}
    brands = {(f"i{n}", "brand", f"b{n % 4}") for n in range(17)}
    assert {relation for _, relation, _ in load_triplets()} == {"r0", "r1"}
    assert load_triplets(load_col={"item": ["item_id", "class"]}) == classes
    for suffix in "kg", "link":
        (tmp_path / "toy" / f"toy.{suffix}").unlink()
    assert load_triplets() == classes | brands
    assert load_triplets(unused_col={"item": ["class"]}) == brands
    assert load_triplets(load_col={"item": ["item_id"]}) == set()


@pytest.mark.parametrize("model", ["KGIL", "KGILPlus"])
def test_use_kg_false_needs_no_kg_files(tmp_path, model):
    data = write_dataset(tmp_path, edit=lambda text, suffix: text if suffix == "inter" else None)
    assert recbole_kgil.run(model, **TINY | data, use_kg=False).data["triplets"] == 0


@pytest.mark.parametrize("loss", ["softmax", "bpr"])
def test_training_works_when_a_user_has_every_item(tmp_path, loss):
    train = [*PAIRS, *(("all", item) for item, _ in LINKS)]
    data = write_dataset(tmp_path, train=train, valid=[("u0", "i2")], test=[("u0", "i4")])
    assert recbole_kgil.run(**drop_inactive_options(TINY | data, loss=loss)).data["train"] == 80


def test_data_too_small_is_refused_before_anything_is_written(tmp_path):
    with pytest.raises(DataError, match="too small to split"):
        recbole_kgil.run(**TINY | write_dataset(tmp_path, pairs=PAIRS[::9]))
    with pytest.raises(OptionError, match="topk asks for 20 items, but the data has 17"):
        recbole_kgil.run(**write_dataset(tmp_path))
    assert not any((tmp_path / "cwd").iterdir())


def test_a_column_that_load_col_names_and_nothing_reads_is_reported(tmp_path, caplog):
    data = write_dataset(tmp_path) | {"load_col": {"inter": ["user_id", "item_id", "rating"]}}
    warning = "load_col names the column rating of toy.inter, which no model reads"
    assert warning in str(recbole_kgil.check(**data))
    assert not recbole_kgil.check(**data, unused_col={"inter": ["rating"]}).warnings
    caplog.clear()
    load_split_dataset(data)
    assert caplog.text.count(warning) == 1
