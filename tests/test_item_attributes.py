"""Conversion of item columns to attributes, in convert and in update."""

import json

import pandas as pd
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tables import (
    ITEM_TABLE,
    ITEMS,
    LOG,
    PAIRS,
    ConvertedDataset,
    add_column,
    build_frame,
    build_item_table,
    save_table,
)

from recbole_kgil.errors import KGILError
from recbole_kgil.ingest.attributes import extract_attribute_values, fit_column
from recbole_kgil.ingest.updates import read_update
from recbole_kgil.options.conversion import ReadingOptions

WOODS = {item: {f"wood={wood}"} for item, wood in ITEM_TABLE[1:]}
USES = [{"use=sit", "use=eat"}, {"use=eat"}, {"use=nap", "use=sit"}]
PRICES = [2, 3.5, 6, 11, 20, 45, 90, 400, 1250.5]
BLURBS = [
    f"The {shade} {thing} for a home, model {'abcdefghi'[3 * row + column] * 2}"
    for row, shade in enumerate(["pale", "dark", "Striped"])
    for column, thing in enumerate(["stool", "bench", "DESK"])
]


def read_first_tails(dataset):
    return [dataset.read_tails().get(item, set()) for item in ITEMS[:3]]


@pytest.mark.parametrize(
    ("column", "cells", "expected"),
    [
        ("use", ["sit|eat", "eat", "nap | SIT"], USES),
        ("use", ["sit, eat", "eat", "nap,sit"], USES),
        ("use", ["sit; eat", "eat", "nap;sit"], USES),
        ("use", ["['sit', 'eat']", "['eat']", "['nap' 'sit']"], USES),
        ("use", ['["sit", "eat"]', '["eat", null]', '[{"id": 4, "name": "nap"}, "sit"]'], USES),
        ("use", ["{sit,eat}", "{eat}", "{nap,sit}"], USES),
        ("use:token_seq", ["sit eat", "eat", "nap sit"], USES),
        ("use", ["['a, b']", "[]", '["it\'s"]'], [{"use=a, b"}, set(), {"use=it's"}]),
        ("by", ["Ek, Bo", "Ek, Al", "Li, Al"], [{"by=Ek, Bo"}, {"by=Ek, Al"}, {"by=Li, Al"}]),
        ("by", ["Ek, AB|Li", "Li", '5" Co'], [{"by=Ek, AB", "by=Li"}, {"by=Li"}, {'by=5" Co'}]),
        ("by", ["Ek", "n/a", "NULL", "EK", "-", "?"], [{"by=Ek"}, set(), set()]),
        ("year", [1987, "1987.0", 2003], [{"year=1987"}, {"year=1987"}, {"year=2003"}]),
        ("legs", [4, "\uff14", "#DIV/0!"], [{"legs=4"}, {"legs=4"}, set()]),
        ("zip", ["0150", "0150", "150"], [{"zip=0150"}, {"zip=0150"}, {"zip=150"}]),
        ("folds", [1, 0, "1.0"], [{"folds=yes"}, set(), {"folds=yes"}]),
        ("folds", ["No", "YES", ""], [set(), {"folds=yes"}, set()]),
        ("folds", [True, False, False], [{"folds=yes"}, set(), set()]),
        (
            "meta",
            ['{"legs": 3}', "{'legs': 4, 'top': 'a'}", "{}"],
            [{"legs=3"}, {"legs=4", "top=a"}, set()],
        ),
        ("serial", [f"s{n}" for n in range(9)], [set()] * 3),
        ("use", ["sit::eat", "eat", "nap::sit"], USES),
        ("size", ["3/8 in", "3", "8 in", "5/8 in"], [{"size=3/8 in"}, {"size=3"}, {"size=8 in"}]),
        ("photo", ["http://a.test/1", "http://a.test/none"], [set()] * 3),
        ("file", ["a.jpg", "b.jpg", "missing.png"], [set()] * 3),
        (
            "by",
            ["http://a.test/x", "http://a.test/x::http://a.test/y", "http://a.test/y"],
            [
                {"by=http://a.test/x"},
                {"by=http://a.test/x", "by=http://a.test/y"},
                {"by=http://a.test/y"},
            ],
        ),
        ("by", ["Ne\u0301", "N\u00e9"], [{"by=N\u00e9"}] * 3),
        ("row", range(9), [set()] * 3),
        ("maker_id", [310, 17, 95, 4, 800, 61, 23, 5, 77], [set()] * 3),
    ],
)
def test_column_kind_is_inferred(column, cells, expected):
    assert read_first_tails(ConvertedDataset(items=build_item_table(**{column: cells}))) == expected


