"""Conversion of baskets, user attributes, exact item values and item vectors."""

import json
import sys
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
from tables import (
    ITEM_TABLE,
    ITEMS,
    LOG,
    PAIRS,
    ConvertedDataset,
    add_column,
    build_frame,
    build_item_table,
)

from recbole_kgil.errors import KGILError
from recbole_kgil.ingest.updates import read_update

VECTORS = np.random.default_rng(0).normal(size=(9, 3)).astype(np.float32)
USERS = pd.DataFrame(
    {
        "customer_id": range(500, 530),
        "age": range(20, 80, 2),
        "plan": ["Free", "pro", "FREE"] * 9 + ["founder", "pro", "N/A"],
        "name": ["Ann", "Bo"] * 15,
        "login": [f"p{index // 2}@a.test" for index in range(30)],
        "token": [f"t{index}" for index in range(30)],
    }
)
TITLED_ITEMS = add_column(ITEM_TABLE, "title", [f"Desk {'x' * index}" for index in range(1, 10)])


def read_vectors(dataset):
    matrix = np.load(dataset.directory / f"{dataset.name}.itemvec.npy")
    return dict(zip(dataset.read_tokens("item_id", "itemvec"), matrix, strict=True))


@pytest.fixture
def encoder_calls(monkeypatch):
    """Install a fake sentence-transformers, and return its calls as (model name, texts)."""
    calls = []

    def load_model(name, trust_remote_code):
        assert not trust_remote_code
        if name == "absent":
            raise OSError("no such model")

        def encode(texts, **_):
            calls.append((name, texts))
            return np.array([[len(text), text.count("x")] for text in texts], np.float32)

        return SimpleNamespace(encode=encode)

    module = SimpleNamespace(SentenceTransformer=load_model)
    monkeypatch.setitem(sys.modules, "sentence_transformers", module)
    return calls


@pytest.mark.parametrize(
    ("column", "flags"),
    [("order_id", {}), ("InvoiceNo", {}), ("session", {}), ("trip", {"basket_column": "trip"})],
)
def test_basket_column_is_found(column, flags):
    baskets = ["NULL", *(f"{user}.0" for user, _ in PAIRS[1:])]
    log = add_column(LOG, column, baskets)
    expected = ["", *(user for user, _ in PAIRS[1:])]
    assert ConvertedDataset(log, **flags).read_tokens("basket_id") == expected


def test_baskets_that_are_numbered_per_user_stay_distinct():
    dataset = ConvertedDataset(add_column(LOG, "order_number", [1] * 12 + [2] * 12))
    baskets = dataset.read_tokens("basket_id")
    assert len(set(baskets)) == 12
    update = read_update(
        dataset.record, interactions=build_frame(add_column(LOG[:2], "order_number", [1]))
    )
    assert [*update.inter["basket"]] == baskets[:1]


def test_row_id_is_not_a_basket():
    assert ConvertedDataset(add_column(LOG, "transaction_id", range(24))).read_rows() == PAIRS


def test_user_columns_become_attributes_without_personal_data():
    dataset = ConvertedDataset(users=USERS)
    rows = dataset.read_rows("userattr")
    assert {attribute for _, attribute, _ in rows} == {"age", "plan"}
    assert {("502", "plan", "Free"), ("527", "plan", "founder")} < set(rows)
    assert not any(
        text in json.dumps(dataset.record) for text in ("founder", "Ann", "a.test", "500")
    )
    assert dataset.read_rows("kg") == []


def test_update_bins_a_new_user_like_the_converted_ones():
    dataset = ConvertedDataset(users=USERS)
    new_user = pd.DataFrame({"Customer ID": ["900.0"], "AGE": [50], "plan": "free", "token": "t"})
    tables = read_update(dataset.record, users=new_user)
    expected = {("900", *row[1:]) for row in dataset.read_rows("userattr") if row[0] == "515"}
    assert set(map(tuple, tables.user_attributes.to_numpy())) == expected and len(expected) == 3


def test_column_kinds_apply_to_user_columns():
    dataset = ConvertedDataset(
        users=USERS, items=ITEM_TABLE, column_kinds="age=category,plan=ignore"
    )
    assert dataset.read_rows("userattr")[0] == ("500", "age", "20")
    assert len(dataset.read_rows("userattr")) == 30


def test_kind_of_a_user_column_does_not_make_it_an_item_attribute():
    log = add_column(LOG, "age", [user for user, _ in PAIRS])
    assert ConvertedDataset(log, users=USERS, column_kinds="age=category").read_rows("kg") == []


