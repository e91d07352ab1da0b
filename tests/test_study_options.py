"""A study's variants, their options and tuning budget, and the table that joins studies."""

import os
from pathlib import Path

import pytest
from helpers import PAIRS, write_dataset
from recbole.model.general_recommender.bpr import BPR

import recbole_kgil
from recbole_kgil.cli import main
from recbole_kgil.errors import KGILError, OptionError
from recbole_kgil.experiments.study import budget
from recbole_kgil.experiments.study import study as study_module
from recbole_kgil.experiments.study.request import build_study_request

QUIET = {"topk": [3], "use_gpu": False, "show_progress": False}


@pytest.fixture(autouse=True)
def no_figure(monkeypatch):
    monkeypatch.setattr(study_module, "write_report", lambda *_: None)


@pytest.fixture
def executed_trials(monkeypatch):
    """The job and the splits of each trial that was not cached."""
    calls, run_trial = [], budget.run_trial

    def record_call(job, data):
        calls.append((job, data.splits))
        return run_trial(job, data)

    monkeypatch.setattr(budget, "run_trial", record_call)
    return calls


def resolve_variants(config_files=(), **overrides):
    variants = build_study_request(config_files, overrides).variants
    return {variant.label: variant.resolve_options() for variant in variants}


def list_changes(kind, **overrides):
    request = build_study_request((), {"kind": kind, "models": "KGIL"} | overrides)
    return [cell.changes for cell in request.cells]


@pytest.mark.parametrize("models", ["KGIL", "KGIL,KGIL"])
def test_two_files_for_one_model_are_two_variants(models):
    Path("deep.yaml").write_text("model: KGIL\nn_layers: 4")
    Path("wide.yaml").write_text("model: kgil\nembedding_size: 128")
    variants = resolve_variants(["deep.yaml", "wide.yaml"], models=models, epochs=7)
    default = resolve_variants(models="KGIL")["KGIL"]
    assert {label: (o.n_layers, o.embedding_size, o.epochs) for label, o in variants.items()} == {
        "KGIL (deep)": (4, default.embedding_size, 7),
        "KGIL (wide)": (default.n_layers, 128, 7),
    }


def test_compare_adds_a_baseline_under_the_softmax_recipe():
    defaults = resolve_variants()
    assert (defaults["LightGCN"].loss, defaults["LightGCN + recipe"].loss) == ("bpr", "softmax")
    assert list(resolve_variants(models="KGIL,LightGCN")) == ["KGIL", "LightGCN"]
    assert list(resolve_variants(models="KGIL,BPR,Pop", with_recipe=True))[3:] == ["BPR + recipe"]


def test_options_apply_to_the_models_that_have_them():
    Path("shared.yaml").write_text(
        "n_envs: 2\nepochs: 7\ntemperature: 0.1\nstate: INFO\nmodels: [kgil, kgin, bpr]"
    )
    Path("own.yaml").write_text("model: KGIN\nepochs: 9\nlearning_rate: 0.5")
    kgil, kgin, _ = resolve_variants(["shared.yaml", "own.yaml"], learning_rate=0.1).values()
    assert (kgil.n_envs, kgil.epochs, kgin.epochs, kgin.learning_rate) == (2, 7, 9, 0.1)


def test_by_default_the_papers_components_are_ablated_and_its_hyperparameters_swept():
    for component in "generators", "kg_attention", "interaction_attention":
        assert {f"use_{component}": False} in list_changes("ablation")
    swept = list_changes("sensitivity")
    assert {"n_envs": 5} in swept and {"var_weight": 0.1} in swept


def test_any_option_of_a_registered_model_can_be_ablated_or_swept(tmp_path):
    built = []

    class Gated(BPR):
        def __init__(self, config, dataset):
            built.append((config["gate"], config["bonus"], config["pool"]))
            super().__init__(config, dataset)

    recbole_kgil.register(Gated, embedding_size=8, gate=True, bonus=0.5, pool="sum")
    options = QUIET | write_dataset(tmp_path) | {"models": "Gated", "epochs": 1, "seeds": 1}
    summary = recbole_kgil.study("ablation", **options, ablate="gate,bonus,pool=max").summary
    assert list(summary["setting"]) == ["full model", "gate=false", "bonus=0", "pool=max"]
    assert built == [(True, 0.5, "sum"), (False, 0.5, "sum"), (True, 0, "sum"), (True, 0.5, "max")]
    sweep = "{bonus: [2, 0], pool: [max, mean]}"
    summary = recbole_kgil.study("sensitivity", **options, sweep=sweep).summary
    assert list(summary["setting"]) == ["0", "0.5", "2", "sum", "max", "mean"]
    assert list(summary.query("is_reference")["setting"]) == ["0.5", "sum"]
    assert built[4:] == [(True, 2, "sum"), (True, 0.5, "mean")]