def test_typed_lists_structs_and_maps():
    table = pa.table(
        {
            "item_id": range(1, 10),
            "use": [["sit", "eat"], ["eat"], ["nap", "sit"]] * 3,
            "meta": [{"wood": "oak", "maker": {"name": "Ek"}}, {"wood": "ash"}, None] * 3,
            "more": pa.array([[("legs", 3)], [], None] * 3, pa.map_(pa.string(), pa.int8())),
        }
    )
    pa.parquet.write_table(table, path := save_table("", "items.parquet"))
    expected = [
        USES[0] | {"wood=oak", "meta.maker.name=Ek", "legs=3"},
        USES[1] | {"wood=ash"},
        USES[2],
    ]
    assert (
        read_first_tails(ConvertedDataset(items=table))
        == read_first_tails(ConvertedDataset(items=path))
        == expected
    )


def test_long_format_table_is_pivoted():
    rows = [[item, feature, "4"] for feature in ("legs", "Drawers") for item in ITEMS[:2]]
    dataset = ConvertedDataset(items=[["id", "feature", "value"], *rows, ["3", "LEGS", "3"]])
    assert read_first_tails(dataset) == [
        {"legs=4", "drawers=4"},
        {"legs=4", "drawers=4"},
        {"legs=3"},
    ]


@pytest.mark.parametrize(
    "cells",
    [
        PRICES,
        [f"${price:,.2f}" for price in PRICES],
        [f"{price:,.2f} €".translate({44: 46, 46: 44}) for price in PRICES],
    ],
)
def test_similar_prices_share_a_bin(cells):
    tails = ConvertedDataset(items=build_item_table(price=cells)).read_tails()
    assert tails["1"] == {"price=under 11"} and tails["9"] == {"price=from 90"}
    assert tails["5"] == {"price=11 to 90", "price=20 to 400"}


def test_dates_are_binned():
    tails = ConvertedDataset(
        items=build_item_table(added=[f"{12 + n}/0{n + 1}/2020" for n in range(9)])
    ).read_tails()
    assert tails["1"] == tails["2"] == {"added=under 2020-04-15"}


@given(
    st.lists(st.floats(-1e6, 1e6).map(lambda x: round(x, 2)), min_size=9, max_size=80, unique=True)
)
def test_adjacent_numbers_share_a_bin_and_extremes_do_not(numbers):
    values = pd.Series(map(str, sorted(numbers)))
    tails = extract_attribute_values(
        values, fit_column("x", "x", values, "number", ReadingOptions())
    )
    ranges = tails.groupby(level=0).agg(set).tolist()
    assert len(ranges) == len(numbers) and not ranges[0] & ranges[-1]
    assert all(ranges[index] & ranges[index + 1] for index in range(len(ranges) - 1))


def test_text_becomes_the_words_that_some_items_share():
    dataset = ConvertedDataset(items=build_item_table(blurb=BLURBS))
    assert dataset.read_tails()["1"] == {"blurb=pale", "blurb=stool"}
    assert dataset.read_tails()["9"] == {"blurb=striped", "blurb=desk"}


def test_short_text_yields_bigrams_that_are_rarer_than_their_words():
    names = ["tea light", "tea light holder", "tea pot", "light bulb", "pot holder", *"abcd"]
    tails = ConvertedDataset(items=build_item_table(text=names)).read_tails()
    assert tails["2"] == {"text=tea", "text=light", "text=tea light", "text=holder"}


def test_sentence_with_names_of_columns_is_no_header():
    rows = add_column(
        ITEM_TABLE, "note", ["An item for any user with time and a name", *"abcdefgh"]
    )
    assert {
        item: tails & WOODS[item]
        for item, tails in ConvertedDataset(items=rows).read_tails().items()
    } == WOODS


def test_title_is_the_display_name_and_its_year_an_attribute():
    titles = [f'Pale "Stool"\n{n} ({1990 + n % 2})' for n in range(9)]
    dataset = ConvertedDataset(items=add_column(ITEM_TABLE, "Title", titles))
    assert dataset.read_tails()["2"] == {"wood=ash", "year=1991"}
    assert ("item", "2", 'Pale "Stool" 1 (1991)') in dataset.read_rows("names")


def test_flags_set_a_columns_kind():
    items = build_item_table(size=PRICES, use=["sit+eat", "eat", "nap+sit"], wood=["oak"])
    dataset = ConvertedDataset(
        items=items, column_kinds="Size=category,wood:ignore", tag_separator="+"
    )
    assert dataset.read_tails()["1"] == USES[0] | {"size=2"}
    assert ConvertedDataset(items=items, fact_columns="wood").read_tails()["1"] == {"wood=oak"}
    with pytest.raises(KGILError, match=r"no column tint. Choose --column_kinds from: size, use"):
        ConvertedDataset(items=items, column_kinds={"tint": "text"})