def test_user_table_with_other_ids_is_rejected():
    with pytest.raises(KGILError, match="no column with the log's users"):
        ConvertedDataset(users=USERS.assign(customer_id=range(30)))


def test_numbers_keep_their_exact_values():
    items = build_item_table(**{"Unit Price": ["$1,250.75", "19.99", "n/a"], "zip": ["10", "20"]})
    rows = ConvertedDataset(items=items).read_rows("itemvalue")
    assert rows[:2] == [("1", "unit_price", "1250.75"), ("2", "unit_price", "19.99")]
    assert len(rows) == 6


@pytest.mark.parametrize(
    ("column", "format_vector", "flags"),
    [
        ("features", lambda vector: vector, {}),
        ("features", lambda vector: json.dumps(vector.tolist()), {}),
        ("features", lambda vector: np.array2string(vector, floatmode="unique"), {}),
        ("features:float_seq", lambda vector: " ".join(map(str, vector)), {}),
        ("v", lambda vector: ";".join(map(str, vector)), {"column_kinds": "v=vector"}),
    ],
)
def test_float_lists_become_item_vectors(column, format_vector, flags):
    cells = [None, *map(format_vector, VECTORS[1:])]
    dataset = ConvertedDataset(items=pd.DataFrame({"item_id": ITEMS, column: cells}), **flags)
    vectors = read_vectors(dataset)
    assert [*vectors] == ITEMS[1:] and dataset.read_rows("kg") == []
    np.testing.assert_array_equal([*vectors.values()], VECTORS[1:])
    items = pd.DataFrame({"item_id": ["77"], column: [format_vector(VECTORS[0])]})
    update = read_update(dataset.record, items=items, known_items=ITEMS)
    np.testing.assert_array_equal(update.item_vectors.matrix, VECTORS[:1])


@pytest.mark.parametrize("cell", ["[1.5, 2]", "[1.5, 2, x]", "[1.5, 2, 1e99]"])
def test_malformed_vector_is_rejected_with_its_line(cell):
    items = build_item_table(embedding=["[1.5, 2, 3]"] * 8 + [cell])
    with pytest.raises(KGILError, match="line 10: embedding must be a vector of 3 finite numbers"):
        ConvertedDataset(items=items)


def test_update_encodes_new_items_with_the_same_model_and_columns(encoder_calls):
    dataset = ConvertedDataset(items=add_column(TITLED_ITEMS, "price", [3, 4]), text_encoder="m")
    assert encoder_calls[0][1][:2] == ["Desk x. oak", "Desk xx. ash"]
    np.testing.assert_array_equal(read_vectors(dataset)["2"], [12, 2])
    items = pd.DataFrame({"item_id": ["77"], "Wood": "elm", "Title": "Box"})
    update = read_update(dataset.record, items=items, known_items=ITEMS)
    assert encoder_calls[1] == ("m", ["Box. elm"]) and [*update.item_vectors.ids] == ["77"]
    with pytest.raises(KGILError, match="Remove --text_encoder"):
        read_update(dataset.record, items=items, text_encoder="other")


def test_partial_row_does_not_replace_the_vector_of_a_known_item(encoder_calls):
    record = ConvertedDataset(items=TITLED_ITEMS, text_encoder="m").record
    update = read_update(record, items=build_frame(ITEM_TABLE), known_items=ITEMS)
    assert update.item_vectors is None and len(encoder_calls) == 1


def test_own_and_encoded_vectors_have_equal_weight(encoder_calls):
    items = build_frame(TITLED_ITEMS).assign(embedding=[*100 * VECTORS])
    vector = read_vectors(ConvertedDataset(items=items, text_encoder="m", text_columns="wood"))["1"]
    np.testing.assert_allclose(vector, [*VECTORS[0] / np.linalg.norm(VECTORS[0]), 1, 0], 1e-6)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"text_encoder": "m"}, "no item text to encode"),
        ({"items": TITLED_ITEMS, "text_encoder": "absent"}, "cannot be loaded: no such model"),
        ({"items": TITLED_ITEMS, "text_columns": "title"}, "no effect without --text_encoder"),
    ],
)
def test_invalid_encoder_options_are_reported(encoder_calls, flags, message):
    with pytest.raises(KGILError, match=message):
        ConvertedDataset(**flags)


def test_missing_text_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sentence_transformers", None)
    with pytest.raises(KGILError, match=r"recbole-kgil\[text\]"):
        ConvertedDataset(items=TITLED_ITEMS, text_encoder="m")
