"""A modified scorer file with a valid checksum is rejected, or causes no out-of-bounds access."""

import numpy as np
import pytest
from helpers import TINY, write_dataset

import recbole_kgil
from recbole_kgil.errors import RunError
from recbole_kgil.store import tensors
from recbole_kgil.store.scorers import load_scorer, save_scorer

CHANGES = {
    "short": lambda table: table[:-1],
    "narrow": lambda table: table[..., :-1] if table.ndim > 1 else None,
    "far": lambda table: table + 10**6 if table.dtype.kind == "i" else None,
    "negative": lambda table: -1 - table if table.dtype.kind == "i" else None,
}


def iterate_arrays(node):
    """Yield the container and the key of each array."""
    for key, inner in node.items() if isinstance(node, dict) else enumerate(node):
        if isinstance(inner, np.ndarray):
            yield node, key
        elif isinstance(inner, dict | list):
            yield from iterate_arrays(inner)


def run_requests(scorer):
    histories = scorer.build_histories(np.arange(0, len(scorer.data.users), 3))
    items = scorer.top_k(histories, 3)[1]
    scorer.format_reasons(histories.select_rows(np.array([1])), items[1:2])
    if scorer.pipeline or scorer.attention:
        scorer.explain_score(histories.select_rows(np.array([1])), int(items[1, 0]))


def find_accepted_changes(file, change, monkeypatch):
    """Return the keys of the arrays with which the file still loads after the change."""
    load_tensors = tensors.load_tensors
    state, names = load_tensors(file), set()
    monkeypatch.setattr(
        tensors, "load_tensors", lambda path: state if path == file else load_tensors(path)
    )
    for container, key in iterate_arrays(state):
        original = container[key]
        if (changed := change(original)) is not None:
            container[key] = np.ascontiguousarray(changed)
            try:
                scorer = load_scorer(file)
            except RunError as error:
                assert "does not hold a scorer" in str(error)
            else:
                run_requests(scorer)
                names.add(key)
            container[key] = original
    return names


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_each_table_of_kgilplus(plus_runs, change, monkeypatch):
    """Hashes may have any value, and a layer's weight (key 0) may ignore trailing inputs."""
    names = find_accepted_changes(
        plus_runs("repeats").directory.serving_scorer_path, change, monkeypatch
    )
    assert names <= {"trained_on", "entities", 0}


@pytest.fixture(scope="module", params=["KGIL", "EASE", "ItemKNN", "Pop"])
def other_run(request, tmp_path_factory):
    root = tmp_path_factory.mktemp("other")
    settings = (TINY if request.param == "KGIL" else {"topk": [3]}) | write_dataset(root)
    return recbole_kgil.run(request.param, **settings, output_dir=root / "run").output_dir


@pytest.mark.parametrize("change", CHANGES.values(), ids=CHANGES)
def test_each_table_of_other_rankers(other_run, change, monkeypatch):
    """These may cover fewer items than the log has."""
    names = find_accepted_changes(other_run / "scorer.safetensors", change, monkeypatch)
    assert names <= {"trained_on", "weights", "shares", "entities"}


@pytest.mark.parametrize(
    ("path", "value"),
    [
        ("pipeline/shortlist_size", 10**13),
        ("pipeline/components/similar_items/settings/candidate_ratio", -1),
        ("pipeline/components/similar_items/cosines/n_cols", 10**6),
        ("pipeline/components/similar_items/cosines/__part__", "Popen"),
        ("ranker/kind", "os:system"),
        ("ranker/fields/bias", None),
        ("pipeline/heads/default/reranker/fields/gates", []),
        ("pipeline/heads/default/context", ["unknown"]),
        ("indexes", {"task": None}),
    ],
)
def test_plain_values(plus_runs, tmp_path, path, value):
    save_scorer(tmp_path / "intact", plus_runs("time").load_serving_scorer())
    container = state = tensors.load_tensors(tmp_path / "intact")
    *outer, key = path.split("/")
    for name in outer:
        container = container[name]
    assert key in container
    container[key] = value
    tensors.save_tensors(tmp_path / "altered", state)
    with pytest.raises(RunError, match="altered does not hold a scorer"):
        load_scorer(tmp_path / "altered")