def test_columns_with_a_colon_are_distinct_relations():
    dataset = ConvertedDataset(
        items=build_item_table(**{"dc:creator": "q", "dc:subject": "q", "title": ["[PAD]"]})
    )
    assert (
        dataset.read_tails()["1"] == {"dc:creator=q", "dc:subject=q"}
        and dataset.check().relations == 2
    )


@pytest.mark.parametrize(
    "items",
    [
        add_column(ITEM_TABLE, "id", reversed(ITEMS)),
        add_column([["product_id", "wood"], *ITEM_TABLE[1:]], "id", reversed(ITEMS)),
        add_column([["id", "wood"], *ITEM_TABLE[1:]], "sku", [f"s{item}" for item in ITEMS]),
        [["ref", "wood"], *ITEM_TABLE[1:]],
        build_frame(ITEM_TABLE).set_index("item_id"),
        build_frame(ITEM_TABLE).set_index("item_id").rename_axis(None),
        build_frame(ITEM_TABLE).set_index("item_id").rename_axis(None).to_csv(),
        build_frame(ITEM_TABLE)[::-1].reset_index(drop=True).to_csv(),
        build_frame(ITEM_TABLE).astype({"item_id": float}),
    ],
)
def test_item_table_joins_on_the_column_that_matches(items):
    assert ConvertedDataset(items=items).read_tails() == WOODS


def build_order_lines():
    """Return a log whose description and price depend on the item, and country on the user."""
    rows = [["customer", "sku", "description", "price", "country", "receipt"]]
    for index, (user, item) in enumerate([*PAIRS, *PAIRS]):
        price = PRICES[int(item) - 1] * (0.5 if index == 0 else 1)
        country = "Peru" if user == "503" else "Chile"
        rows.append([user, item, BLURBS[int(item) - 1], str(price), country, str(index)])
    return rows


def test_item_dependent_log_columns_become_attributes():
    dataset = ConvertedDataset(
        build_order_lines(),
        test=[build_order_lines()[0], ["500", "10", "dark desk", "3", "Chile", "99"]],
    )
    assert dataset.read_tails()["1"] == {"description=pale", "description=stool", "price=under 6"}
    assert dataset.read_tails()["10"] >= {"description=dark", "description=desk", "price=under 6"}
    assert ("item", "1", BLURBS[0]) in dataset.read_rows("names")


def get_tails(tables, item):
    return set(tables.kg["tail"][tables.kg["head"] == item])


def test_update_reuses_bins_vocabulary_and_spellings():
    dataset = ConvertedDataset(
        items=build_item_table(price=PRICES, blurb=BLURBS, use=["Sit, eat", "eat", "nap, sit"])
    )
    new = [
        ["ITEM ID", "Price", "Blurb", "Use", "tint"],
        ["77", "21", "Dark sofa", "SIT, nap", "red"],
    ]
    tables = read_update(dataset.record, items=save_table(new))
    same_price = {tail for tail in dataset.read_tails()["5"] if tail.startswith("price")}
    assert get_tails(tables, "77") == same_price | {"blurb=dark", "use=Sit", "use=nap", "tint=red"}
    assert tables.link.to_numpy().tolist() == [["77", "77"]] and tables.inter.empty
    assert "tint" in tables.notes[0]


def test_update_has_the_roles_and_times_of_the_first_log():
    log = [[f"{user}.0", item, "4,5", "25/02/2023"] for user, item in PAIRS]
    dataset = ConvertedDataset(
        log, interactions_header="who,item,stars,day", user_column="who", min_rating=4
    )
    before = json.dumps(dataset.record)
    later = [["9.0", "1", "3,5", "01/03/2023"], ["", "1", "5", "01/03/2023"]]
    for rows in later, [["day", "who", "item", "stars"], *([r[3], *r[:3]] for r in later)]:
        tables = read_update(dataset.record, interactions=save_table(rows))
        assert tables.inter.to_numpy().tolist() == [["9", "1", 1677628800, -1]]
        assert tables.notes == ["Rows skipped, no user: 1", "Non-positive, stars below 4: 1"]
    assert json.dumps(dataset.record) == before


def test_update_log_sets_attributes_of_new_items_only():
    rows = [
        build_order_lines()[0],
        *([user, item, "dark desk", "3", "", ""] for user, item in ("a1", "bx")),
    ]
    tables = read_update(
        ConvertedDataset(build_order_lines()).record,
        interactions=save_table(rows),
        known_items=ITEMS,
    )
    assert set(tables.kg["head"]) == {"x"} and "description=desk" in get_tails(tables, "x")


