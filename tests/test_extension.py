"""Subclasses of KGIL and of its trainer, by every route."""

import re
import shlex
import sys
from pathlib import Path
from unittest import mock

import pandas as pd
import pytest
import recbole.quick_start
import torch
from helpers import ROOT, have_equal_weights
from recbole.evaluator import metrics
from recbole.evaluator import register as metric_registry
from recbole.utils import get_model, get_trainer
from recbole_scripts import (
    create_small_settings,
    override_kgil_defaults,
    plug_in_temporarily,
    prepare_script,
)

import recbole_kgil
from recbole_kgil import KGIL, KGILPlus, KGILPlusTrainer, KGILTrainer, OptionError, registry
from recbole_kgil.cli import main
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.options.baselines import TableOptions
from recbole_kgil.options.kgil import KGILOptions
from recbole_kgil.training import trainer as trainer_module


class EmptyKGIL(KGIL):
    pass


class EmptyKGILPlus(KGILPlus):
    pass


@pytest.fixture(scope="module", autouse=True)
def plugged_in():
    with plug_in_temporarily():
        yield


@pytest.fixture(autouse=True)
def isolated_registry(monkeypatch):
    monkeypatch.setattr(registry, "_entries", dict(registry._entries))
    monkeypatch.setattr(registry, "_imported_modules", {})
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setenv(registry.IMPORT_VARIABLE, "")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    return create_small_settings(tmp_path_factory.mktemp("data"))


def fit_in_script(trainer_class, settings, model=KGIL, **changes):
    case = prepare_script(model, settings, **changes)
    case.trainer = trainer_class(case.config, case.model)
    case.trainer.fit(case.train, case.valid)
    return case


class TestEmptySubclass:
    @pytest.mark.parametrize("subclass", [EmptyKGIL, EmptyKGILPlus])
    def test_run_gives_the_parents_weights_and_metrics(self, settings, subclass):
        names = subclass.__name__, subclass.__base__.__name__
        actual, expected = (recbole_kgil.run(name, **settings) for name in names)
        assert (actual.model, actual.valid, actual.test) == (
            names[0],
            expected.valid,
            expected.test,
        )
        assert have_equal_weights(actual.output_dir, expected.output_dir)
        assert type(recbole_kgil.load_data_and_model(actual.output_dir).model) is subclass

    @pytest.mark.parametrize(
        ("subclass", "trainer"), [(EmptyKGIL, KGILTrainer), (EmptyKGILPlus, KGILPlusTrainer)]
    )
    def test_it_inherits_the_options_and_the_trainer(self, subclass, trainer):
        recbole_kgil.register(subclass, extra_weight=0.5)
        options, parent = (registry.find_model(c.__name__).options for c in subclass.__mro__[:2])
        assert options.model_fields.keys() - parent.model_fields.keys() == {"extra_weight"}
        assert (options.SEARCH_SPACE, options.ABLATIONS) == (parent.SEARCH_SPACE, parent.ABLATIONS)
        assert get_model(subclass.__name__) is subclass
        assert get_trainer(subclass.type, subclass.__name__) is trainer

    def test_run_recbole_and_objective_function_give_the_parents_metrics(self, settings):
        expected = recbole.quick_start.run_recbole("KGIL", config_dict=dict(settings))
        results = [
            recbole.quick_start.run_recbole("EmptyKGIL", config_dict=dict(settings)),
            recbole.quick_start.objective_function(settings | {"model": EmptyKGIL}),
        ]
        for key in "best_valid_result", "test_result":
            assert [result[key] for result in results] == [expected[key]] * 2

    def test_study_gives_the_parents_scores_with_and_without_tuning(self, settings):
        models = ["KGIL", "EmptyKGIL"]
        recbole_kgil.study("compare", models=models, seeds=1, trials=2, output_dir="s", **settings)
        for name in "results", "trials":
            table = pd.read_csv(f"s/{name}.csv").select_dtypes("number")
            table = table.loc[:, ~table.columns.str.contains("seconds|memory")]
            half = len(table) // 2
            assert half and table[:half].to_csv(index=False) == table[half:].to_csv(index=False)


class TestSavedSubclass:
    def test_it_reloads_as_itself_with_its_undeclared_keys(self, settings):
        class Scaled(KGIL):
            def __init__(self, config, dataset):
                super().__init__(config, dataset)
                self.scale = config["scale"]

        for config_class in Scaled, KGIL:
            case = fit_in_script(
                KGILTrainer, settings, config_class, model_class=Scaled, scale=0.25
            )
            model = recbole_kgil.load_data_and_model(case.trainer.saved_model_file).model
            assert (type(model), model.scale) == (Scaled, 0.25)

    def test_it_is_refused_by_name_without_its_class_and_still_serves(self, settings):
        with registry.register_temporarily(type("Transient", (KGIL,), {})) as name:
            run = recbole_kgil.run(name, **settings).output_dir
        for load in recbole_kgil.load_data_and_model, recbole_kgil.evaluate:
            with pytest.raises(OptionError, match=r"Unknown model Transient.*--import"):
                load(run)
        assert len(recbole_kgil.recommend(run, ["u1"], k=3)) == 3


