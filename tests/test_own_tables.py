"""Conversion of a log: column roles, weights, times and ids."""

from datetime import UTC, datetime, timedelta
from pathlib import Path

import pandas as pd
import pytest
from tables import (
    ITEM_TABLE,
    ITEMS,
    LOG,
    PAIRS,
    STYLES,
    ConvertedDataset,
    add_column,
    build_frame,
    save_table,
)

from recbole_kgil.cli import main
from recbole_kgil.errors import KGILError

every_style = pytest.mark.parametrize("style", STYLES.values(), ids=[*STYLES])
DATETIMES = [datetime(2023, 2, 1, 9, 30, tzinfo=UTC) + timedelta(hours=29 * n) for n in range(24)]
SECONDS = [timestamp.timestamp() for timestamp in DATETIMES]
AMBIGUOUS_DATES = add_column(LOG, "date", ["01/02/2023", "02/02/2023", "01/03/2023"])
NUMERIC_TRIPLETS = [
    ["head", "relation", "tail"],
    ["1", "aisle", "2"],
    ["2", "aisle", "2"],
    ["3", "by", "2"],
]


def build_dated_log(time_format, name="time"):
    return add_column(LOG, name, [timestamp.strftime(time_format) for timestamp in DATETIMES])


@every_style
def test_log_converts_without_other_tables(style):
    dataset = ConvertedDataset(style=style)
    assert dataset.read_rows() == PAIRS
    assert sorted(path.suffix for path in dataset.directory.iterdir()) == [".inter", ".json"]
    assert (dataset.check().interactions, dataset.check().triplets) == (24, 0)


@pytest.mark.parametrize(
    "header",
    [
        ["userId", "movieId"],
        ["Customer ID", "StockCode"],
        ["reviewerID", "asin"],
        ["user_id:token", "item_id:token"],
        ["USERNAME", "track_name"],
    ],
)
def test_columns_are_found_by_their_names(header):
    assert ConvertedDataset([header, *LOG[1:]]).read_rows() == PAIRS


@pytest.mark.parametrize("column", ["product_id", "SKU"])
def test_id_column_supersedes_name_column(column):
    log = [["user", "product_name", column], *([u, f"No. {i}", i] for u, i in PAIRS)]
    dataset = ConvertedDataset(log)
    assert dataset.read_rows() == PAIRS and ("item", "4", "No. 4") in dataset.read_rows("names")


@pytest.mark.parametrize("guest", ["", " ", "NULL", "nan", "\\N"])
def test_rows_without_user_or_item_are_skipped_and_counted(guest):
    dataset = ConvertedDataset([*LOG, [guest, "1"], [guest, "2"], ["500", ""]])
    assert dataset.read_rows() == PAIRS
    assert dataset.record["summary"]["left_out"] == {"no user": 2, "no item": 1}


def test_integral_float_ids_become_integers_and_other_ids_stay_text():
    floats = [LOG[0], *([f"{user}.0", f"{item}.00"] for user, item in PAIRS)]
    assert ConvertedDataset(floats, items=ITEM_TABLE).read_rows() == PAIRS
    text_ids = [("NA", "007"), ("ann", "7"), ("null", "7.0"), ('"q', "x7")]
    assert ConvertedDataset([LOG[0], *map(list, text_ids)]).read_rows() == text_ids


