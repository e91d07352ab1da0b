"""Options from YAML files and flags: merging, conversion and error messages."""

import os
import re
import sys

import pytest
from helpers import PAIRS, ROOT, build_untrained_model, write_dataset
from hypothesis import given
from hypothesis import strategies as st

import recbole_kgil
from recbole_kgil.errors import OptionError
from recbole_kgil.options.data import Modes
from recbole_kgil.options.listing import format_option_lines
from recbole_kgil.options.resolve import merge_layers
from recbole_kgil.registry import find_model, resolve_options

PROPERTIES = ROOT / "properties"


def resolve_yaml_texts(tmp_path, *texts, **flags):
    files = [tmp_path / f"{n}.yaml" for n in range(len(texts))]
    for file, text in zip(files, texts, strict=True):
        file.write_bytes(text.encode())
    return resolve_options(files, flags)


@pytest.mark.parametrize("model", ["KGIL", "KGILPlus"])
def test_the_properties_file_lists_every_option_at_its_default(model):
    path = PROPERTIES / f"{model.lower()}.yaml"
    settings = [line for line in path.read_text().splitlines() if not line.startswith("#")]
    assert settings == format_option_lines(find_model(model).options)
    assert resolve_options(path) == resolve_options((), {"model": model})


@pytest.mark.parametrize("path", sorted(PROPERTIES.glob("tuned/*.yaml")), ids=lambda p: p.stem)
def test_a_tuned_file_names_its_model_and_data(path):
    options = resolve_options(path)
    assert path.stem == f"{options.model}-{options.dataset}".lower()


def test_later_files_win_and_flags_win_over_all(tmp_path):
    first = "epochs: 5\nseed: 1\nn_envs: 4\neval_args: {order: TO}"
    options = resolve_yaml_texts(
        tmp_path, first, "seed: 2\nn_envs: 5\neval_args: {group_by: none}", n_envs="2"
    )
    assert (options.epochs, options.seed, options.n_envs) == (5, 2, 2)
    args = options.eval_args
    assert (args.order, args.group_by, args.split.RS) == ("TO", None, [0.8, 0.1, 0.1])


def test_a_dotted_key_sets_one_nested_value_without_changing_its_layer():
    first = {"a": {"b": {"c": 1, "d": 2}}, "x": "{y: 1}"}
    merged = merge_layers([first, {"a.b.c": 5, "x.z": 2, "new.key": 3}])
    assert merged == {"a": {"b": {"c": 5, "d": 2}}, "x": {"y": "1", "z": 2}, "new": {"key": 3}}
    assert first["a"]["b"]["c"] == 1


@pytest.mark.parametrize(
    ("text", "key", "value"),
    [
        ("learning_rate: 1e-4", "learning_rate", 1e-4),
        ("", "epochs", 200),
        ("\ufeffepochs: 7\r\n", "epochs", 7),
        ("dataset: 007", "dataset", "007"),
        ("dataset: 2024-10-11", "dataset", "2024-10-11"),
        ("use_kg: False", "use_kg", False),
        ("loss: BPR", "loss", "bpr"),
        ("model: kgilplus", "model", "KGILPlus"),
        ("temperature: None", "temperature", None),
        ("topk: 5", "selection_metric", "recall@5"),
        ("topk: 5, 50", "topk", [5, 50]),
        ("metrics: [ndcg, HIT]", "metrics", ["NDCG", "Hit"]),
        ("valid_metric: mrr@5", "metrics", ["Recall", "NDCG", "MRR"]),
        ("valid_metric: mrr@5", "topk", [10, 20, 5]),
        ("gpu_id: ''", "use_gpu", False),
        ("gpu_id: '1,0'", "gpu_id", 1),
        ("eval_args: {mode: {test: UNI100}}", "modes", Modes(valid="uni100", test="uni100")),
        ("eval_args: {mode: {valid: pop5, test: full}}", "modes", Modes(valid="pop5", test="full")),
    ],
)
def test_common_yaml_spellings_are_accepted(tmp_path, text, key, value):
    assert getattr(resolve_yaml_texts(tmp_path, text), key) == value