class TestRegistration:
    def test_a_subclass_of_a_subclass_inherits_its_added_options(self):
        parent = recbole_kgil.register(type("Parent", (KGIL,), {}), alpha=0.5, n_envs=2)
        recbole_kgil.register(type("Child", (parent,), {}), beta=3)
        options = registry.resolve_options((), {"model": "child", "beta": "4"})
        assert (options.alpha, options.beta, options.n_envs) == (0.5, 4, 2)

    @pytest.mark.parametrize(
        ("keywords", "message"),
        [
            ({"options": TableOptions}, "options=TableOptions must subclass KGIL"),
            ({"trainer": KGILTrainer}, "trainer=KGILTrainer must subclass KGILPlusTrainer"),
            ({"n_envs": 0}, "n_envs=0"),
        ],
    )
    def test_an_incompatible_argument_is_refused(self, keywords, message):
        with pytest.raises(OptionError, match=message):
            recbole_kgil.register(EmptyKGILPlus, **keywords)

    def test_an_options_class_adds_ablations(self):
        class GateOptions(KGILOptions):
            ABLATIONS = KGILOptions.ABLATIONS | {"use_gate": "no gate"}
            use_gate: bool = True

        recbole_kgil.register(EmptyKGIL, GateOptions)
        assert "use_gate" in registry.resolve_options((), {"model": "EmptyKGIL"}).ABLATIONS

    def test_the_source_digest_follows_the_imported_file(self):
        Path("edited.py").write_text("import recbole_kgil\nclass Edited(recbole_kgil.KGIL): pass\n")
        with mock.patch.dict(sys.modules):
            registry.import_user_module("edited.py")
            before = registry.find_model("Edited").source_digest
            Path("edited.py").write_text("# another equation\n")
            assert registry.find_model("Edited").source_digest not in (before, "")
            assert sys.modules["edited"] in registry.get_imported_modules()
        assert registry.find_model("KGIL").source_digest == ""

    @pytest.mark.parametrize("reference", ["missing.py", "missing_module", "json.py", "../x"])
    def test_a_module_that_cannot_be_imported_is_named(self, reference):
        Path("json.py").write_text("")
        with pytest.raises(OptionError, match=f"--import={reference}"):
            registry.import_user_module(reference)