@pytest.mark.parametrize(
    ("column", "values", "flags", "weights"),
    [
        ("label", [1, 0], {}, [1, -1]),
        ("clicked", ["TRUE", "false"], {}, [1, -1]),
        ("rating", [4, 0], {}, [1, -1]),
        ("rating", [3, 2.5, ""], {"min_rating": 3}, [1, -1, 0]),
        ("stars", ["4,5", "3,5"], {"min_rating": 4}, [1, -1]),
        ("quantity", [2, 0, -1], {}, [2, 0, 0]),
        ("qty", ["1,200", 3], {}, [1200, 3]),
        ("qty", ["1.200", 3], {"decimal_comma": True}, [1200, 3]),
        ("minutes", [2.5, 7], {"weight_column": "minutes"}, [2.5, 7]),
        ("event", ["Buy", "view", "dislike"], {"events": "buy"}, [1, 0, -1]),
        ("how", ["add to cart", "view"], {"event_column": "how", "events": "add to cart"}, [1, 0]),
    ],
)
def test_feedback_columns_determine_weights(column, values, flags, weights):
    dataset = ConvertedDataset(add_column(LOG, column, values), **flags)
    weights = weights * (24 // len(weights))
    assert dataset.read_column("weight") == weights
    assert sum(dataset.record["summary"]["seen_only"].values()) == sum(w <= 0 for w in weights)


def test_min_rating_0_makes_every_rating_positive():
    assert ConvertedDataset(add_column(LOG, "rating", [0, 9]), min_rating=0).read_rows() == PAIRS


def test_latest_rating_applies_in_any_row_order():
    log = add_column(add_column(LOG, "rating", [1, *[5] * 23]), "time", range(100, 124))
    log[1:1] = [[*PAIRS[0], "5", "200"], [*PAIRS[1], "2", "200"], [*PAIRS[2], "1", "50"]]
    report = ConvertedDataset(log, min_rating=3).check()
    assert (report.interactions, report.seen_only) == (23, 1)


@pytest.mark.parametrize(
    ("log", "flags"),
    [
        (build_dated_log("%Y-%m-%d %H:%M:%S"), {}),
        (build_dated_log("%Y-%m-%d %H:%M:%S UTC"), {}),
        (build_dated_log("%Y-%m-%dT%H:%M:%S.000Z", "created_at"), {}),
        (build_dated_log("%Y/%m/%d %H:%M"), {}),
        (build_dated_log("%m/%d/%Y %H:%M", "InvoiceDate"), {}),
        (build_dated_log("%m/%d/%y %I:%M %p"), {}),
        (build_dated_log("%d.%m.%Y %H:%M"), {}),
        (build_dated_log("%d/%m/%Y, %H:%M:%S UTC"), {}),
        (build_dated_log("%d %b %Y %H:%M"), {}),
        (build_dated_log("%Y%m%d%H%M%S"), {}),
        (
            build_dated_log("%Hh%M on %j of %Y", "w"),
            {"time_column": "w", "time_format": "%Hh%M on %j of %Y"},
        ),
        (build_dated_log("%d/%m/%Y %H:%M"), {"time_format": "%d/%m/%Y"}),
        (
            add_column(
                build_dated_log("%d/%m/%Y", "date"), "time", [f"{m:%H:%M}" for m in DATETIMES]
            ),
            {},
        ),
        (add_column(LOG, "ts", [f"{s:.0f}" for s in SECONDS]), {}),
        (add_column(LOG, "ts", [f"{s:.0f}000" for s in SECONDS]), {}),
        (add_column(LOG, "ts", [f"{s:.0f}000000" for s in SECONDS]), {}),
        (add_column(LOG, "ts", [f"{m + timedelta(hours=2):%FT%T}+02:00" for m in DATETIMES]), {}),
        (add_column(LOG, "date", [f"{s / 86400 + 25569:.7f}" for s in SECONDS]), {}),
        (add_column(build_dated_log("%F %R", "watched_at"), "watch_time", [30, 95]), {}),
    ],
)
def test_times_become_unix_seconds_in_order(log, flags):
    dataset = ConvertedDataset([log[0], *reversed(log[1:])], **flags)
    assert [row[:2] for row in dataset.read_rows()] == PAIRS
    assert dataset.read_column("timestamp") == SECONDS and dataset.record["split_by_time"]


@pytest.mark.parametrize("zone", [None, "UTC", "Asia/Tokyo"])
def test_typed_times_are_read(zone):
    times = pd.Series(DATETIMES).dt.tz_convert(zone)
    assert ConvertedDataset(build_frame(LOG).assign(time=times)).read_column("timestamp") == SECONDS


@pytest.mark.parametrize("times", [[2, 1, 1, -3], [0.5, 0.25, 0.25, 0.125]])
def test_equal_times_keep_their_order(times):
    dataset = ConvertedDataset(add_column(LOG[:5], "time", times))
    assert [row[:2] for row in dataset.read_rows()] == [PAIRS[index] for index in (3, 1, 2, 0)]


def test_time_format_resolves_day_month_order():
    for time_format, last in ("%d/%m/%Y", "2023-03-01"), ("%m/%d/%Y", "2023-02-02"):
        assert (
            ConvertedDataset(AMBIGUOUS_DATES, time_format=time_format)
            .check()
            .last_time.startswith(last)
        )


def test_random_split_keeps_the_times():
    dataset = ConvertedDataset(build_dated_log("%F %R"), split_by_time=False)
    assert dataset.read_column("timestamp") == SECONDS and not dataset.record["split_by_time"]
    assert not ConvertedDataset(build_dated_log("2023-05-05")).record["split_by_time"]


def test_holdout_tables_use_the_formats_of_the_training_log():
    log = add_column(build_dated_log("%d/%m/%Y"), "rating", [5])
    test = [["Rating", "Item ID", "Time", "User ID"], ["1", "9", "04/03/2023", "500"]]
    dataset = ConvertedDataset(
        log, valid=[log[0], ["501", "9", "02/03/2023", "4"]], test=test, min_rating=3
    )
    assert len(dataset.read_rows("train.inter")) == 24 and dataset.read_rows("inter") == []
    assert dataset.read_rows("valid.inter") == [("501", "9", "1677715200")]
    assert dataset.read_rows("test.inter") == [("500", "9", "1677888000", "-1")]


@every_style
def test_tails_option_separates_or_merges_tails_and_items(style):
    own = ConvertedDataset(triplets=NUMERIC_TRIPLETS, tails="own", style=style)
    assert own.read_tails() == {"1": {"aisle=2"}, "2": {"aisle=2"}, "3": {"by=2"}}
    assert ConvertedDataset(triplets=NUMERIC_TRIPLETS, tails="items", style=style).read_tails()[
        "3"
    ] == {"2"}


def test_unlinked_item_is_not_the_entity_of_its_number():
    dataset = ConvertedDataset(
        items=ITEM_TABLE, triplets="h,r,t\n4,by,Lathe\n", links="item,entity\n1,4\n"
    )
    assert dataset.read_tails()["4"] == {"Lathe", "wood=oak"} and dataset.read_tails()[
        "item=4"
    ] == {"wood=oak"}
    assert (dataset.check().triplets, dataset.check().entities) == (10, 4)


def test_triplets_with_links_and_names():
    dataset = ConvertedDataset(
        [["who", "item"], *LOG[1:]],
        user_column="who",
        triplets="subject\tpredicate\tobject\nQ1\tby\tQ9\n",
        links="item,entity\n1,Q1\n",
        names="id,label\nQ9,Lathe\n",
    )
    assert dataset.read_rows("kg") == [("Q1", "by", "Q9")] and dataset.read_rows("link") == [
        ("1", "Q1")
    ]
    assert dataset.read_rows("names") == [("any", "Q9", "Lathe")]


INVALID_INPUTS = [
    (add_column(LOG, "customer", [1]), {}, "--user_column, from: user_id, customer"),
    (add_column([["user", "song"], *LOG[1:]], "artist_id", [1]), {}, "--item_column, from: s"),
    ([["who", "item"], *LOG[1:]], {}, "--user_column, from: who, item"),
    (LOG, {"item_column": "film"}, "has no column film"),
    (LOG, {"min_rating": 3}, "no clear rating column"),
    (LOG, {"split_by_time": True}, "no time column"),
    (LOG, {"time_format": "%F"}, "no time column"),
    (LOG, {"tails": "own"}, "--tails has no effect without --triplets"),
    (LOG, {"ignore_columns": "x"}, "No table has the column x"),
    (LOG, {"valid": LOG}, "--valid needs --test"),
    (LOG, {"triplets": NUMERIC_TRIPLETS}, r"line \d: the tail 2 may be item 2.*--tails=own"),
    (LOG, {"items": [["sku", "wood"], ["x1", "oak"]]}, r"items \(such as 1\)"),
    (LOG, {"links": [["item", "entity"], ["1", "a"], ["1", "b"]]}, "already has another entity"),
    (LOG[:1], {}, "has no rows"),
    ([*LOG, ["[PAD]", "1"]], {}, "reserved for padding"),
    ([*LOG, ["500", "1", "2"]], {}, "3 fields, but the header has 2"),
    (add_column(LOG, "rating", [4, 3, "good"]), {}, "rating must be a number .* `good`"),
    (add_column(LOG, "rating", [4, "81e3104049863b72"]), {}, "rating must be a number"),
    (add_column(LOG, "rating", [4]), {"min_rating": 9}, "No row .* rating below 9"),
    (add_column(LOG, "event", ["buy"]), {"target_events": "b"}, "Choose --target_events from"),
    (add_column(LOG, "rating", [1] * 11 + [5]), {}, "midpoint.*--min_rating=3"),
    (add_column(LOG, "event", ["buy"]), {"events": "by"}, "no event by. Choose --events from: buy"),
    (add_column(LOG, "qty", ["1.200", 3]), {}, "1.200. Pass --decimal_comma"),
    (AMBIGUOUS_DATES, {}, "--time_format=%d/%m/%Y or --time_format=%m/%d/%Y"),
    (add_column(LOG, "date", ["25/02/2023", "02/25/2023"]), {}, r"\(day first\).*`02/25/2023`"),
    (add_column(LOG, "date", ["2023-02-01", "soon"]), {}, "date must be .* `soon`"),
    (add_column(LOG, "date", ["2023-02-01", ""]), {}, "date must be .* blank"),
    (add_column(LOG, "time", [1675243800, 1675243800000]), {}, "others? .* milliseconds"),
    (build_dated_log("2023-05-05"), {"split_by_time": True}, "fewer than three distinct times"),
    (
        add_column(build_dated_log("%F", "order_date"), "ship_date", ["2023-06-01"]),
        {},
        "--time_column",
    ),
]


@pytest.mark.parametrize(
    ("log", "flags", "message"), INVALID_INPUTS, ids=[error[2] for error in INVALID_INPUTS]
)
def test_invalid_input_is_reported_and_writes_nothing(log, flags, message):
    for style in STYLES["commas"], STYLES["title, empty rows"]:
        with pytest.raises(KGILError, match=f"(?i){message}"):
            ConvertedDataset(log, style, **flags)
    assert not [*Path().glob("dataset_atomic/*")]


def test_error_names_file_and_line():
    rated = add_column(LOG, "rating", [4])
    files = [
        save_table(rated),
        save_table([rated[0], [], ["", "1", "2"], rated[1], ["500", "2", "ok"]], "b.csv"),
    ]
    with pytest.raises(KGILError, match=r"b\.csv, line 5: rating"):
        ConvertedDataset(files)


@pytest.mark.parametrize(
    ("users", "message"), [(["u", "u\0v"], "contains a NUL"), ([2.0**60, None], "lost digits")]
)
def test_corrupted_dataframe_ids_are_rejected(users, message):
    with pytest.raises(KGILError, match=message):
        ConvertedDataset(pd.DataFrame({"user": users, "item": ITEMS[:2]}))


def test_command_prints_the_summary(capsys):
    log = add_column(add_column([*LOG, ["", "1"]], "rating", [5, 1]), "register", range(25))
    arguments = [f"--interactions={save_table(part)}" for part in (log[:9], [log[0], *log[9:]])]
    items = save_table(add_column(ITEM_TABLE, "serial", [f"s{item}" for item in ITEMS]))
    assert main(["convert", *arguments, f"--items={items}", "--min_rating=3", "--name=shop"]) == 0
    assert [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()] == [
        "table column role read as example",
        "interactions user_id user integer ids 500",
        "interactions item_id item integer ids 1",
        "interactions rating rating positive from 3 5",
        "interactions register not used 0",
        "items item_id item ids 1",
        "items wood attribute category, 3 values oak",
        "items serial dropped no value is shared s1",
        "Rows skipped, no user: 1",
        "Non-positive, rating below 3: 12",
        "24 events of 6 users with 9 items; 9 triplets about 9 of those.",
        "Split: random.",
        "Written to dataset_atomic/shop",
    ]


def test_summary_of_a_wide_log_shows_every_used_column(capsys):
    log = build_frame(LOG).assign(**{f"extra{index}": "" for index in range(40)}, quantity=2)
    ConvertedDataset(log[log.columns[::-1]], quiet=False)
    summary = capsys.readouterr().err
    assert all(column in summary for column in ("user_id", "item_id", "quantity", "and 10 more"))


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("7 Jun 2021 12:00 GMT+3", "09:00"),
        ("7 Jun 2021 12:00 UTC-03:30", "15:30"),
        ("2021-06-07 12:00:00 PDT", "19:00"),
        ("2021-06-07 12:00:00 UTC+2", "10:00"),
        ("2021-06-07T12:00:00+02:00[Europe/Rome]", "10:00"),
        ("2021-06-07 12:00:00 +0900 JST", "03:00"),
        ("2021/06/07 1:00 PM EDT", "17:00"),
        ("Mon Jun 07 12:00:00 CEST 2021", "10:00"),
        ("Mon Jun 07 2021 12:00:00 GMT-0400 (Eastern Daylight Time)", "16:00"),
        ("Mon, 07 Jun 2021 12:00:00 -0700", "19:00"),
    ],
)
def test_time_zone_applies_to_its_own_row(text, expected):
    dataset = ConvertedDataset(add_column(LOG[:3], "time", [text, "2021-06-09 00:00:00"]))
    times = [pd.Timestamp(f"2021-06-07 {expected}"), pd.Timestamp("2021-06-09")]
    assert dataset.read_column("timestamp") == [time.timestamp() for time in times]


@pytest.mark.parametrize("zone", ["CST", "IST", "Europe/Rome"])
def test_ambiguous_time_zone_is_rejected(zone):
    with pytest.raises(KGILError, match=f"line 2: time is .*{zone}.*time zone"):
        ConvertedDataset(add_column(LOG, "time", [f"2021-06-07 12:00:00 {zone}"]))


@pytest.mark.parametrize("column", ["purchase_date", "ordered_at", "Day"])
def test_day_numbers_under_a_date_name_are_spreadsheet_dates(column):
    dataset = ConvertedDataset(add_column(LOG[:3], column, [44_197, 44_198]))
    assert dataset.read_column("timestamp") == [1_609_459_200, 1_609_545_600]  # from 2021-01-01


def test_ordered_keeps_the_row_order_and_ignores_times():
    dataset = ConvertedDataset(add_column(LOG, "time", range(24, 0, -1)), ordered=True)
    assert dataset.read_rows() == PAIRS
    assert dataset.record["ordered"] and dataset.record["split_by_time"]
    with pytest.raises(KGILError, match="cannot be combined with --ordered"):
        ConvertedDataset(ordered=True, time_column="time")
