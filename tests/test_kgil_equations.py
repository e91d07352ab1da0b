"""KGIL against a float64 transcription of the paper: outputs, losses and every gradient."""

import re

import pytest
import torch
from equations import Equations
from helpers import BACKENDS, ROOT, TINY, TRIPLETS, build_untrained_model, write_dataset
from recbole.data.interaction import Interaction
from torch.utils._pytree import tree_map

from recbole_kgil.models.kgil import KGIL
from recbole_kgil.options.kgil import KGILOptions
from recbole_kgil.options.yaml_files import read_options_file

VARIANTS = {
    "fast": {},
    "paper": read_options_file(ROOT / "properties" / "kgil_paper.yaml") | TINY,
    "format_1": KGILOptions.FORMAT_1 | {"n_layers": 2, "kg_weight": 0.3},
    "one_environment": {"n_envs": 1},
    "random_masks": {"use_generators": False},
    "uniform_kg": {"use_kg_attention": False},
    "uniform_interactions": {"use_interaction_attention": False},
    "three_layers": {"n_layers": 3, "extra_kg_layers": 0},
    "in_blocks": {"step_memory": 1e-9},
    "no_kg": {"use_kg": False},
}
# Parallel edges, a self loop, a triplet between two items, and a second hop.
EXTRA_TRIPLETS = [
    ("e0", "r1", "a0"),
    ("e1", "r0", "e1"),
    ("e2", "r2", "e3"),
    ("a1", "r2", "b"),
    ("a2", "r2", "b"),
]


def iterate_backends(model):
    """Yield within each backend, so that the slow reference is computed once."""
    for backend in BACKENDS.values():
        model.zero_grad()
        torch.manual_seed(5)  # the masks take the first random numbers
        with backend():
            yield


def build_model_and_reference(tmp_path, variant):
    torch.manual_seed(0)
    data = write_dataset(tmp_path, facts=TRIPLETS[:-1] + EXTRA_TRIPLETS)
    overrides = {"inv_weight": 0.7, "var_weight": 30, "popularity": 0.4, "max_neighbors": None}
    model, _, _, splits = build_untrained_model(TINY | VARIANTS[variant] | data | overrides)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.3 * torch.randn_like(parameter)
        if model.options.has_relevance:
            relevance = torch.empty_like(model.triplet_relevance).uniform_(0.3, 0.9)
            model.load_state_dict(model.state_dict() | {"triplet_relevance": relevance})
    model.refresh_triplet_scores()
    assert (model.envs_per_block == 1) == (variant == "in_blocks")
    delta = torch.rand(
        len(splits.training_knowledge.nodes.triplets), 3, generator=torch.Generator().manual_seed(5)
    )
    return model, Equations(model, splits), delta.double()


def assert_gradients(model, equations, names):
    for name in names:
        expected = equations.p[name].grad
        tolerance = 2e-4 * expected.abs().max().item() + 1e-7
        actual = model.get_parameter(name).grad.double()
        torch.testing.assert_close(actual, expected, rtol=0, atol=tolerance, msg=name)


@pytest.mark.parametrize("variant", VARIANTS)
def test_losses_and_gradients(tmp_path, variant):
    model, equations, delta = build_model_and_reference(tmp_path, variant)
    rows = slice(None) if variant == "fast" else slice(5, 25)
    users, items = model.graph.users[rows], model.graph.items[rows]
    batch = users, items, items.roll(7)[:20]
    fields = "user_id", "item_id", "neg_item_id"
    expected = equations.compute_losses(delta, *(column.tolist() for column in batch))
    sum(expected.values()).backward()
    reference = {name: loss.item() for name, loss in expected.items()}
    for _ in iterate_backends(model):
        parts = model.named_losses(Interaction(dict(zip(fields, batch, strict=True))))
        actual = {name: loss.item() for name, loss in parts.items()}
        assert actual == pytest.approx(reference, rel=2e-4, abs=1e-6)
        sum(parts.values()).backward()
        updated = [name for name, each in model.named_parameters() if each.grad is not None]
        assert updated == [name for name, each in equations.p.items() if each.grad is not None]
        assert_gradients(model, equations, updated)


@pytest.mark.parametrize("variant", ["fast", "paper", "in_blocks"])
def test_generator_objective_and_gradients(tmp_path, variant):
    model, equations, delta = build_model_and_reference(tmp_path, variant)
    expected = equations.compute_generator_objective(delta)
    (expected / expected.item()).backward()
    for _ in iterate_backends(model):
        actual = model.evaluate_generators()
        assert actual.item() == pytest.approx(expected.item(), rel=1e-3)
        (actual / expected.item()).backward()
        for name in (name for name in equations.p if name.startswith("generators.")):
            reference = equations.p[name].grad
            error = model.get_parameter(name).grad - reference
            assert error.norm() < 5e-3 * reference.norm(), name


@pytest.mark.parametrize("variant", VARIANTS)
def test_scores(tmp_path, variant):
    model, equations, _ = build_model_and_reference(tmp_path, variant)
    users = torch.arange(1, model.n_users)
    with torch.no_grad():
        expected = equations.compute_scores()[1:, 1:].float()
    for _ in iterate_backends(model):
        model.train().eval()  # clears the cached vectors
        scores = model.full_sort_predict(Interaction({"user_id": users})).view(len(users), -1)
        torch.testing.assert_close(scores[:, 1:], expected, rtol=1e-4, atol=1e-4)
        single = model.predict(Interaction({"user_id": users, "item_id": users + 3}))
        torch.testing.assert_close(single, expected[users - 1, users + 2], rtol=1e-4, atol=1e-4)


def test_steps_between_invariance_losses_use_the_mean_mask(tmp_path):
    model, equations, delta = build_model_and_reference(tmp_path, "fast")
    batch = model.graph.users, model.graph.items, model.graph.items[:20]
    mask = equations.compute_masks(equations.compute_omega(), delta).mean(1)
    expected = equations.compute_ranking(
        *equations.encode_environment(mask)[:2], *(b.tolist() for b in batch)
    )
    model.step_index = 1
    torch.manual_seed(5)
    fields = "user_id", "item_id", "neg_item_id"
    terms = model.named_losses(Interaction(dict(zip(fields, batch, strict=True))))
    assert list(terms) == ["ranking"]
    assert terms["ranking"].item() == pytest.approx(expected.item(), rel=2e-4)


DOCUMENTED_METHODS = re.findall(
    r"^\| \d[^|]*\| `(\w+)\(", (ROOT / "docs" / "method.md").read_text(), re.MULTILINE
)


def test_the_docs_name_a_method_for_every_equation():
    assert len(set(DOCUMENTED_METHODS)) == 13
    assert all(method in vars(KGIL) for method in DOCUMENTED_METHODS)


def test_overriding_any_documented_method_changes_the_losses(tmp_path, monkeypatch):
    model = build_model_and_reference(tmp_path, "fast")[0]
    pairs = {"user_id": model.graph.users, "item_id": model.graph.items}
    batch = Interaction(pairs | {"neg_item_id": model.graph.items[:20]})

    def compute_losses():
        torch.manual_seed(0)
        model.refresh_triplet_scores()
        terms = *model.named_losses(batch).values(), model.evaluate_generators()
        return [term.item() for term in terms]

    baseline = compute_losses()
    for name in DOCUMENTED_METHODS:
        with monkeypatch.context() as patch:
            method = getattr(model, name)
            patch.setattr(model, name, lambda *args, f=method: tree_map(torch.square, f(*args)))
            assert compute_losses() != pytest.approx(baseline, rel=1e-3), name
    assert compute_losses() == baseline