def test_update_without_a_record_reads_as_convert_would():
    log = save_table(add_column(LOG, "rating", [5, 1]))
    tables = read_update(None, interactions=log, items=save_table(ITEM_TABLE), min_rating=3)
    assert tables.inter["weight"].tolist() == [1, -1] * 12 and get_tails(tables, "2") == WOODS["2"]


def test_one_new_item_joins_a_graph_that_has_no_record():
    new = save_table([["item", "title", "use", "year"], ["77", "Cot", "nap|sit", "1987.0"]])
    tables = read_update(None, items=new, known_items=ITEMS)
    assert tables.link.to_numpy().tolist() == [["77", "item=77"]]
    assert get_tails(tables, "item=77") == {"use=nap", "use=sit", "year=1987"}


def test_total_row_is_skipped():
    assert ConvertedDataset(items=[*ITEM_TABLE, ["Total", "9"]]).read_tails() == WOODS


@pytest.mark.parametrize(
    ("record", "flags", "message"),
    [
        ({"format_version": 99}, {}, "Upgrade"),
        ({"format_version": 2, "choices": {"facts": 1}}, {}, "corrupt"),
        (None, {"min_rating": 3}, "no rating column for --min_rating"),
        (None, {"name": "q"}, "Unknown option name"),
    ],
)
def test_invalid_update_is_reported(record, flags, message):
    with pytest.raises(KGILError, match=message):
        read_update(record, interactions=save_table(LOG), **flags)


def test_list_of_paragraphs_is_text():
    paragraphs = [[blurb, "It comes\nassembled, in one box."] for blurb in BLURBS]
    items = pd.DataFrame({"item_id": ITEMS, "description": paragraphs})
    tails = ConvertedDataset(items=items).read_tails()
    assert tails["1"] == {"description=pale", "description=stool"}


def test_property_history_keeps_the_latest_value():
    rows = [["2022-03-01", item, "wood", wood] for item, wood in ITEM_TABLE[1:]]
    rows += [["2021-03-01", item, "wood", "pine"] for item in ITEMS]
    dataset = ConvertedDataset(items=[["changed_at", "item", "property", "value"], *rows])
    assert dataset.read_tails() == WOODS


def test_variant_rows_join_on_a_repeated_text_id():
    log = [LOG[0], *([user, f"desk-{item}"] for user, item in PAIRS)]
    rows = [[f"desk-{item}", wood] for item, wood in [*ITEM_TABLE[1:], ["1", "elm"]]]
    tails = ConvertedDataset(log, items=[["slug", "wood"], *rows]).read_tails()
    assert tails["desk-1"] == {"wood=oak", "wood=elm"} and tails["desk-2"] == {"wood=ash"}


@pytest.mark.parametrize("column", ["email", "job_title"])
@pytest.mark.parametrize("users_per_item", [1, 2])
def test_column_that_depends_on_the_user_is_not_an_item_attribute(column, users_per_item):
    rows = [
        [f"u{user}", f"{user // users_per_item}-{item}", f"home{user // users_per_item}@a.test"]
        for user in range(12)
        for item in [*range(4)] * 3
    ]
    dataset = ConvertedDataset([["user", "item", column], *rows])
    assert not any(b"@a.test" in path.read_bytes() for path in dataset.directory.iterdir())
    assert "u0" not in json.dumps(dataset.record)


def test_new_column_of_an_update_keeps_its_bins_in_later_updates():
    record = ConvertedDataset(items=ITEM_TABLE).record
    first = read_update(record, items=save_table(build_item_table(price=PRICES)), known_items=ITEMS)
    items = save_table([["item_id", "Price"], ["77", "21"], ["78", "ask"]])
    second = read_update(first.conversion, items=items, known_items=ITEMS)
    assert get_tails(second, "77") == get_tails(first, "5") == {"price=11 to 90", "price=20 to 400"}
    assert second.item_values.to_numpy().tolist() == [["77", "price", 21]]
    assert second.notes == ["Values of price that are not a number: 1"]


def test_update_reports_a_column_that_convert_dropped_and_reads_it_on_request():
    items = save_table(add_column(ITEM_TABLE, "serial", [f"s{item}" for item in ITEMS]))
    record = ConvertedDataset(items=items).record
    tables = read_update(record, items=items, known_items=ITEMS)
    assert get_tails(tables, "1") == WOODS["1"] and "--column_kinds=serial=" in tables.notes[0]
    tables = read_update(record, items=items, known_items=ITEMS, column_kinds="serial=category")
    assert get_tails(tables, "1") == WOODS["1"] | {"serial=s1"}
    with pytest.raises(KGILError, match="keeps the kind of wood"):
        read_update(record, items=items, column_kinds="wood=text")