ALIAS_EXPANSION_YAML = "a0: &a0 [x, x]\n" + "".join(
    f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 60)
)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("n_env: 3", "Unknown option n_env. Did you mean n_envs?"),
        ("eval_args: {ordr: TO}", "Unknown option eval_args.ordr. Did you mean order?"),
        ("model: KGLI", "Unknown model KGLI. Did you mean KG"),
        ("save_datset: true", "Unknown option save_datset. Did you mean save_dataset?"),
        ("enable_amp: True", "enable_amp=True is not supported"),
        ("min_user_inter_num: 5", "RecBole replaced it with user_inter_num_interval"),
        ("train_neg_sample_args: {dynamic: True}", "dynamic sampling is not supported"),
        ("eval_args: {mode: labeled}", "is not supported: items are ranked"),
        ("eval_args: {mode: {vaild: uni100}}", "Unknown option eval_args.mode.vaild"),
        ("eval_args: {split: {RS: [0, 1, 1]}}", "a share above 0 for training"),
        ("metrics: [AUC]", "is not supported: only the metrics of a top k"),
        ("threshold: {a: 1, b: 2}", "at most 1 item"),
        ("val_interval: {rating: 4}", "must be an interval"),
        ("n_envs: 0", "n_envs=0: must be a whole number, at least 1 and at most 16."),
        ("epochs: 2.5", "epochs=2.5: must be a whole number, at least 1."),
        ("temperature: 0", "must be a number, at least 0.02 and at most 10."),
        ("learning_rate: nan", "learning_rate=nan: must be a number, above 0."),
        ("topk: [10, 0]", "topk=0: must be a whole number, above 0."),
        ("loss: hinge", "must be 'softmax' or 'bpr'"),
        ("valid_metric: MRR", "valid_metric=MRR: must be a metric and a cut-off"),
        ("eval_args: {split: {RS: [0.8, 0.2]}}", "must be {RS: [train, valid, test]}"),
        ("train_neg_sample_args: {sample_num: 5}", "applies to loss=bpr"),
        ("dataset: ../elsewhere", "not a path"),
        ("encoding: rot13", "must be a text encoding"),
        ("epochs: __import__('os').getpid()", "must be a whole number"),
        ("epochs: 1\nseed: 2\nepochs: 3", "line 3 repeats the key epochs"),
        ("epochs: 1\nload_col: {~: [a]}", "line 2 has a value without a key"),
        ("epochs: 1\n  seed: 2", "0.yaml is not usable YAML: line 2"),
        ("- epochs", "must hold lines of the form"),
        ("a: " + "[" * 50 + "]" * 50, "nested more than 16 deep"),
        (ALIAS_EXPANSION_YAML, "aliases expand too far"),
        ("#" * 200_000, "over the limit"),
    ],
    ids=lambda value: value[:24],
)
def test_an_invalid_option_is_named(tmp_path, text, message):
    with pytest.raises(OptionError, match=re.escape(message)):
        resolve_yaml_texts(tmp_path, text)


@given(
    key=st.sampled_from(sorted(find_model("KGILPlus").options.model_fields)),
    value=st.text("[]{}:,&*!|>'\"\\ -~.01eaRSU\n", max_size=12),
)
def test_no_value_crashes_the_checks(tmp_path, key, value):
    for texts, flags in ([f"{key}: {value}"], {}), ([], {key: value}):
        try:
            assert resolve_yaml_texts(tmp_path, *texts, **{"model": "KGILPlus"} | flags).epochs >= 1
        except OptionError as error:
            assert str(error).endswith((".", "?"))


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss": "bpr", "temperature": 0.1}, "temperature=0.1 has no effect with loss=bpr"),
        ({"model": "LightGCN", "n_negatives": 5}, "n_negatives=5 has no effect with loss=bpr"),
        ({"use_kg": False, "n_envs": 2}, "n_envs=2 has no effect with use_kg=false"),
        ({"model": "EASE", "embedding_size": 8}, "embedding_size=8 is not supported"),
        ({"valid_holdout": "items"}, "valid_holdout has no effect, since toy is not pre-split"),
        ({"protocol": "published"}, "protocol has no effect, since toy is not pre-split"),
        ({"dataset": "cut", "eval_args": {"order": "TO"}}, "eval_args has no effect"),
        ({"dataset": "cut", "valid_ratio": 0.2}, "valid_ratio has no effect"),
        ({"dataset": "cut", "user_inter_num_interval": "[2,inf)"}, "interval has no effect"),
    ],
    ids=lambda value: " ".join(value) if isinstance(value, dict) else "",
)
def test_an_option_without_effect_is_refused(tmp_path, settings, message):
    write_dataset(tmp_path, "cut", train=PAIRS[2:], valid=PAIRS[:1], test=PAIRS[1:2])
    with pytest.raises(OptionError, match=message):
        recbole_kgil.check(**write_dataset(tmp_path) | settings)


def test_a_default_value_and_a_later_switch_are_not_refused(tmp_path):
    data = write_dataset(tmp_path, train=PAIRS[2:], valid=PAIRS[:1], test=PAIRS[1:2])
    stored = resolve_options((), data | {"loss": "bpr"}).dump_settings()
    stored["eval_args"] = {"split": {"RS": [0.8, 0.1, 0.1]}, "order": "RO", "group_by": "user"}
    assert recbole_kgil.check(**stored).interactions == 63
    (tmp_path / "tuned.yaml").write_text("n_envs: 5")
    assert recbole_kgil.check(config_files=tmp_path / "tuned.yaml", use_kg=False, **data).users == 7


def test_a_library_call_ignores_the_command_line_and_preserves_the_environment(
    planted, monkeypatch
):
    monkeypatch.setattr(sys, "argv", ["notebook", "--epochs=999"])
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "3,5")
    assert build_untrained_model(planted)[1]["epochs"] == 12
    assert os.environ["CUDA_VISIBLE_DEVICES"] == "3,5"
