"""Without `plug_in`, a call does not change the process's global state."""

import random
from pathlib import Path

import numpy as np
import pytest
import scipy.sparse
import torch
import yaml
from helpers import TINY, write_dataset
from recbole.utils.case_study import full_sort_topk

import recbole_kgil
from recbole_kgil.recbole import compat


def get_global_state():
    return (
        random.getstate(),
        np.random.get_state()[1].tolist(),
        torch.get_rng_state().tolist(),
        torch.backends.cudnn.benchmark,
        torch.backends.cudnn.deterministic,
        "float" in vars(np),
        "_update" in vars(scipy.sparse.dok_matrix),
        repr(yaml.FullLoader.yaml_implicit_resolvers),
    )


def drop_kg_files(text, suffix):
    return text if suffix == "inter" else None


@pytest.mark.parametrize(
    ("model", "edit"), [("KGIL", None), ("KGIL", drop_kg_files), ("NGCF", None), ("EASE", None)]
)
def test_training_and_loading_preserve_the_global_state(tmp_path, monkeypatch, model, edit):
    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    settings = TINY if model == "KGIL" else {"topk": [3], "epochs": 1, "show_progress": False}
    before = get_global_state()
    result = recbole_kgil.run(model, **settings | write_dataset(tmp_path, edit=edit))
    loaded = recbole_kgil.load_data_and_model(result.output_dir)
    items = full_sort_topk([1, 2], loaded.model, loaded.test_data, 3)[1]
    assert get_global_state() == before
    users = loaded.dataset.id2token("user_id", [1, 2]).tolist()
    served = recbole_kgil.recommend(result.output_dir, users=users, k=3, exclude="history")
    assert served["item"].tolist() == loaded.dataset.id2token("item_id", items).ravel().tolist()


def test_seed_generators_is_repeatable_and_restores_the_state_after_an_error():
    before, draws = get_global_state(), []
    for _ in range(2):
        with pytest.raises(KeyError), compat.seed_generators(5):
            draws.append((random.random(), np.random.rand(), torch.rand(1).item()))
            raise KeyError
    assert draws[0] == draws[1] and get_global_state() == before


def test_a_temporary_patch_lasts_until_the_last_call_ends():
    first, second = compat.patch_removed_attributes(), compat.patch_removed_attributes()
    first.__enter__()
    second.__enter__()
    first.__exit__(None, None, None)
    assert np.float is float
    second.__exit__(None, None, None)
    assert "float" not in vars(np)


def test_a_pickled_checkpoint_is_not_opened():
    Path("BPR.pth").write_bytes(b"")
    with pytest.raises(recbole_kgil.RunError, match="pickles"):
        recbole_kgil.load_data_and_model("BPR.pth")
