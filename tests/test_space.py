"""Search spaces, the search loop and resource allocation. No test here starts Ray."""

import json
import math
from pathlib import Path
from types import SimpleNamespace

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from recbole_kgil.distributed.cluster import ResourceRequest, allocate_resources
from recbole_kgil.distributed.jobs import Job
from recbole_kgil.errors import OptionError
from recbole_kgil.experiments.study.request import build_study_request
from recbole_kgil.experiments.tune.journal import Trial
from recbole_kgil.experiments.tune.search_loop import SearchLoop
from recbole_kgil.experiments.tune.space import build_default_space, read_space
from recbole_kgil.experiments.tune.trials import LoopSearcher, ResumableScheduler
from recbole_kgil.options.experiments import ClusterOptions
from recbole_kgil.registry import BUILT_IN_MODELS, resolve_options

LINES = """learning_rate loguniform -8,0
n_envs choice [2,3]
var_weight uniform 0.5,2
n_layers quniform 1,3,1
"""
YAML = f"""learning_rate: {{loguniform: [{math.exp(-8)}, 1]}}
n_envs: [2, 3]
var_weight: {{uniform: [0.5, 2]}}
n_layers: {{quniform: [1, 3, 1]}}
"""
EXPECTED = {
    "learning_rate": ("loguniform", [math.exp(-8), 1], False),
    "n_envs": ("choice", [2, 3], False),
    "var_weight": ("uniform", [0.5, 2], False),
    "n_layers": ("quniform", [1, 3, 1], True),
}


def parse_space(text, name="a.hyper", encoding="utf-8", **settings):
    Path(name).write_bytes(text.encode(encoding))
    return read_space(Path(name), resolve_options((), settings))


@pytest.mark.parametrize(
    "arguments",
    [
        {"text": LINES},
        {"text": LINES.replace(",", ",\t").replace("\n", ",\n")},
        {"text": YAML, "name": "a.YML"},
        {"text": "# a title\n\n" + LINES.replace("\n", "  \r\n"), "encoding": "utf-8-sig"},
        {"text": LINES.replace(" ", "\t").replace(",", ", "), "encoding": "utf-16"},
        {"text": LINES.replace("choice [2,3]", "Choice (2,3,2)  # M")},
    ],
)
def test_both_formats_give_one_space(arguments):
    assert parse_space(**arguments) == EXPECTED


def test_choices_are_read_as_recbole_users_write_them():
    text = (
        "layers choice ['[64,32]','[8]']\nlearning_rate choice [1e-3]\nclip_grad_norm choice [None]"
    )
    values = {name: axis.values for name, axis in parse_space(text, model="KGAT").items()}
    assert values == {"layers": [[64, 32], [8]], "learning_rate": [0.001], "clip_grad_norm": [None]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "names no option"),
        ("n_envs [2,3]", "line 1: must be like"),
        ("n_env choice [2]", "Did you mean n_envs?"),
        ("n_envs choise [2]", "Did you mean choice?"),
        ("n_envs choice [0,2]", "n_envs=0: must be (a whole number|an integer)"),
        ("n_envs choice [2]\nn_envs choice [3]", "repeats n_envs"),
        ("n_envs choice __import__('os').mkdir('executed')", "must be (a whole number|an integer)"),
        ("n_envs quniform 1,4,0.5", "step=0.5 must be one too"),
        ("var_weight uniform 2,1", "needs low, high"),
        ("var_weight uniform ,", "needs low, high"),
        ("var_weight uniform 0,inf", "needs low, high"),
        ("learning_rate loguniform 0.001,0.1", "natural logarithms"),
        ("use_kg uniform 0,1", "give it choices"),
        ("seed choice [1,2]", "cannot be searched"),
        ("topk choice [5,10]", "cannot be searched"),
    ],
)
def test_an_invalid_space_is_named(text, message):
    with pytest.raises(OptionError, match=message):
        parse_space(text)
    assert not Path("executed").exists()


def test_a_nested_option_can_be_searched_and_varied():
    name = "channel_options.similar_items.neighbours"
    space = parse_space(f"{name}: {{loguniform: [8, 64]}}", "a.yaml", model="KGILPlus")
    assert space == {name: ("loguniform", [8, 64], True)}
    base = {"model": "KGILPlus", "channel_options.similar_users.neighbours": 7}
    params = create_loop(space).propose_params()
    job = Job.from_options(resolve_options((), base)).with_settings(**params)
    channel_options = job.resolve_options().channel_options
    assert channel_options["similar_items"]["neighbours"] == params[name]
    assert channel_options["similar_users"]["neighbours"] == 7
    overrides = {"kind": "sensitivity", "models": "KGILPlus", "sweep": {name: ["16"]}}
    assert [cell.changes for cell in build_study_request((), overrides).cells] == [{}, {name: 16}]
    with pytest.raises(OptionError, match="neighbors"):
        parse_space("channel_options.similar_items.neighbors choice [8]", model="KGILPlus")


