"""Id maps and duplicate detection, against Python's dict and pandas."""

import pickle

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st

from recbole_kgil.data.columns import mark_duplicates
from recbole_kgil.data.ids import PAD, IdMap

ID_LISTS = st.lists(st.text("a7東", min_size=1, max_size=2))


@given(first=ID_LISTS, second=ID_LISTS, queries=ID_LISTS, count=st.integers(1, 20))
def test_an_id_map_behaves_as_a_list_with_a_dict(first, second, queries, count):
    ids, indices = IdMap().append_ids(first).encode(second)
    expected = list(dict.fromkeys([PAD, *first, *second]))
    assert ids.ids == list(ids) == expected and ids.take(indices).tolist() == second
    expected = expected[:count]
    ids = ids.take_first(len(expected))
    for copy in ids, IdMap.from_buffers(*ids.to_buffers()), pickle.loads(pickle.dumps(ids)):
        assert copy == IdMap(expected) and copy[-1] == expected[-1]
        found = [expected.index(query) if query in expected else 0 for query in queries]
        assert copy.to_index(queries).tolist() == found


def test_an_erased_id_is_unknown_and_absent_from_the_stored_bytes():
    ids = IdMap([PAD, "ann", "bob"]).erase(np.array([0, 1]))
    assert ids.ids == [PAD, "", "bob"] and ids.to_index(["ann", "", "bob"]).tolist() == [0, 0, 2]
    assert ids.to_buffers()[1].tobytes() == b"[PAD]bob"


@pytest.mark.parametrize(
    ("offsets", "text"), [([0, 9], b"ab"), ([0, 2, 1], b"ab"), ([0, 1], b"\xff"), ([], b"")]
)
def test_damaged_buffers_are_refused(offsets, text):
    with pytest.raises(ValueError):
        IdMap.from_buffers(np.array(offsets, np.int64), np.frombuffer(text, np.uint8))


@given(
    rows=st.lists(
        st.tuples(st.sampled_from([1, 2**62, 2**62 + 1]), st.sampled_from([0, -0.0, 2.5]))
    ),
    keep=st.sampled_from(["first", "last", False]),
)
def test_duplicates_are_those_of_pandas(rows, keep):
    table = pd.DataFrame(rows, columns=["key", "time"]).astype({"key": int, "time": float})
    marked = mark_duplicates([table["key"].to_numpy(), table["time"].to_numpy()], keep)
    assert marked.tolist() == table.duplicated(keep=keep).tolist()
