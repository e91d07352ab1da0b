"""Searches, studies and batch inference on a real, private Ray."""

import ipaddress
import json
import os
import socket
import sys
from pathlib import Path

import pandas as pd
import psutil
import pytest
from helpers import TINY, format_flags, have_equal_weights, write_dataset
from ray import tune
from recbole.evaluator import register
from recbole.model.general_recommender.bpr import BPR

import recbole_kgil
from recbole_kgil.cli import main
from recbole_kgil.distributed.cluster import connect_to_ray
from recbole_kgil.errors import DataError, OptionError
from recbole_kgil.experiments.tune.journal import Journal
from recbole_kgil.registry import IMPORT_VARIABLE
from recbole_kgil.scoring.channel import CHANNELS

QUIET = {"epochs": 2, "topk": [3], "use_gpu": False, "show_progress": False}
USER_MODULE = """
from dataclasses import dataclass
from recbole.evaluator import metrics
import recbole_kgil
from recbole_kgil.scoring.channel import Channel, register_channel

class UnchangedKGIL(recbole_kgil.KGIL):
    pass

class UnchangedKGILPlus(recbole_kgil.KGILPlus):
    pass

@register_channel
@dataclass(frozen=True, eq=False)
class ItemDegree(Channel):
    name, description, is_default = "item_degree_on_ray", "the item's degree", False

    def features(self, histories, candidates):
        return self.log.item_degree[candidates.col, None]

class HalfHit(metrics.Hit):
    def calculate_metric(self, data):
        return {"half" + key: value / 2 for key, value in super().calculate_metric(data).items()}
"""


def test_an_unreachable_cluster_is_named(tmp_path):
    with socket.socket() as unused, pytest.raises(OptionError, match="Cannot use the Ray cluster"):
        unused.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{unused.getsockname()[1]}"
        recbole_kgil.tune(**TINY | write_dataset(tmp_path), ray_address=address)


@pytest.fixture(scope="class")
def local_ray():
    with connect_to_ray(None) as ray:
        yield ray


@pytest.fixture(scope="class")
def user_module(tmp_path_factory, local_ray):
    """Subclasses, a channel and a metric in a file that the workers cannot import."""
    path = tmp_path_factory.mktemp("code") / "ray_user_module.py"
    path.write_text(USER_MODULE)
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv(IMPORT_VARIABLE, "")
        recbole_kgil.registry.import_user_module(str(path))
        path.unlink()
        metric = sys.modules[path.stem].HalfHit
        patch.setitem(register.metrics_dict, "halfhit", metric)
        patch.setitem(register.metric_information, "halfhit", metric.metric_need)
        patch.setitem(register.metric_types, "halfhit", metric.metric_type)
        yield
        recbole_kgil.registry._imported_modules.clear()
        del CHANNELS["item_degree_on_ray"]


def register_failing_model():
    class Failing(BPR):
        def __init__(self, config, dataset):
            if config["failure"] == "exception":
                raise ZeroDivisionError("as requested")
            if config["failure"] == "exit":
                os._exit(1)
            super().__init__(config, dataset)

    return recbole_kgil.register(Failing, embedding_size=8, failure="absent")


