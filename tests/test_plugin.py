"""Our models under RecBole's own config, data, trainers and searches."""

import copy
import pickle
import re
import shutil
import subprocess
import sys
from contextlib import chdir
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import recbole.quick_start
import torch
import yaml
from helpers import PAIRS, ROOT, write_dataset
from recbole.config import Config
from recbole.data import create_dataset
from recbole.quick_start import objective_function as imported_before_plugging_in
from recbole.trainer import HyperTuning, KGTrainer, Trainer
from recbole.utils import get_model, get_trainer
from recbole.utils.case_study import full_sort_topk
from recbole_scripts import (
    create_small_settings,
    override_kgil_defaults,
    plug_in_temporarily,
    prepare_script,
)

import recbole_kgil
from recbole_kgil import KGIL, KGILError, KGILPlus, KGILPlusTrainer, KGILTrainer, registry
from recbole_kgil.distributed.cluster import connect_to_ray
from recbole_kgil.loading.runs import open_run
from recbole_kgil.options.data import DataOptions
from recbole_kgil.recbole import compat
from recbole_kgil.recbole.config import get_options, to_kgil_config
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.recbole.splits import extract_splits
from recbole_kgil.registry import resolve_options


@pytest.fixture(scope="module", autouse=True)
def plugged_in():
    with plug_in_temporarily():
        yield


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return create_small_settings(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module", params=["KGIL", "KGILPlus"])
def trained(request, settings, tmp_path_factory):
    directory = tmp_path_factory.mktemp("plugin")
    case = prepare_script(request.param, settings, checkpoint_dir=str(directory))
    case.initial = {name: value.clone() for name, value in case.model.state_dict().items()}
    case.reports = []
    with chdir(directory):
        case.trainer = get_trainer(case.config["MODEL_TYPE"], request.param)(
            case.config, case.model
        )
        case.best = case.trainer.fit(
            case.train, case.valid, callback_fn=lambda *report: case.reports.append(report)
        )
        case.test_metrics = case.trainer.evaluate(case.test)
    return case


def test_the_example_in_the_docs_reaches_its_recall_on_ml_100k(monkeypatch):
    override_kgil_defaults(monkeypatch, temperature=0.2, n_negatives=256, epochs=24, eval_step=12)
    example = re.search(r"```python\n(.*?)```", (ROOT / "docs/recbole.md").read_text(), re.S)[1]
    names = {}
    with compat.seed_generators(2020):
        exec(example, names)
    assert names["trainer"].evaluate(names["test"])["recall@20"] >= 0.38


def test_importing_the_package_loads_neither_torch_nor_recbole():
    code = "import sys, recbole_kgil; print({'torch', 'recbole'} & set(sys.modules))"
    done = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert done.stdout == "set()\n", done.stderr


def test_recbole_knows_our_models_and_trainers_by_name():
    recbole_kgil.plug_in()
    for model, trainer in (KGIL, KGILTrainer), (KGILPlus, KGILPlusTrainer):
        assert get_model(model.__name__) is model
        assert get_trainer(model.type, model.__name__) is trainer


class TestConfig:
    @pytest.mark.parametrize("model", ["KGIL", "KGILPlus"])
    def test_our_defaults_apply_and_show(self, model):
        config, ours = Config(model, "ml-100k"), resolve_options((), {"model": model})
        for key in "learning_rate", "epochs", "eval_step", "stopping_step", "topk", "n_envs":
            assert config[key] == getattr(get_options(config), key) == getattr(ours, key)
        assert get_options(config).train_batch_size == ours.train_batch_size
        assert config["valid_metric"] == "recall@20" and "n_envs" in str(config)

    def test_a_key_that_the_user_set_wins_even_at_recboles_default(self, monkeypatch):
        Path("mine.yaml").write_text("learning_rate: 1e-3\n")
        monkeypatch.setattr(sys, "argv", ["script.py", "--epochs=300"])
        config = Config(KGIL, "ml-100k", ["mine.yaml"], {"train_batch_size": 2048})
        config["stopping_step"] = 10
        config["topk"] = [10]
        options = get_options(config)
        assert (options.learning_rate, options.epochs) == (0.001, 300)
        assert (options.train_batch_size, options.stopping_step) == (2048, 10)
        assert config["valid_metric"] == "recall@10"

    def test_other_models_keep_recboles_defaults(self):
        config = Config("BPR", "ml-100k")
        assert (config["learning_rate"], config["valid_metric"]) == (0.001, "MRR@10")
        with pytest.raises(KGILError, match="made for BPR"):
            get_options(config)

    @pytest.mark.parametrize(
        "values",
        [
            {"n_envs": 0},
            {"include_new_items": True},
            {"drop_unlinked_items": False},
            {"enable_amp": True},
            {"train_neg_sample_args": {"dynamic": True}},
        ],
    )
    def test_an_unsupported_key_is_refused(self, values):
        with pytest.raises(KGILError, match=next(iter(values))):
            Config(KGIL, "ml-100k", config_dict=dict(values))

    @pytest.mark.parametrize("name", ["kgil", "kgil_paper", "kgilplus", "kgilplus_quick"])
    def test_our_yaml_files_give_the_options_that_our_command_reads(self, settings, name):
        path, data = (
            ROOT / f"properties/{name}.yaml",
            {key: settings[key] for key in ("dataset", "data_path")},
        )
        expected = resolve_options(path)
        actual = prepare_script(expected.model, data, [str(path)]).model.options
        training_keys = type(expected).model_fields.keys() - DataOptions.model_fields.keys()
        for key in training_keys - {"checkpoint_dir", "metrics"}:
            assert getattr(actual, key) == getattr(expected, key), key

    def test_a_loaded_column_that_nothing_reads_is_named(self):
        columns = {"inter": ["user_id", "item_id", "rating", "timestamp", "price"]}
        values = {"load_col": columns, "val_interval": {"rating": "[3,inf)"}}
        with mock.patch("recbole_kgil.recbole.stock_config.logger") as logger:
            Config(KGIL, "ml-100k", config_dict=values)
        assert [call.args[1:3] for call in logger.warning.call_args_list] == [("price", "inter")]

    def test_a_mistyped_key_is_named(self):
        with mock.patch("recbole_kgil.recbole.stock_config.logger") as log:
            Config(KGIL, "ml-100k", config_dict={"n_env": 2, "worker": 0, "model": "KGIL"})
        (call,) = log.warning.call_args_list
        assert call.args[2:] == ("n_env", " Did you mean n_envs?")


@pytest.mark.parametrize("reverse", [False, True])
def test_splits_keep_recboles_numbering(settings, reverse):
    case = prepare_script(KGIL, settings, kg_reverse_r=reverse, initializer="xavier")
    splits = extract_splits(case.train, case.valid, case.test)
    ours = KGDataset(to_kgil_config(case.config), splits)
    stock = prepare_script(
        KGIL, settings, initializer="xavier"
    ).train.dataset  # KGIL adds its inverses
    for field in stock.kg_feat:
        assert torch.equal(ours.kg_feat[field], stock.kg_feat[field])
    for field in "user_id", "item_id", "entity_id", "relation_id":
        assert list(ours.field2id_token[field]) == list(stock.field2id_token[field])
    for part, loader in zip(ours.build(), (case.train, case.valid, case.test), strict=True):
        assert (part.inter_matrix() != loader.dataset.inter_matrix()).nnz == 0


@pytest.mark.parametrize(
    ("eval_args", "order"),
    [
        ({"order": "RO"}, "random"),
        ({"order": "TO"}, "sequence"),
        ({"order": "TO", "group_by": "none"}, "time"),
        ({"order": "TO", "group_by": "none", "split": {"LS": "valid_and_test"}}, "sequence"),
    ],
)
def test_splits_keep_times_and_their_order(tmp_path, eval_args, order):
    times = {
        (f"u{u}", f"i{(u + n) % 9}"): (7 * u + 11 * n) % 31 for u in range(4) for n in range(6)
    }
    rows = [f"{user}\t{item}\t{time}\n" for (user, item), time in times.items()]
    (tmp_path / "log").mkdir()
    header = "user_id:token\titem_id:token\ttimestamp:float\n"
    (tmp_path / "log/log.inter").write_text(header + "".join(rows))
    values = {"data_path": str(tmp_path), "load_col": None, "eval_args": eval_args}
    config = Config("BPR", "log", config_dict=values)
    splits = extract_splits(*create_dataset(config).build())
    train = splits.train
    pairs = zip(splits.users.array[train.user], splits.items.array[train.item], strict=True)
    assert splits.order == order
    assert [times[pair] for pair in pairs] == train.time.tolist() == sorted(train.time)


class TestTrained:
    def test_the_generators_were_updated(self, trained):
        now = trained.model.state_dict()
        names = [name for name in now if name.startswith("generators.")]
        assert any(not torch.equal(now[name], trained.initial[name]) for name in names)

    def test_fit_returns_what_recboles_returns(self, trained):
        score, result = trained.best
        assert score == result["recall@20"] and [epoch for epoch, _ in trained.reports] == [2, 4]
        assert trained.trainer.evaluate(trained.valid) == result

    def test_recboles_own_evaluation_gives_the_same_scores(self, trained):
        stock = Trainer(trained.config, trained.model.train())
        assert stock.evaluate(trained.test, False) == pytest.approx(trained.test_metrics, abs=2e-4)

    def test_the_saved_run_gives_the_same_lists(self, trained):
        directory = trained.trainer.saved_model_file
        with mock.patch("pickle.load", side_effect=AssertionError):
            _, model, dataset, _, _, test = recbole_kgil.load_data_and_model(directory)
        users = trained.test.uid_list[:20].numpy()
        expected = full_sort_topk(users, trained.model, trained.test, 5)
        scores, items = full_sort_topk(users, model, test, 5)
        assert torch.equal(items, expected[1]) and torch.allclose(scores, expected[0], atol=1e-5)
        names = dataset.id2token("user_id", users).tolist()
        served = recbole_kgil.recommend(directory, users=names, k=5, exclude="history")
        assert served["item"].tolist() == dataset.id2token("item_id", items).ravel().tolist()

    def test_the_saved_run_gives_the_same_scores(self, trained, settings):
        directory = trained.trainer.saved_model_file
        assert open_run(directory).result.test == pytest.approx(trained.test_metrics, abs=1e-4)
        assert recbole_kgil.evaluate(directory)["test"] == pytest.approx(
            trained.test_metrics, abs=1e-4
        )
        fresh = prepare_script(trained.config["model"], settings)
        trainer = type(trained.trainer)(fresh.config, fresh.model)
        assert trainer.evaluate(fresh.test, model_file=directory) == trained.test_metrics

    def test_a_run_of_other_data_is_refused(self, trained, settings):
        other = prepare_script(trained.config["model"], settings, seed=1)
        trainer = type(trained.trainer)(other.config, other.model)
        with pytest.raises(KGILError, match="another split"):
            trainer.evaluate(other.test, model_file=trained.trainer.saved_model_file)


@pytest.mark.parametrize(
    ("model", "trainer", "required"),
    [
        (KGIL, KGTrainer, "KGILTrainer"),
        (KGILPlus, KGTrainer, "KGILPlusTrainer"),
        (KGILPlus, KGILTrainer, "KGILPlusTrainer"),
    ],
)
def test_a_trainer_that_would_skip_a_part_is_refused(settings, model, trainer, required):
    case = prepare_script(model, settings, initializer="xavier")
    with pytest.raises(KGILError, match=required):
        trainer(case.config, case.model).fit(case.train, case.valid)


def test_a_subclass_trains_with_its_own_loss_and_saves_nothing_when_saved_is_false(settings):
    class Regularized(KGIL):
        def named_losses(self, interaction):
            return super().named_losses(interaction) | {"shrink": 100 * self.users.square().sum()}

    case = prepare_script(Regularized, settings, epochs=2, learning_rate=0.005)
    before, state = case.model.users.norm().item(), torch.get_rng_state()
    assert KGILTrainer(case.config, case.model).fit(case.train, saved=False)[1] is None
    assert case.model.users.norm() < before
    assert torch.equal(state, torch.get_rng_state()) and not list(Path().rglob("*.*"))


@pytest.mark.parametrize(
    "changes",
    [
        {"eval_args": {"order": "TO"}},
        {"eval_args": {"order": "TO", "group_by": "none"}},
        {"repeatable": True},
        {"metrics": ["Recall", "ItemCoverage", "AveragePopularity"]},
    ],
    ids=["sequence", "time", "repeatable", "repeated rows"],
)
def test_other_protocols_are_scored_as_recbole_does_and_saved_whole(settings, tmp_path, changes):
    directory = write_dataset(tmp_path)["data_path"] / "toy"
    rows = [f"{user}\t{item}\t{n * 37 % 71}\n" for n, (user, item) in enumerate(PAIRS + PAIRS[:20])]
    header = "user_id:token\titem_id:token\ttimestamp:float\n"
    (directory / "toy.inter").write_text(header + "".join(rows))
    small = {"dataset": "toy", "data_path": str(tmp_path), "topk": [3], "epochs": 2}
    case = prepare_script(KGIL, settings | small, **changes)
    trainer, stock = KGILTrainer(case.config, case.model), Trainer(case.config, case.model)
    trainer.fit(case.train, case.valid)
    stock.eval_collector.data_collect(case.train)
    expected, tested = stock.evaluate(case.test, False), trainer.evaluate(case.test)
    assert tested["recall@3"] == expected["recall@3"] and tested.keys() == expected.keys()
    saved = recbole_kgil.load_data_and_model(trainer.saved_model_file).test_data.dataset
    assert (
        saved.inter_matrix().astype(bool) != case.test.dataset.inter_matrix().astype(bool)
    ).nnz == 0


def test_saved_dataloaders_are_loaded_and_give_the_same_metrics(settings):
    results = []
    for loads_cache in False, True:
        with mock.patch("pickle.load", wraps=pickle.load) as load:
            case = prepare_script(KGIL, settings, save_dataloaders=True, initializer="xavier")
        assert load.called == loads_cache
        case.model.load_state_dict(results[0][0] if results else case.model.state_dict())
        weights, trainer = (
            copy.deepcopy(case.model.state_dict()),
            KGILTrainer(case.config, case.model),
        )
        results.append((weights, trainer.fit(case.train, case.valid), trainer.evaluate(case.test)))
    assert results[0][1:] == results[1][1:]


def test_sampled_evaluation_is_recboles(settings):
    case = prepare_script(
        KGIL, settings, epochs=3, eval_args={"mode": {"valid": "full", "test": "uni5"}}
    )
    trainer = KGILTrainer(case.config, case.model)
    full = trainer.fit(case.train, case.valid, saved=False)[0]
    assert trainer.evaluate(case.test, load_best_model=False)["recall@20"] > 0.95 > full


@pytest.mark.parametrize("model", ["KGILPlus", "LightGCN"])
def test_run_recbole_trains_and_saves(settings, model):
    result = recbole.quick_start.run_recbole(model, config_dict=settings | {"epochs": 3})
    assert 0 < result["test_result"]["recall@10"] < 1
    (saved,) = Path("saved").iterdir()
    if model == "KGILPlus":
        assert type(recbole.quick_start.load_data_and_model(saved)[1]) is KGILPlus
    else:
        copied = shutil.copy(saved, "from-elsewhere.pth")
        case = prepare_script(model, settings)
        with pytest.raises(Exception, match="weights_only"):
            Trainer(case.config, case.model).evaluate(case.test, model_file=copied)


def test_a_run_of_our_command_opens_with_recboles_loaders(settings):
    result = recbole_kgil.run(**settings)
    config, model, dataset, train, valid, test = recbole_kgil.load_data_and_model(result.output_dir)
    assert len(dataset) == sum(len(each.dataset) for each in (train, valid, test))
    assert Trainer(config, model).evaluate(test, False) == pytest.approx(result.test, abs=1e-6)


class TestSearch:
    @pytest.fixture(autouse=True)
    def fixed_config(self, settings):
        shutil.copytree(settings["data_path"], "data")
        values = settings | {"model": "KGIL", "data_path": "data", "initializer": "xavier"}
        Path("fixed.yaml").write_text(yaml.safe_dump(values))

    def test_hyper_tuning_with_a_parameter_file(self):
        Path("kgil.hyper").write_text("learning_rate choice [1e-9,0.03]\n")
        search = HyperTuning(
            recbole.quick_start.objective_function,
            params_file="kgil.hyper",
            fixed_config_file_list=["fixed.yaml"],
        )
        search.run()
        valid = [each["best_valid_result"]["recall@20"] for each in search.params2result.values()]
        assert len(set(valid)) == 2 and search.best_score == max(valid)
        assert search.best_params == {"learning_rate": 0.03}

    def test_the_ray_route_of_run_hyper_with_a_subclass(self, tmp_path, monkeypatch):
        from ray import tune
        from ray.tune.schedulers import ASHAScheduler

        monkeypatch.setattr(registry, "_entries", dict(registry._entries))
        recbole_kgil.register(type("LocalKGIL", (KGIL,), {"__module__": "__main__"}))
        objective = recbole.quick_start.objective_function
        with connect_to_ray(None):
            tune.register_trainable("train_func", objective)
            result = tune.run(
                tune.with_parameters(objective, config_file_list=["fixed.yaml"]),
                config={"model": "LocalKGIL", "learning_rate": tune.grid_search([1e-9, 0.03])},
                scheduler=ASHAScheduler(metric="recall@10", mode="max", max_t=10),
                storage_path=str(tmp_path / "ray_log"),
                resources_per_trial={"cpu": 1},
                max_concurrent_trials=1,
                reuse_actors=True,
                verbose=0,
            )
        best = result.get_best_trial("recall@10", "max", "last")
        expected = objective({"learning_rate": best.config["learning_rate"]}, ["fixed.yaml"])
        assert best.last_result["model"] == "LocalKGIL"
        assert best.last_result["test_result"] == expected["test_result"]
        assert best.last_result["recall@10"] == expected["best_valid_result"]["recall@10"]
        assert best.last_result["recall@10"] != expected["test_result"]["recall@10"]

    def test_an_objective_that_was_imported_earlier_plugs_its_worker_in(self):
        from ray import cloudpickle

        sent = cloudpickle.dumps(imported_before_plugging_in)
        with mock.patch.object(np, "float", None):
            cloudpickle.loads(sent)
            assert np.float is float
