"""KGIL's components, on synthetic data with known structure."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from helpers import build_untrained_model
from plain import PlainKGIL
from sklearn.metrics import roc_auc_score

from recbole_kgil import ops
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.experiments.study.perturbations import add_triplets
from recbole_kgil.graph import KnowledgeGraph
from recbole_kgil.models.building import build_model
from recbole_kgil.nn.attention import compute_relation_trust
from recbole_kgil.nn.generators import compute_mask_statistics
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.registry import resolve_options
from recbole_kgil.relevance import compute_triplet_relevance
from recbole_kgil.runs.fitting import fit_model
from recbole_kgil.scoring.attribute_index import POPULARITY_SHRINKAGE, ItemAttributeIndex
from recbole_kgil.training.averaging import update_average, use_averaged_weights
from recbole_kgil.training.kgil import KGILTrainer
from recbole_kgil.training.sampling import build_training_loader


def load_inputs(planted, **changes):
    options = resolve_options((), planted | changes)
    return KGILConfig(options), load_data(options).splits


def is_useful(model, splits):
    names = splits.knowledge.relations.ids
    return np.array([names[relation].startswith("useful") for relation in model.kg.triplets[:, 1]])


def is_collapsed(scores):
    values = compute_mask_statistics(scores)
    return any(
        not 0.35 < values[f"kept_{number}"] < 0.65 or values[f"spread_{number}"] < 0.1
        for number in (1, 2, 3)
    )


@pytest.mark.parametrize("generators", ["balanced", "paper"])
def test_repeated_updates_collapse_only_the_papers_generators(planted, generators):
    model, config, _, _ = build_untrained_model(planted, generators=generators, max_neighbors=None)
    trainer = KGILTrainer(config, model)
    for _ in range(25):
        trainer.update_generators()
    assert is_collapsed(model.triplet_scores) == (generators == "paper")
    if generators == "balanced":
        correlation = torch.corrcoef(model.triplet_scores.T) - torch.eye(3)
        assert correlation.max() < 0.9
        for relation in model.kg.triplets[:, 1].unique():
            assert not is_collapsed(model.triplet_scores[model.kg.triplets[:, 1] == relation])


def test_mask_statistics_describe_the_keep_probabilities():
    probabilities = torch.tensor([[0.2, 0.9], [0.6, 0.9]])
    expected = {"kept_1": 0.4, "spread_1": 0.2, "kept_2": 0.9, "spread_2": 0}
    assert compute_mask_statistics(probabilities.logit()) == pytest.approx(expected, abs=1e-6)


def test_the_kg_improves_the_ranking(planted):
    with_kg, without = (
        fit_model(*load_inputs(planted, use_kg=flag)).validation_metrics for flag in (True, False)
    )
    assert with_kg["recall@20"] > 1.1 * without["recall@20"]


def test_useless_relations_get_low_trust(planted):
    model, _, _, splits = build_untrained_model(planted)
    trust = torch.empty(len(model.kg.triplets))
    trust[model.kg.triplet_of_edge] = compute_relation_trust(model.kg, model.triplet_relevance)[
        :, 0
    ]
    useful = is_useful(model, splits)
    assert trust[useful].min() > 0.5
    assert trust[~useful].max() < 0.1


def test_false_triplets_get_less_attention(planted):
    config, splits = load_inputs(planted)
    noisy = add_triplets(splits, 1.0, np.random.default_rng(0))
    assert len(noisy.knowledge.triplets) == 2 * len(splits.knowledge.triplets)
    model = build_model(config, KGDataset(config, noisy))
    true = set(map(tuple, splits.knowledge.triplets.tolist()))
    triplets = noisy.knowledge.triplets[noisy.training_knowledge.nodes.origin].tolist()
    false = np.array([tuple(triplet) not in true for triplet in triplets])
    useful = is_useful(model, noisy)
    assert roc_auc_score(false[useful], -model.triplet_relevance[useful]) > 0.7
    edges, weight = model.compute_triplet_attention_weights()
    from_heads = weight[edges.origin.argsort()][: len(false)]
    assert from_heads[useful & ~false].mean() > 2 * from_heads[useful & false].mean()


def test_new_items_are_ranked_from_their_attributes(planted):
    config, splits = load_inputs(planted)
    held_out = splits.train.item % 4 == 0
    fitted = fit_model(
        config, replace(splits, train=splits.train[~held_out], valid=splits.train[held_out])
    )
    assert fitted.selected_hyperparameters["new_item_offset"] > 0
    chance = 20 / (splits.n_items / 4)
    assert fitted.validation_metrics["recall@20"] > 2 * chance


def test_a_new_item_gets_the_popularity_of_items_with_its_attributes(planted):
    knowledge = load_inputs(planted)[1].training_knowledge
    degree = np.random.default_rng(0).integers(0, 9, len(knowledge.items))
    degree[:2] = 0
    head, _, tail = knowledge.nodes.triplets.T
    mean, total, weight = np.log(degree[degree > 0]).mean(), 0, POPULARITY_SHRINKAGE
    for attribute in tail[head == 1]:
        degrees = degree[head[(tail == attribute) & (head < len(degree))]]
        degrees = degrees[degrees > 0]
        total += (np.log(degrees) - mean).sum() / (len(degrees) + 1)
        weight += len(degrees) / (len(degrees) + 1)
    imputed = ItemAttributeIndex.from_knowledge(knowledge, None, degree).impute_log_popularity(
        degree, np.array([0, 1])
    )
    assert imputed == pytest.approx([0, total / weight], abs=1e-5)


@pytest.mark.parametrize(
    "triplets", [[], [(1, 1, 4)], [(1, 1, 4), (2, 1, 4), (3, 1, 4)], [(1, 1, 1), (4, 2, 5)]]
)
def test_relevance_is_one_half_if_no_triplet_can_be_corrupted(triplets):
    kg = KnowledgeGraph(torch.tensor(triplets, dtype=torch.int64).view(-1, 3), 6, 3, 4)
    items, state = torch.randn(4, 16), torch.get_rng_state()
    relevance = compute_triplet_relevance(kg, items, torch.ones(4), resolve_options((), {}))
    assert relevance.tolist() == [0.5] * len(triplets)
    assert torch.equal(state, torch.get_rng_state())


@pytest.mark.parametrize("n_relations", [2, 40, 3000])
def test_relation_gradients_for_any_relation_count(n_relations):
    torch.manual_seed(0)
    triplets = torch.stack([torch.randint(size, (900,)) for size in (50, n_relations, 50)], 1)
    edges = KnowledgeGraph(triplets, 50, n_relations, 10).edges
    weight, table = torch.rand(edges.n_edges, 1), torch.randn(50, 1, 16)
    relations = torch.randn(2 * n_relations, 16, requires_grad=True)
    ops.aggregate_neighbors(edges, weight, table, relations).sum().backward()
    expected = torch.zeros_like(relations).index_add(0, edges.rel, weight * table[edges.col, 0])
    torch.testing.assert_close(relations.grad, expected, atol=1e-3, rtol=1e-4)


def test_averaged_weights_apply_only_within_the_block():
    weight = torch.nn.Parameter(torch.zeros(1))
    optimizer, mean = torch.optim.Adam([weight], 1.0), 0
    for step, share in enumerate([1, 3 / 4, 3 / 5, 1 / 2, 1 / 2], 1):
        weight.grad = -torch.ones(1)  # Adam then moves by its learning rate
        optimizer.step()
        update_average(optimizer, 0.5, step)
        mean += share * (step - mean)
    with use_averaged_weights(optimizer):
        assert weight.item() == pytest.approx(mean, rel=1e-4)
    assert weight.item() == pytest.approx(5, rel=1e-4)


@pytest.mark.parametrize("step_index", [0, 1])
def test_the_benchmarks_peer_is_the_same_model(planted, step_index):
    model, config, dataset, _ = build_untrained_model(planted)
    model.step_index = step_index
    batch, gradients = next(iter(build_training_loader(config, dataset))), []
    for loss in (
        lambda: sum(model.named_losses(batch).values()),
        lambda: PlainKGIL(model).compute_loss(batch[model.NEG_ITEM_ID]),
    ):
        torch.manual_seed(0)
        parameters = [*model.get_model_parameters()]
        gradients.append(torch.autograd.grad(loss(), parameters, materialize_grads=True))
    torch.testing.assert_close(*gradients, atol=1e-6, rtol=1e-3)