def test_every_model_gets_the_same_trials_on_validation_only(tmp_path, executed_trials):
    Path("space.yaml").write_text("shrink: {loguniform: [0.01, 100]}")
    options = QUIET | write_dataset(tmp_path) | {"seeds": 2, "k": 4, "output_dir": "out"}
    options |= {"models": "ItemKNN,EASE", "params_files": {"ItemKNN": "space.yaml"}}
    study = recbole_kgil.study("compare", **options, trials=3)
    by_search = study.trials.groupby(["model", "seed"], sort=False)
    assert by_search.size().tolist() == [3] * 4  # each seed has its own split
    assert len(executed_trials) == 12 and not any(len(splits.test) for _, splits in executed_trials)
    assert all(job.settings.get("k", 4) == 4 for job, _ in executed_trials)
    best = by_search["valid_recall@3"].max().to_dict()
    assert study.runs.set_index(["model", "seed"])["valid_recall@3"].to_dict() == best
    executed_trials.clear()
    recbole_kgil.study("compare", **options, trials=4)
    assert len(executed_trials) == 4


def test_seeds_with_one_test_split_share_a_search_that_does_not_depend_on_it(tmp_path):
    train, valid = [pair for index, pair in enumerate(PAIRS) if index % 9 > 2], PAIRS[2::9]
    trials = []
    for name, test in ("one", PAIRS[::9]), ("other", PAIRS[1::9]):
        data = write_dataset(tmp_path, name, train=train, valid=valid, test=test)
        study = recbole_kgil.study("compare", **QUIET | data, models="EASE", seeds=2, trials=3)
        trials.append(study.trials.drop(columns="seconds"))
    assert trials[0].equals(trials[1]) and list(trials[0]["seed"]) == [2020] * 3


def write_finished_study(directory, dataset, scores, kind="compare"):
    Path(directory).mkdir()
    Path(directory, "study.json").write_text(
        f'{{"format_version": 1, "kind": "{kind}", "dataset": "{dataset}"}}'
    )
    lines = [f"{model},,,{recall},0.01,{gini},,0.9,0" for model, (recall, gini) in scores.items()]
    header = "model,part,setting,recall@20,recall@20_sd,giniindex@20,giniindex@20_sd"
    header += ",valid_recall@20,valid_recall@20_sd"
    Path(directory, "summary.csv").write_text("\n".join([header, *lines]))


def test_one_table_joins_data_sets_with_the_best_in_bold(capsys):
    scores = {"KGIL": (0.30001, 0.5), "NA": (0.30004, 0.4), "Pop": (0.1, 0.9)}
    write_finished_study("a", "ml_1", scores)
    write_finished_study("b", "music", {"Pop": (0.2, 0.9), "KGIL": (0.1, 0.8)})
    assert main(["table", "a", "b"]) == 0
    lines = capsys.readouterr().out.splitlines()
    assert lines[5] == r" & \multicolumn{2}{c}{ml\_1} & \multicolumn{2}{c}{music} \\"
    assert lines[8:11] == [
        r"KGIL & \textbf{0.3000 $\pm$ 0.0100} & 0.5000 & 0.1000 $\pm$ 0.0100 & \textbf{0.8000} \\",
        r"NA & \textbf{0.3000 $\pm$ 0.0100} & \textbf{0.4000} & -- & -- \\",
        r"Pop & 0.1000 $\pm$ 0.0100 & 0.9000 & \textbf{0.2000 $\pm$ 0.0100} & 0.9000 \\",
    ]
    assert "gini" not in recbole_kgil.table(["a", "b"], metrics="Recall@20")


