"""SASRec, and RecBole's other sequential models through the same adapter."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import build_untrained_model
from hypothesis import given
from hypothesis import strategies as st
from recbole.data.interaction import Interaction
from recbole.model.sequential_recommender import gru4rec
from recbole.model.sequential_recommender import sasrec as stock
from recbole.utils.case_study import full_sort_topk

import recbole_kgil
from recbole_kgil import OptionError, registry
from recbole_kgil.data.synthetic import synthesize
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.loading.runs import open_run
from recbole_kgil.models.baselines import sasrec
from recbole_kgil.models.baselines.sequential import sample_targets
from recbole_kgil.models.scorers import build_model_scorer
from recbole_kgil.runs.fitting import fit_model
from recbole_kgil.scoring.csr import Csr, build_row_pointers
from recbole_kgil.scoring.split_views import build_training_log

LENGTH = 16  # longer than any user's sequence here
LEAVE_ONE_OUT = {"eval_args": {"order": "TO", "split": {"LS": "valid_and_test"}}}
SASREC = {"model": "SASRec", "hidden_size": 16, "inner_size": 8, "initializer_range": 0.3}
GRU4REC = {"model": "GRU4Rec", "hidden_size": 8, "embedding_size": 8}
RECBOLE_MODELS = registry.list_recbole_models("sequential_recommender")


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    root = tmp_path_factory.mktemp("data")
    synthesize("log", root, users=20, items=40, items_per_user=7, days=80, drift=0.4)
    common = {"topk": 5, "use_gpu": False, "show_progress": False, "MAX_ITEM_LIST_LENGTH": LENGTH}
    return {"dataset": "log", "data_path": root, **common}


def build_events(sequences):
    sizes, items = np.array([*map(len, sequences)]), np.concatenate(sequences).astype(int)
    return Csr.from_arrays(build_row_pointers(sizes), items, None, 100)


def list_sequences(events, users):
    events = events[events.time.argsort(kind="stable")]
    return [events.item[events.user == user].tolist()[-LENGTH:] for user in users]


def build_recbole_input(sequences):
    rows = torch.tensor([items + [0] * (LENGTH - len(items)) for items in sequences])
    return Interaction({"item_id_list": rows, "item_length": rows.count_nonzero(1)})


@given(sizes=st.lists(st.integers(0, 12), min_size=1, max_size=6), length=st.integers(1, 5))
def test_windows_have_each_transition_of_each_user_once(sizes, length):
    items = iter(range(1, 100))
    events = build_events([[next(items) for _ in range(size)] for size in sizes])
    rows = sasrec.build_windows(events, length)
    transitions = torch.stack([rows[:, :-1], rows[:, 1:]], 2)[rows[:, 1:] > 0].tolist()
    same_user = np.flatnonzero(np.diff(events.row) == 0)
    assert sorted(transitions) == [[index + 1, index + 2] for index in same_user]
    assert rows.shape[1] <= length + 1


@given(st.lists(st.lists(st.integers(1, 4), max_size=12), min_size=1, max_size=5))
def test_each_item_is_a_target_once_for_each_of_its_users(sequences):
    events = build_events(sequences)
    targets = sample_targets(events)
    expected = {(user, item) for user, items in enumerate(sequences) for item in items[1:]}
    assert sorted(zip(events.row[targets], events.col[targets], strict=True)) == sorted(expected)
    assert not np.isin(targets, events.ptr).any()


@pytest.mark.parametrize("options", [SASREC, GRU4REC], ids=["SASRec", "GRU4Rec"])
def test_a_user_who_repeats_two_items_adds_two_targets(settings, options):
    model = build_untrained_model(settings | options | LEAVE_ONE_OUT)[0]
    model.training_events = build_events([[], [1, 2, 3], [4, 5] * 500])
    ((batches, _),) = model.iterate_phases(None)
    (batch,) = batches
    if "window" in batch:
        batch["item_id"] = batch["window"][:, 1:][batch["is_target"][:, 1:]]
    assert sorted(batch["item_id"].tolist()) == [2, 3, 4, 5]


@pytest.mark.parametrize(("options", "max_logit"), [(SASREC, 0), (SASREC, 70), (GRU4REC, 70)])
def test_the_loss_is_recboles_over_all_prefixes(settings, monkeypatch, options, max_logit):
    monkeypatch.setattr(sasrec, "MAX_LOGIT", max_logit)
    model, _, _, splits = build_untrained_model(settings | options | LEAVE_ONE_OUT)
    assert np.bincount(splits.train.user).max() <= LENGTH
    sequences = list_sequences(splits.train, range(splits.n_users))
    examples = [(items[:stop], items[stop]) for items in sequences for stop in range(1, len(items))]
    batch = build_recbole_input([prefix for prefix, _ in examples])
    batch["item_id"] = torch.tensor([target for _, target in examples])
    (((our_batch,), compute_losses),) = model.eval().iterate_phases(None)
    losses = compute_losses(our_batch)["ranking"], model.calculate_loss(batch)
    torch.testing.assert_close(*losses)
    gradients = (torch.autograd.grad(loss, [*model.parameters()]) for loss in losses)
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "parent"), [(SASREC, stock.SASRec), (GRU4REC, gru4rec.GRU4Rec)]
)
def test_the_validation_item_is_input_at_test_time(settings, options, parent):
    model, config, _, splits = build_untrained_model(settings | options | LEAVE_ONE_OUT)
    scorer = build_model_scorer(model, config.options, build_training_log(splits, False))
    test = Holdout(config, splits, "test")
    sequences = list_sequences(splits.merge_valid_into_train().train, test.users)
    with torch.no_grad():
        expected = parent.full_sort_predict(model, build_recbole_input(sequences))
    actual = scorer.compute_scores(test.build_histories(scorer))
    np.testing.assert_allclose(actual, expected, atol=1e-4)


@pytest.mark.parametrize("name", RECBOLE_MODELS)
def test_each_recbole_model_trains_and_ranks_or_is_refused_by_name(settings, name):
    if name in registry.UNSUPPORTED_MODELS:
        with pytest.raises(OptionError, match=f"RecBole's {name} cannot run here: it "):
            registry.find_model(name)
        return
    fields = registry.find_model(name).options.model_fields
    sizes = {"embedding_size": 8, "hidden_size": 8, "inner_size": 8, "block_num": 1, "n_layers": 1}
    changes = {key: size for key, size in sizes.items() if key in fields} | {"epochs": 1}
    model, config, _, splits = build_untrained_model(
        settings | LEAVE_ONE_OUT, model=name, **changes
    )
    fit = fit_model(config, replace(splits, test=splits.test[:0]))
    trained = fit.validation_scorer.ranker.weights
    assert any(not weight.equal(trained[key]) for key, weight in model.state_dict().items())
    scores = fit.validation_scorer.compute_scores(
        fit.validation_scorer.build_histories(np.r_[1, 2])
    )
    assert np.isfinite(scores[:, 1:]).all() and not np.array_equal(*scores)


@pytest.mark.parametrize("options", [SASREC, {"model": "BERT4Rec", "n_layers": 1}], ids=str)
def test_a_saved_run_reloads_and_serves_rows_after_its_cutoff(settings, options):
    result = recbole_kgil.run(**settings, **options, epochs=1)
    assert recbole_kgil.evaluate(result.output_dir)["test"] == result.test
    run = open_run(result.output_dir)
    scorers = run.load_serving_scorer(), run.load_test_scorer()
    users = np.unique(run.splits.test.user)
    users = users[users < len(scorers[1].data.users)]
    served, tested = (scorer.compute_scores(scorer.build_histories(users)) for scorer in scorers)
    assert np.isfinite(served).all() and not np.allclose(served[:, :10], tested[:, :10])
    loaded = recbole_kgil.load_data_and_model(result.output_dir)
    user = loaded.test_data.uid_list[:1].numpy()
    assert full_sort_topk(user, loaded.model, loaded.test_data, 3)[1].min() > 0


def test_a_users_subclass_inherits_recboles_options_and_may_score_by_pair(settings):
    class PairGRU(gru4rec.GRU4Rec):
        def full_sort_predict(self, interaction):
            raise NotImplementedError

    with registry.register_temporarily(PairGRU):
        actual, expected = (
            recbole_kgil.run(**settings | GRU4REC | LEAVE_ONE_OUT | {"model": name}, epochs=1).test
            for name in ("PairGRU", "GRU4Rec")
        )
    assert actual == expected