def build_model_space(pinned=(), **overrides):
    return build_default_space(resolve_options((), overrides), set(pinned))


@pytest.mark.parametrize("model", [entry.name for entry in BUILT_IN_MODELS])
def test_every_model_has_a_space_without_the_options_that_are_set(model):
    first, *others = build_model_space(model=model)
    assert list(build_model_space([first], model=model)) == others


def test_an_inactive_option_is_not_searched():
    assert "temperature" not in build_model_space(loss="bpr")
    with pytest.raises(OptionError, match="temperature has no effect with loss=bpr"):
        parse_space("temperature choice [0.1,0.2]", loss="bpr")


def test_a_baseline_with_the_softmax_loss_searches_the_learning_rates_of_kgil():
    recipe, kgil, plain = (
        build_model_space(**overrides)["learning_rate"]
        for overrides in ({"model": "LightGCN", "loss": "softmax"}, {}, {"model": "LightGCN"})
    )
    assert recipe == kgil != plain


def create_loop(space, seed=0, completed=()):
    return SearchLoop(space, 99, seed=seed, maximize=True, includes_base=False, completed=completed)


def complete_trials(loop, count):
    searcher = LoopSearcher(loop, 1, lambda _: None)
    for trial_id in map(str, range(count)):
        params = json.loads(searcher.suggest(trial_id)["params"])
        searcher.on_trial_complete(trial_id, {"score": sum(params.values()), "error": ""})
    return loop.trials


def test_a_small_grid_is_tried_exactly_once_across_a_resume():
    space = parse_space("n_envs choice [2,3,4]\nvar_weight quniform 0.1,0.5,0.1")
    resumed = create_loop(space, completed=complete_trials(create_loop(space), 9))
    assert resumed.remaining_trials == 6
    tried = {tuple(trial.params.values()) for trial in complete_trials(resumed, 6)}
    assert tried == {(n_envs, weight / 10) for n_envs in (2, 3, 4) for weight in range(1, 6)}
    assert resumed.best_params == {"n_envs": 4, "var_weight": 0.5}


@settings(max_examples=10)
@given(seed=st.integers(0, 2**32 - 1))
def test_proposals_stay_within_their_bounds(seed):
    for trial in complete_trials(create_loop(parse_space(LINES), seed), 4):
        params = trial.params
        assert math.exp(-8) <= params["learning_rate"] <= 1 and 0.5 <= params["var_weight"] <= 2
        assert type(params["n_layers"]) is int and params["n_envs"] in (2, 3)


@pytest.mark.parametrize(("score", "decision"), [(0.1, "STOP"), (0.9, "CONTINUE")])
def test_a_resumed_search_prunes_against_its_completed_trials(score, decision):
    loop = create_loop(parse_space(LINES), completed=[Trial({}, "finished", 0.5, [(5, 0.5)], 1, 1)])
    scheduler, trial = ResumableScheduler(loop, grace_epochs=5), SimpleNamespace(trial_id="new")
    scheduler.on_trial_add(None, trial)
    assert scheduler.on_trial_result(None, trial, {"score": score, "epoch": 5}) == decision


def build_node(cpus, gigabytes=64, gpus=0):
    return {"CPU": cpus, "memory": gigabytes * 1e9, "GPU": gpus}


@pytest.mark.parametrize(
    ("nodes", "options", "job", "job_count", "expected"),
    [
        ([build_node(8)], {}, {}, 20, (8, 1, 0)),
        ([build_node(8)], {}, {}, 2, (2, 4, 0)),
        ([build_node(8, gigabytes=5)], {}, {}, 20, (2, 4, 0)),
        ([build_node(8, gigabytes=1)], {}, {}, 20, (1, 8, 0)),
        ([build_node(8)], {"concurrency": 1}, {}, 20, (1, 8, 0)),
        ([build_node(8)], {}, {"threads": 3}, 20, (2, 3, 0)),
        ([build_node(0), build_node(4), build_node(4)], {}, {}, 2, (2, 4, 0)),
        ([build_node(2), build_node(16, gpus=2)], {}, {}, 20, (2, 8, 1)),
        ([build_node(16, gpus=2)], {"gpus_per_run": 0.5}, {}, 20, (4, 4, 0.5)),
        ([build_node(4, gpus=2)], {}, {"use_gpu": False}, 20, (4, 1, 0)),
    ],
)
def test_resources_are_divided_among_concurrent_jobs(nodes, options, job, job_count, expected):
    request = ResourceRequest(2.2e9, job.get("threads"), job.get("use_gpu", True))
    assert allocate_resources(nodes, ClusterOptions(**options), request, job_count) == expected