def test_table_marks_a_difference_that_both_tests_find():
    Path("a").mkdir()
    record = '{"format_version": 3, "kind": "compare", "dataset": "d", "metric": "ndcg@5"}'
    Path("a/study.json").write_text(record)
    Path("a/summary.csv").write_text(
        "model,part,setting,hit@5,hit@5_sd,ndcg@5,ndcg@5_sd,p_holm,p_users_holm\n"
        "Reference,,,0.9,,0.9,,,\nBoth,,,0.2,,0.1,,0.01,0.04\nOne,,,0.4,,0.3,,0.01,0.06\n"
    )
    latex = recbole_kgil.table("a")
    assert r"Both & 0.2000 & 0.1000\dag{} \\" in latex and r"One & 0.4000 & 0.3000 \\" in latex


@pytest.mark.parametrize(
    ("directories", "metrics", "message"),
    [
        (["a", "missing"], None, "missing contains no finished study"),
        (["a", "noise"], None, "studies of one kind"),
        (["a"], "Recall@10", "a has no recall@10"),
        (["a", "edited"], None, "not as study wrote it"),
    ],
)
def test_table_names_what_it_cannot_join(directories, metrics, message):
    write_finished_study("a", "d", {"Pop": (0.1, 0.9)})
    write_finished_study("noise", "d", {"Pop": (0.1, 0.9)}, "noise")
    write_finished_study("edited", "d", {"Pop": ("good", 0.9)})
    with pytest.raises(KGILError, match=message):
        recbole_kgil.table(directories, metrics=metrics)


@pytest.mark.parametrize(
    ("kind", "changes", "message"),
    [
        ("noize", {}, "must be 'compare'"),
        ("noise", {"seed": 1, "sedes": 2}, "Did you mean seeds?"),
        ("noise", {"rates": "10,20"}, "at most 1"),
        ("ablation", {"models": "KGIL,BPR"}, "BPR has no component to remove"),
        ("ablation", {"ablate": "use_gk"}, "Did you mean use_kg?"),
        ("ablation", {"ablate": "seed=3"}, "seed cannot be varied"),
        ("ablation", {"ablate": "loss"}, "give loss=VALUE"),
        ("ablation", {"ablate": "n_envs=3", "n_envs": 3, "models": "KGIL"}, "n_envs=3 already"),
        ("sensitivity", {"sweep": "{n_envs: [0, 2]}"}, "KGIL: n_envs=0: must be"),
        ("compare", {"sweep": "{n_envs: [2]}"}, "sweep is for the sensitivity study"),
        ("compare", {"concurrency": 2}, "concurrency needs Ray"),
        ("compare", {"models": "KGIL,kgil"}, "names KGIL 2 times"),
        ("compare", {"variants": "{fast: {epochs: 1}}"}, "fast names no model"),
        ("compare", {"variants": "{fast: {model: Pop, n_envs: 1}}"}, "fast: .*n_envs"),
        ("compare", {"variants": "{=A1: {model: Pop}}"}, "starts with a letter"),
        (
            "compare",
            {"models": "Pop", "variants": "{Pop: {model: BPR}}"},
            "Two variants have the label",
        ),
        ("compare", {"models": "KGIL,Pop", "with_recipe": True}, "adds nothing"),
        ("compare", {"test_metric": "MRR@10"}, "MRR@10 is not measured"),
        ("compare", {"trials": 2, "params_files": "{KGLI: a.yaml}"}, "Did you mean KGIL?"),
        ("compare", {"models": "BPR,SGL", "temperature": 0.1}, "no effect with loss=bpr"),
        (
            "compare",
            {"variants": "{a: {model: KGIL}, b: {model: BPR, popularity: 1}}"},
            "no effect",
        ),
        ("compare", {"log_wandb": True}, "log_wandb=true is not supported"),
        ("compare", {"dataset": "a,b"}, "recbole-kgil table"),
        ("kg-value", {"models": "LightGCN"}, "LightGCN reads no KG"),
        ("compare", {"windows": 3}, "windows is for the backtest study"),
        ("backtest", {"windows": 8, "window_share": 0.1}, "exceed 80% of the log"),
        (
            "compare",
            {"config_files": "own.yaml"},
            "KGIL has protocol=clean, but KGIN has published",
        ),
        ("noise", {"config_files": "own.yaml"}, "KGIN, which is not in --models"),
    ],
)
def test_an_invalid_option_is_named_before_any_work(kind, changes, message):
    Path("own.yaml").write_text("model: KGIN\nprotocol: published")
    with pytest.raises(OptionError, match=message):
        recbole_kgil.study(kind, **changes)
    assert os.listdir() == ["own.yaml"]