@pytest.mark.usefixtures("local_ray")
class TestOnOneCluster:
    def test_every_socket_is_on_loopback(self):
        addresses = [
            address.ip.removeprefix("::ffff:")
            for process in (psutil.Process(), *psutil.Process().children(recursive=True))
            if process.status() != psutil.STATUS_ZOMBIE
            for connection in process.net_connections()
            for address in filter(None, (connection.laddr, connection.raddr))
        ]
        assert len(addresses) > 5
        assert all(ipaddress.ip_address(address).is_loopback for address in addresses)
        raylet = next(child for child in psutil.Process().children() if child.name() == "raylet")
        assert Path(raylet.environ()["HOME"], "ray_bootstrap_config.yaml").read_text()
        assert raylet.environ()["HOME"] != os.environ.get("HOME")

    def test_a_search_of_a_subclass_is_repeated_by_its_parent(
        self, planted, user_module, monkeypatch, capsys
    ):
        def record_data(trainable, **arguments):
            test_sizes.append(len(arguments["data"].splits.test))
            return with_parameters(trainable, **arguments)

        test_sizes, with_parameters = [], tune.with_parameters
        monkeypatch.setattr(tune, "with_parameters", record_data)
        Path("space.hyper").write_text("learning_rate choice [1e-9,0.03]\n")
        options = planted | {"model": "UnchangedKGIL", "initializer": "xavier", "epochs": 6}
        options |= {"metrics": "Recall,HalfHit", "params_file": "space.hyper", "output_dir": "out"}
        assert main(["tune", *format_flags(options), "--concurrency=1", "--threads=1"]) == 0
        output, trials = json.loads(capsys.readouterr().out), pd.read_csv("out/trials.csv")
        assert output["params"] == {"learning_rate": 0.03} and test_sizes == [0]
        assert sorted(os.listdir()) == ["out", "space.hyper"]
        assert sorted(trials["learning_rate"]) == [1e-9, 0.03]
        assert output["result"]["valid"]["recall@20"] == trials["valid_recall@20"].max()
        parent = recbole_kgil.run("KGIL", config_files="out/best.yaml")
        assert parent.test == output["result"]["test"] and parent.test["halfhit@20"] > 0
        assert have_equal_weights("out/best", parent.output_dir)
        assert recbole_kgil.tune(resume="out").result.test == parent.test

    def test_failed_trials_are_reported_and_an_interrupted_search_resumes(
        self, tmp_path, monkeypatch
    ):
        def save_and_interrupt(journal, directory):
            save_to(journal, directory)
            if journal.trials and journal.trials[-1].params == {"failure": "exit"}:
                raise KeyboardInterrupt

        register_failing_model()
        Path("space.yaml").write_text("failure: [exception, absent, exit]")
        options = QUIET | write_dataset(tmp_path) | {"model": "Failing", "output_dir": "out"}
        options |= {"params_file": "space.yaml", "concurrency": 1}
        save_to = Journal.save_to
        with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
            patch.setattr(Journal, "save_to", save_and_interrupt)
            recbole_kgil.tune(**options)
        completed = Journal.load_from(Path("out")).trials
        assert not Path("out/best").exists()
        with pytest.raises(OptionError, match="a different epochs"):
            recbole_kgil.tune(resume="out", epochs=3)
        search = recbole_kgil.tune(**options)
        errors = {trial.params["failure"]: trial.error for trial in search.trials}
        assert search.trials[: len(completed)] == completed and len(search.trials) == 3
        assert errors["exception"] == "ZeroDivisionError: as requested" and "died" in errors["exit"]
        assert search.params == {"failure": "absent"}

    def test_a_study_of_a_subclass_on_ray_equals_its_parent_in_process(self, tmp_path, user_module):
        options = TINY | write_dataset(tmp_path) | {"seeds": 2, "threads": 1}
        options |= {"metrics": "NDCG,HalfHit", "channels": "similar_items,item_degree_on_ray"}
        options |= {"shortlist_size": 4, "combiner_steps": 5}
        local = recbole_kgil.study("compare", **options, models="KGILPlus")
        remote = recbole_kgil.study(
            "compare", **options, models="UnchangedKGILPlus", ray_address="auto", concurrency=1
        )
        columns = ["seed", "ndcg@3", "halfhit@3", "valid_ndcg@3"]
        assert len(local.runs) == 2 and local.runs[columns].equals(remote.runs[columns])

    @pytest.mark.parametrize("model", ["ItemKNN", "Failing"])
    def test_recommend_on_ray_gives_the_same_lists(self, tmp_path, model):
        register_failing_model()
        options = QUIET | write_dataset(tmp_path) | {"model": model}
        queries = [{"exclude": "history"}]
        if model == "ItemKNN":
            del options["epochs"]
            queries = [
                {"k": 3, "reasons": True, "exclude_items": ["i1"]},
                {"users": ["u5", "unknown", "u0"], "history": {"u0": ["i2"]}},
            ]
        run = recbole_kgil.run(**options).output_dir
        for query in queries:
            remote = recbole_kgil.recommend(run, **query, ray_address="auto")
            pd.testing.assert_frame_equal(remote, recbole_kgil.recommend(run, **query))
        with pytest.raises(DataError, match="no user unknown"):
            recbole_kgil.recommend(run, ["u0", "unknown"], unknown="error", ray_address="auto")
