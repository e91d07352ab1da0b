"""The event parser: feedback under default options, and agreement between its three callers."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tables import LOG, ConvertedDataset, add_column, build_frame

from recbole_kgil.errors import DataError
from recbole_kgil.ingest.feedback import infer_rating_threshold
from recbole_kgil.ingest.parser import EventParser
from recbole_kgil.ingest.updates import read_update

ORDER_COLUMNS = ["Buyer ID", "sku", "Qty", "stars", "action", "order_id", "date"]
FIRST_ORDERS = [
    ["1.0", "a", "2", "5", "Purchase", "o1", "25/01/2022"],
    ["1.0", "b", "1", "1", "purchase", "o1", "25/01/2022"],
    ["2.0", "a", "1", "", "view", "", "26/01/2022"],
]


@pytest.fixture(scope="module")
def order_record(tmp_path_factory):
    log = build_frame([ORDER_COLUMNS, *FIRST_ORDERS])
    return ConvertedDataset(log, data_path=tmp_path_factory.mktemp("orders")).record


@pytest.mark.parametrize(
    ("ratings", "expected"),
    [
        ([1, 2, 3, 4, 5], 3),
        ([0.5, 3, 5], 2.5),
        ([4], 3),
        ([1, 10], 5.5),
        ([0, 9], 5),
        ([1, 7], 4),
        ([15, 95], 50),
        ([1], 0.5),
        ([-1, 1, 10], 5.5),
        ([1, 5] * 1000 + [55], 3),
        ([-10, 10], None),
        ([1, 40], None),
        ([1, 3000], None),
    ],
)
def test_rating_threshold_is_the_midpoint_of_the_scale(ratings, expected):
    assert infer_rating_threshold(*np.unique(ratings, return_counts=True)) == expected


@pytest.mark.parametrize(
    ("column", "values", "weights"),
    [
        ("rating", [1, 2, 3, 4, 5, ""], [-1, -1, 1, 1, 1, 1]),
        ("rating", [-1, 1], [-1, 1]),
        ("rating", ["like", "dislike"], [1, -1]),
        ("Order Status", ["shipped", "Canceled", "REFUNDED", "partially_refunded"], [1, 0, 0, 1]),
        ("status", ["returning", "returned", "not returned"], [1, 0, 1]),
        ("is_cancelled", [0, 1, "false", "TRUE"], [1, 0, 1, 0]),
        ("refunded_at", ["", "2020-01-02"], [1, 0]),
        ("vote", ["up", "down", 1, -1, "", 12], [1, -1, 1, -1, 1, 1]),
        ("action", ["upvote", "downvote"], [1, -1]),
    ],
)
def test_negative_feedback_is_non_positive_by_default(column, values, weights):
    dataset = ConvertedDataset(add_column(LOG, column, values))
    assert dataset.read_column("weight") == weights * (24 // len(weights))


def test_status_of_the_item_is_not_feedback():
    dataset = ConvertedDataset(add_column(LOG, "show_status", ["Cancelled", "Running"]))
    assert dataset.record["summary"]["seen_only"] == {}


@pytest.mark.parametrize(
    ("types", "flags", "weights", "expected_types"),
    [
        ("View,add_to_cart,Order Completed", {}, [0, 0, 1], "view,add_to_cart,"),
        ("buy,remove_from_cart,refund", {}, [1, 0, -1], ",remove_from_cart,"),
        ("view.,\uff42uy,Buy.", {}, [0, 1, 1], "view,,"),
        ("click,like,impression", {}, [1, 1, 0], ",,impression"),
        ("view,cart,buy", {"target_events": "cart,BUY"}, [0, 1, 1], "view,,"),
        ("view,cart,buy", {"target_events": "buy", "events": "cart"}, [0, 0, 1], ",cart,"),
    ],
)
def test_types_other_than_the_target_are_auxiliary(types, flags, weights, expected_types):
    dataset = ConvertedDataset(add_column(LOG[:4], "event", types.split(",")), **flags)
    assert dataset.read_column("weight") == weights
    assert dataset.read_tokens("event_type") == expected_types.split(",")


def test_placeholder_values_of_auxiliary_rows_withdraw_nothing():
    log = add_column(add_column(LOG, "event", ["view", "view", "buy"]), "rating", [0, 0, 4])
    assert ConvertedDataset(log).read_column("weight") == [0, 0, 1] * 8


@pytest.mark.parametrize("minus_two", ["-2", "(2)", "2-"])
def test_returns_keep_their_quantities(minus_two):
    log = add_column(
        add_column(LOG[:4], "qty", [3, minus_two, 1]), "event", ["buy", "buy", "refund"]
    )
    dataset = ConvertedDataset(log)
    assert dataset.read_column("weight") == [3, 0, 0]
    assert dataset.read_column("returned") == [0, 2, 1]


ORDER_ROWS = st.lists(
    st.tuples(
        st.sampled_from(["1", "2.0", "3.00"]),
        st.sampled_from("abc"),
        st.sampled_from(["1", "3", "-1", "0", ""]),
        st.sampled_from(["5", "4", ""]),
        st.sampled_from(["purchase", "view", "Cart", "refund", "dislike"]),
        st.sampled_from(["", "o2"]),
        st.sampled_from(["01/02/2022", "02/02/2022 10:00 CET", "03/02/2022"]),
    ).map(lambda row: [*row[:5], row[5] and f"o{row[0][0]}", row[6]]),
    min_size=1,
    max_size=6,
)
FIELD_DEFAULTS = {"weight": 1, "returned": 0, "event_type": "", "basket": ""}


def list_events(frame):
    frame = frame.assign(**{k: v for k, v in FIELD_DEFAULTS.items() if k not in frame})
    return frame[["user", "item", "time", *FIELD_DEFAULTS]].to_numpy().tolist()


@given(rows=ORDER_ROWS)
@settings(max_examples=settings.default.max_examples // 2)
def test_convert_update_and_request_parse_rows_identically(order_record, rows):
    dataset = ConvertedDataset(build_frame([ORDER_COLUMNS, *FIRST_ORDERS, *rows]))
    written = pd.read_csv(
        dataset.directory / f"{dataset.name}.inter",
        sep="\t",
        dtype={"user_id:token": str},
        keep_default_na=False,
    )
    written.columns = [name.split(":")[0].removesuffix("_id") for name in written]
    expected = list_events(written.rename(columns={"timestamp": "time"})[len(FIRST_ORDERS) :])
    frame, parser = build_frame([ORDER_COLUMNS, *rows]), EventParser(order_record)
    assert list_events(read_update(order_record, interactions=frame).inter) == expected
    assert list_events(parser.parse_table(frame)) == expected
    for source in frame, frame.to_dict("records"):
        assert list_events(pd.DataFrame(parser.parse_request(source)._asdict())) == expected


@pytest.mark.parametrize("column", ["Qty", "stars", "action"])
def test_update_without_a_feedback_column_is_rejected(order_record, column):
    frame = build_frame([ORDER_COLUMNS, *FIRST_ORDERS]).drop(columns=column)
    with pytest.raises(DataError, match=f"no column {column}.*--ignore_columns={column}"):
        read_update(order_record, interactions=frame)
    assert len(read_update(order_record, interactions=frame, ignore_columns=column).inter) == 3


def test_update_without_the_status_column_is_rejected():
    record = ConvertedDataset(add_column(LOG, "status", ["paid", "cancelled"])).record
    with pytest.raises(DataError, match="no column status"):
        read_update(record, interactions=build_frame(LOG))


def test_update_of_format_2_keeps_its_rules():
    roles = {"user_column": "user_id", "item_column": "item_id", "rating_column": "rating"}
    record = {"format_version": 2, "choices": {"options": roles | {"event_column": "event"}}}
    log = add_column(add_column(LOG[:4], "rating", [1, 5, 0]), "event", ["view", "buy"])
    events = read_update(record, interactions=build_frame(add_column(log, "order_id", "a"))).inter
    assert [*events] == ["user", "item", "weight"] and [*events["weight"]] == [1, 1, -1]
    assert len(read_update(record, interactions=build_frame(LOG)).inter) == 24


def test_run_without_a_record_keeps_its_auxiliary_types_and_baskets():
    rows = [{"item": "a", "event_type": name, "basket_id": "b"} for name in ("View", "buy", "")]
    events = EventParser(None, ["view"]).parse_request(rows)
    assert (events.event_type, [*events.weight]) == (["view", "", ""], [0, 1, 1])
    assert events.basket == ["b"] * 3


def test_request_rows_need_only_an_item(order_record):
    parser = pickle.loads(pickle.dumps(EventParser(order_record)))
    rows = [{"item": "c"}, {"item": 7, "type": "View", "time": "1970-01-02T00:00:00Z"}]
    events = parser.parse_request(rows)
    assert (events.user, events.item, events.event_type) == (None, ["7", "c"], ["view", ""])
    np.testing.assert_array_equal(events.time, [86_400, np.nan])
    assert [*events.weight] == [0, 1]
    assert parser.parse_request([]).item == parser.parse_request(pd.DataFrame()).item == []


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"item": "a", "Anzahl": -1}], "no column stars.*unknown numeric column Anzahl"),
        ([{"item": "a"}, {"time": 5}], "history, row 2: item is blank"),
        ([{"item": "a", "time": "soon"}], "history, row 1: time must be a date"),
        ([{"item": ["a", "b"], "time": {}}], "history"),
        ([{"name": "a"}], "history has no clear item column"),
        ([{}], "each row needs an item"),
    ],
)
def test_invalid_request_is_rejected(order_record, rows, message):
    with pytest.raises(DataError, match=message):
        EventParser(order_record).parse_request(rows)


def test_id_lists_and_id_tables_are_normalized_as_the_log(order_record):
    parser, ids = EventParser(order_record), ["14.0", "007", "2.5"]
    assert parser.normalize_ids(ids, "user") == ["14", "007", "2.5"]
    assert parser.normalize_ids(ids, "item") == EventParser(None).normalize_ids(ids, "user") == ids
    table = pd.DataFrame({"sku": ids, "Buyer ID": ids})
    assert parser.read_ids(table) == {"user": ["14", "007", "2.5"], "item": ids}
