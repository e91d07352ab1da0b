import os
from functools import cache

import pytest
from hypothesis import HealthCheck, settings
from shop import make_shop

import recbole_kgil
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.loading.runs import open_run

settings.register_profile(
    "quick",
    derandomize=True,
    database=None,
    deadline=None,
    max_examples=int(os.environ.get("EXAMPLES", 30)),
    suppress_health_check=[HealthCheck.function_scoped_fixture, HealthCheck.too_slow],
)
settings.load_profile("quick")


@pytest.fixture(scope="session", autouse=True)
def disable_anomaly_detection():
    """Undo a side effect of importing RecBole's sequential models during collection."""
    import torch  # after recbole_kgil, which configures OpenMP

    torch.autograd.set_detect_anomaly(False)


@pytest.fixture(autouse=True)
def sandbox(tmp_path, monkeypatch):
    """Give each test its own working directory and cache, and a download mirror that is empty."""
    (tmp_path / "cwd").mkdir()
    monkeypatch.chdir(tmp_path / "cwd")
    monkeypatch.setenv("RECBOLE_KGIL_CACHE", str(tmp_path / "cache"))
    monkeypatch.setenv("RECBOLE_KGIL_MIRROR", (tmp_path / "no-mirror").as_uri())


@pytest.fixture(scope="session")
def planted(tmp_path_factory):
    """Return options for a short run on a small data set with planted structure."""
    root = tmp_path_factory.mktemp("data")
    synthesize("planted", root, users=300, items=400, items_per_user=14, items_per_attribute=12)
    return {
        "dataset": "planted",
        "data_path": root,
        "embedding_size": 16,
        "epochs": 12,
        "eval_step": 3,
        "generator_interval": 4,
        "n_negatives": 64,
        "inv_sample_size": 32,
        "temperature": 0.2,
        "use_gpu": False,
        "show_progress": False,
    }


@pytest.fixture(scope="session")
def shop(tmp_path_factory):
    """Return a small timestamped log, and a run trained on its earlier events."""
    return make_shop(tmp_path_factory.mktemp("shop"))


@pytest.fixture(scope="session")
def logs(tmp_path_factory):
    """Return for each task the options of a short KGILPlus run on a small timestamped log."""
    root = tmp_path_factory.mktemp("logs")
    sizes = {"users": 120, "items": 150, "items_per_user": 14, "items_per_attribute": 10}
    synthesize("log", root, **sizes, days=60, drift=0.3, repeats=0.2)
    common = {
        "model": "KGILPlus",
        "dataset": "log",
        "data_path": root,
        "embedding_size": 16,
        "epochs": 2,
        "n_negatives": 32,
        "temperature": 0.2,
        "shortlist_size": 12,
        "use_gpu": False,
        "show_progress": False,
    }
    last_items = {"order": "TO", "group_by": "user", "split": {"LS": "valid_and_test"}}
    return {
        "random": common
        | {"eval_args": {"order": "RO"}, "include_new_items": True, "repeatable": False},
        "time": common | {"repeatable": False},
        "repeats": common | {"repeatable": True},
        "sequence": common | {"eval_args": last_items, "repeatable": False},
    }


@pytest.fixture(scope="session")
def plus_runs(logs, tmp_path_factory):
    """Return a cached function from a key of `logs` to its run, which tests must not modify."""

    @cache
    def train_run(kind):
        output = tmp_path_factory.mktemp(kind)
        return open_run(recbole_kgil.run(**logs[kind], output_dir=output).output_dir)

    return train_run


@pytest.fixture(params=["random", "time", "repeats", "sequence"])
def plus_run(request, plus_runs):
    return plus_runs(request.param)


@pytest.fixture
def checked_csr(monkeypatch):
    """Make PyTorch check that each row has sorted, distinct columns, as cuSPARSE requires."""
    import torch

    create_tensor = torch.sparse_csr_tensor
    monkeypatch.setattr(
        torch, "sparse_csr_tensor", lambda *parts, **_: create_tensor(*parts, check_invariants=True)
    )