class TestTrainerHooks:
    def test_recboles_hooks_are_called_with_recboles_signatures(self, settings):
        calls = []

        class Recording(KGILTrainer):
            def __init__(self, config, model):
                super().__init__(config, model)

            def _build_optimizer(self, **kwargs):
                calls.append("optimizer")
                return super()._build_optimizer(**kwargs)

            def _train_epoch(self, train_data, epoch_idx, loss_func=None, show_progress=False):
                super()._train_epoch(train_data, epoch_idx, loss_func, show_progress)
                return 10.0 * epoch_idx

            def _check_nan(self, loss):
                calls.append(float(loss))

            def _valid_epoch(self, valid_data, show_progress=False):
                result = self.evaluate(valid_data, load_best_model=False)
                return -self.progress.epoch, result  # so the first validation is the best

            def _save_checkpoint(self, epoch, verbose=True, **kwargs):
                calls.append(f"checkpoint {epoch}")
                super()._save_checkpoint(epoch, verbose, **kwargs)

        expected = ["optimizer", 10.0, 20.0, "checkpoint 2", 30.0, 40.0]
        trainer = fit_in_script(Recording, settings).trainer
        assert calls == expected and trainer.progress.best_epoch == 2
        assert trainer.train_loss_dict == {1: 10, 2: 20, 3: 30, 4: 40}
        calls.clear()
        recbole_kgil.register(EmptyKGIL, trainer=Recording)
        assert recbole_kgil.run("EmptyKGIL", **settings).best_epoch == 2 and calls == expected

    def test_every_other_hook_is_refused_by_name(self, settings):
        called = {"_build_optimizer", "_train_epoch", "_check_nan", "_valid_epoch"}
        called |= {"_save_checkpoint", "fit", "evaluate", "resume_checkpoint"}
        methods = {name for base in recbole.trainer.Trainer.__mro__[:-1] for name in vars(base)}
        others = {name for name in methods if not name.startswith("__")} - called
        case = prepare_script(KGIL, settings)
        assert "_full_sort_batch_eval" in others
        for name in others:
            with pytest.raises(OptionError, match=f"Custom.{name} is not supported"):
                type("Custom", (KGILTrainer,), {name: print})(case.config, case.model)
        with pytest.raises(OptionError, match="resume_checkpoint"):
            KGILTrainer(case.config, case.model).resume_checkpoint("run")

    def test_an_override_that_a_route_would_skip_is_refused(self, settings):
        recbole_kgil.register(EmptyKGIL, trainer=type("Custom", (KGILTrainer,), {"fit": print}))
        with pytest.raises(OptionError, match=r"Custom\.fit is only called by RecBole"):
            recbole_kgil.run("EmptyKGIL", **settings)
        recbole_kgil.register(type("Rescored", (KGIL,), {"predict": print}))
        with pytest.raises(OptionError, match=r"Rescored\.predict is not supported"):
            recbole_kgil.run("Rescored", **settings)

    def test_an_added_stage_is_given_the_scorer_and_may_replace_it(self, settings):
        def shift_new_items(context):
            scorers.extend([context.scorer, context.scorer.with_new_item_offset(1.0)])
            return scorers[1]

        class Extended(KGILTrainer):
            def get_stages(self):
                return [*super().get_stages(), shift_new_items]

        scorers = []
        assert fit_in_script(Extended, settings).trainer.scorer is scorers[1] is not scorers[0]

    def test_losses_are_read_once_for_each_validation(self, settings, monkeypatch):
        pop_epochs, reads = trainer_module.LossHistory.pop_epochs, []

        def record_read(history):
            reads.append(pop_epochs(history))
            return reads[-1]

        monkeypatch.setattr(trainer_module, "CHECKPOINT_INTERVAL_SECONDS", float("inf"))
        monkeypatch.setattr(trainer_module.LossHistory, "pop_epochs", record_read)
        fit_in_script(KGILTrainer, settings)
        assert [list(epochs) for epochs in reads if epochs] == [[1, 2], [3, 4]]

    def test_a_non_finite_loss_is_named_with_its_first_epoch(self, settings):
        class Diverging(KGIL):
            def named_losses(self, interaction):
                return super().named_losses(interaction) | {"extra": torch.tensor(next(values))}

        values = iter([0.0, 0.0, float("inf"), float("inf")])
        with pytest.raises(recbole_kgil.TrainingError, match="extra loss became inf in epoch 3"):
            fit_in_script(KGILTrainer, settings, Diverging)


def test_a_metric_that_is_registered_with_recbole_selects_and_is_reported(settings, monkeypatch):
    class DoubleHit(metrics.Hit):
        def calculate_metric(self, data):
            return {f"double{key}": 2 * hit for key, hit in super().calculate_metric(data).items()}

    monkeypatch.setitem(metric_registry.metrics_dict, "doublehit", DoubleHit)
    monkeypatch.setitem(metric_registry.metric_information, "doublehit", DoubleHit.metric_need)
    monkeypatch.setitem(metric_registry.metric_types, "doublehit", DoubleHit.metric_type)
    changes = {"metrics": ["Hit", "DoubleHit"], "valid_metric": "DoubleHit@10"}
    case = fit_in_script(KGILTrainer, settings, **changes)
    for result in case.trainer.evaluate(case.test), recbole_kgil.run(**settings, **changes).test:
        assert result["doublehit@10"] == pytest.approx(2 * result["hit@10"], abs=2e-4)
        assert result["hit@10"] > 0


def test_the_extending_page_runs_as_written(capsys, monkeypatch):
    override_kgil_defaults(
        monkeypatch, epochs=2, temperature=0.2, popularity=0.3, n_negatives=16, embedding_size=16
    )
    page = (ROOT / "docs/extending.md").read_text()
    Path("sharp.py").write_text(re.search(r"```python\n(.*?)```", page, re.S)[1])
    for seed, name in enumerate(["ml-100k", "lastfm-2k"]):  # local data of that name is preferred
        synthesize(name, users=30, items=50, items_per_user=10, items_per_attribute=8, seed=seed)
    commands = re.findall(r"^recbole-kgil (.*)$", page, re.M)
    for command in commands:
        capsys.readouterr()
        assert main(shlex.split(command)) == 0, capsys.readouterr().err
    del sys.modules["sharp"]
    table = capsys.readouterr().out
    assert all(word in table for word in ("SharpKGIL", "ml-100k", "lastfm-2k"))
    for study in "on-ml", "on-lastfm":
        summary = pd.read_csv(f"{study}/summary.csv")
        assert summary["p_users_holm"].between(0, 1).sum() == 1
