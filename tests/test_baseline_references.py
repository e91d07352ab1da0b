"""Baselines against stock RecBole, and against dense float64 transcriptions of their equations."""

import pytest
import torch
from helpers import TRIPLETS, build_untrained_model, write_dataset
from recbole.data.interaction import Interaction
from stock import build_stock_model
from torch.nn.functional import leaky_relu, logsigmoid, normalize

from recbole_kgil.models.baselines import layers
from recbole_kgil.models.baselines.tables import TripleBatch

EXTRA_TRIPLETS = [("e0", "r1", "a0"), ("e2", "r2", "e3"), ("a1", "r2", "b"), ("e4", "r0", "a1")]


class DenseReference:
    """A model on a tiny data set, with its graphs as dense arrays and float64 parameters."""

    def __init__(self, tmp_path, name, **options):
        data = write_dataset(tmp_path, facts=TRIPLETS[:-1] + EXTRA_TRIPLETS) | {
            "topk": 3,
            "use_gpu": False,
        }
        self.model, self.config, self.dataset, splits = build_untrained_model(
            data, model=name, embedding_size=16, **options
        )
        with torch.no_grad():
            for parameter in self.model.parameters():
                parameter += 0.1 * torch.randn_like(parameter)
        self.p = {k: v.detach().double().requires_grad_() for k, v in self.model.named_parameters()}
        self.n_items, self.n_entities = splits.n_items, len(splits.training_knowledge.nodes.entity)
        self.x = torch.zeros(splits.n_users, self.n_items, dtype=torch.float64)
        self.x[tuple(splits.train.pairs.T)] = 1
        self.n_relations, self.triplets = (
            self.model.__dict__.get("n_relations"),
            splits.training_knowledge.nodes.triplets.tolist(),
        )
        user, item = torch.from_numpy(splits.train.pairs[5:25]).T
        self.batch = TripleBatch(user, item, item.roll(7))
        self.interaction = Interaction(
            dict(zip(("user_id", "item_id", "neg_item_id"), self.batch, strict=True))
        )

    def build_kg_tensor(self, triplets=None, size=None, values=None):
        """Return the indicator tensor (head, relation, tail), with inverse triplets."""
        size = size or self.n_entities
        kg_tensor = torch.zeros(size, 2 * self.n_relations, size, dtype=torch.float64)
        for n, (h, r, t) in enumerate(triplets or self.triplets):
            kg_tensor[h, r, t] = kg_tensor[t, r + self.n_relations, h] = (
                1 if values is None else values[n]
            )
        return kg_tensor

    def densify_edge_values(self, graph, values):
        """Return edge values as a 3-D tensor, or as a matrix if there are no relations."""
        index = [i for i in (graph.row, graph.rel, graph.col) if i is not None]
        shape = (graph.n_rows, *([graph.n_rels] if graph.rel is not None else []), graph.n_cols)
        return torch.zeros(shape, dtype=torch.float64).index_put(index, values[:, 0].double())

    def apply_linear(self, name, x):
        return x @ self.p[f"{name}.weight"].T + self.p.get(f"{name}.bias", 0)

    def apply_mlp(self, name, x, depth):
        for layer in range(depth):
            x = self.apply_linear(f"{name}.{2 * layer}", x.relu() if layer else x)
        return x

    def compute_bpr_loss(self, users, items):
        user, positive, negative = self.batch
        return -logsigmoid((users[user] * (items[positive] - items[negative])).sum(1)).mean()

    def assert_same_loss(self, actual, expected):
        """Assert that the loss and every gradient are equal."""
        assert actual.item() == pytest.approx(expected.item(), rel=1e-4)
        self.model.zero_grad()
        actual.backward()
        gradients = torch.autograd.grad(
            expected, [*self.p.values()], allow_unused=True, retain_graph=True
        )
        for (name, parameter), gradient in zip(
            self.model.named_parameters(), gradients, strict=True
        ):
            assert (parameter.grad is None) == (gradient is None), name
            if gradient is not None:
                torch.testing.assert_close(parameter.grad.double(), gradient, rtol=1e-3, atol=2e-5)


def compute_masked_softmax(logits, present):
    """Return the softmax over all axes but the first, among the `present` entries."""
    odds = logits.exp() * present
    return odds / odds.sum([*range(1, odds.dim())], keepdim=True).clamp(min=1e-30)


def compute_mean_weights(present):
    return present / present.sum([*range(1, present.dim())], keepdim=True).clamp(min=1)


def aggregate_messages(weights, relations, entities):
    return torch.einsum("hrt,rd,td->hd", weights, relations, entities)


NO_DROPOUT = {"node_dropout_rate": 0, "mess_dropout_rate": 0}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("LightGCN", {"n_layers": 3}),
        ("KGIN", NO_DROPOUT | {"kg_reverse_r": False}),
        ("KGIN", NO_DROPOUT | {"ind": "distance", "sim_regularity": 0.1}),
        ("MCCLK", NO_DROPOUT | {"k": 3}),
        ("MCCLK", NO_DROPOUT | {"k": 2, "item_agg_layer": 2}),
        ("MCCLK", NO_DROPOUT | {"k": 3, "build_graph_separately": False}),
        ("MCCLK", NO_DROPOUT | {"k": 2, "loss_type": "BCE", "temperature": 0.3}),
        ("RippleNet", {"use_hops": False, "n_memory": 5, "kg_weight": 0.5}),
        ("MKR", {"activation": "sigmoid", "low_layers_num": 2, "high_layers_num": 2}),
    ],
    ids=str,
)
def test_outputs_and_gradients_are_stock_recboles(tmp_path, name, options):
    case = DenseReference(tmp_path, name, reg_weight=0.1, **options)
    ours, stock = case.model, build_stock_model(case.model, case.config, case.dataset)
    batch = case.interaction
    batch["label"] = (torch.arange(len(batch)) % 2).float()
    method = "calculate_rs_loss" if name == "MKR" else "calculate_loss"
    losses = [getattr(model, method)(batch).sum() for model in (ours, stock)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    for key, parameter in stock.named_parameters():
        torch.testing.assert_close(
            ours.get_parameter(key).grad, parameter.grad, rtol=1e-3, atol=1e-5
        )
    scores = ours.eval().full_sort_predict(batch).view(len(batch), -1)
    scores = scores.gather(1, batch["item_id"][:, None])[:, 0]
    if options.get("loss_type") == "BCE":
        scores = scores.sigmoid()
    torch.testing.assert_close(scores, stock.eval().predict(batch), rtol=1e-4, atol=1e-5)


def test_cke_with_reg_weights_has_recboles_losses(tmp_path, monkeypatch):
    case = DenseReference(tmp_path, "CKE", reg_weights=[0.3, 0.2], kg_embedding_size=8)
    triplets = next(layers.sample_triplet_batches(case.model.edges, 1, 20))
    monkeypatch.setattr(layers, "sample_triplet_batches", lambda *_: iter([triplets]))
    for field, key in {"head_id": "head", "relation_id": "relation", "tail_id": "tail"}.items():
        case.interaction[field] = triplets[key]
    case.interaction["neg_tail_id"] = triplets["other"]
    expected = build_stock_model(case.model, case.config, case.dataset).calculate_loss(
        case.interaction
    )
    assert case.model.calculate_loss(case.interaction).item() == pytest.approx(sum(expected).item())


def test_ripplenet_hops_continue_from_the_previous_tails(tmp_path):
    case = DenseReference(tmp_path, "RippleNet", n_hop=3)
    edges = {(h, t) for h, _, t in case.triplets}
    for user in range(1, len(case.x)):
        reached = set(case.x[user].nonzero()[:, 0].tolist())
        for memories in case.model.memories:
            heads, _, tails = memories[user].tolist()
            assert set(heads) <= reached
            assert all(
                pair in edges or pair[::-1] in edges for pair in zip(heads, tails, strict=True)
            )
            reached = set(tails)
    assert not case.model.memories[0].equal(case.model.memories[1])


def test_kgnnls_propagates_each_users_other_labels(tmp_path):
    case = DenseReference(tmp_path, "KGNNLS")
    model, linked = case.model, case.build_kg_tensor().sum(1)[:, : case.n_items].sign()
    users, items = torch.cartesian_prod(torch.arange(1, 5), torch.arange(1, case.n_items)).T
    predicted = []
    for user, item in zip(users, items, strict=True):
        others = torch.arange(case.n_items) != item
        labels = compute_mean_weights(linked * others) @ case.x[user]
        labels[: case.n_items] = case.x[user] * others
        relations = case.p["relation_embedding.weight"][model.adj_relation[item]]
        weights = (relations * case.p["user_embedding.weight"][user]).mean(1).softmax(0)
        predicted.append(0.001 + 0.998 * weights @ labels[model.adj_entity[item]])
    target = case.x[users, items]
    expected = torch.nn.functional.binary_cross_entropy(torch.stack(predicted), target)
    case.assert_same_loss(model.calculate_ls_loss(users, items, target.float()), expected)
    assert model.relation_embedding.weight.grad.norm() > 1e-5


@pytest.mark.parametrize("aggregator", ["bi", "gcn", "graphsage"])
def test_kgat_matches_its_equations(tmp_path, aggregator):
    options = {"layers": [16, 7], "kg_embedding_size": 16, "mess_dropout": 0}
    case = DenseReference(tmp_path, "KGAT", aggregator_type=aggregator, **options)
    model, (nodes, relations, w) = (
        case.model,
        (case.p[k] for k in ("nodes", "relations", "projections")),
    )
    positives = [
        (case.n_entities + u, case.n_relations - 1, i) for u, i in case.x.nonzero().tolist()
    ]
    kg_tensor, projected = (
        case.build_kg_tensor(case.triplets + positives, len(nodes)),
        torch.einsum("nd,rdk->nrk", nodes, w),
    )
    logits = torch.einsum("trk,hrk->hrt", projected, (projected + relations).tanh())
    attention, outputs, own = (
        compute_masked_softmax(logits, kg_tensor).sum(1).detach(),
        [nodes],
        nodes,
    )
    for layer in "aggregator_layers.0", "aggregator_layers.1":
        neighborhood = attention @ own
        inputs = {
            "bi": {"W1": own + neighborhood, "W2": own * neighborhood},
            "gcn": {"W": own + neighborhood},
            "graphsage": {"W": torch.cat([own, neighborhood], 1)},
        }[aggregator]
        own = sum(leaky_relu(case.apply_linear(f"{layer}.{key}", x)) for key, x in inputs.items())
        outputs.append(normalize(own))
    final = torch.cat(outputs, 1)
    model.update_attentive_A()
    case.assert_same_loss(
        model.named_losses(case.interaction)["ranking"],
        case.compute_bpr_loss(final[case.n_entities :], final),
    )

    batch = next(layers.sample_triplet_batches(model.edges, 1, 200))
    h, r, t, other = (batch[key].long() for key in ("head", "relation", "tail", "other"))
    assert kg_tensor[h, r, t].all() and (h >= case.n_entities).any()
    distances = [
        (projected[h, r] + relations[r] - projected[end, r]).square().sum(1) for end in (t, other)
    ]
    case.assert_same_loss(
        model.compute_kg_losses(batch)["kg"], -logsigmoid(distances[1] - distances[0]).mean()
    )


def test_kgcl_matches_its_equations(tmp_path):
    case = DenseReference(tmp_path, "KGCL", n_layers=2, inter_drop_rate=0.4)
    model, p, n = case.model, case.p, case.n_items

    def encode_items(kg_tensor):
        joined = (p["entities"] @ p["of_entity"])[None] + (p["entities"][:n] @ p["of_item"])[
            :, None
        ]
        logits = leaky_relu(torch.einsum("rd,htd->hrt", p["relations"], joined), 0.2)
        return p["entities"][:n] + compute_masked_softmax(logits, kg_tensor).sum(1) @ p["entities"]

    def encode_view(kg_tensor, x):
        a = x / torch.outer(x.sum(1), x.sum(0)).clamp(min=1).sqrt()
        users, items = p["users"], encode_items(kg_tensor)
        return (users + a @ items + a @ a.T @ users) / 3, (
            items + a.T @ users + a.T @ a @ items
        ) / 3

    parts = model.named_losses(case.interaction)
    kg_tensors = [case.densify_edge_values(model.kg.item_edges, kept) for kept, _ in model.views]
    graphs = [
        case.densify_edge_values(model.graph.by_user, weight).sign() for _, weight in model.views
    ]
    assert (
        0 < graphs[0].sum() < case.x.sum()
        and 0 < kg_tensors[0].sum() < case.build_kg_tensor()[:n].sum()
    )
    contrast = 0
    for first, second, ids in zip(
        *map(encode_view, kg_tensors, graphs), case.batch[:2], strict=True
    ):
        logits = normalize(first[ids]) @ normalize(second).T / 0.2
        contrast = contrast + torch.nn.functional.cross_entropy(logits, ids)
    expected = (
        case.compute_bpr_loss(*encode_view(case.build_kg_tensor()[:n], case.x)) + 0.1 * contrast
    )
    case.assert_same_loss(parts["ranking"] + parts["contrast"], expected)

    stability = torch.cosine_similarity(*map(encode_items, kg_tensors)).exp()
    scaled = ((stability - stability.min()) / (stability.max() - stability.min())).clamp(min=0.3)
    rates = model.compute_keep_rates(*(kept for kept, _ in model.views))
    torch.testing.assert_close(
        rates, (0.6 * scaled / scaled.mean()).clamp(max=1).float(), atol=1e-4, rtol=0
    )


def test_kgrec_matches_its_equations(tmp_path, monkeypatch):
    case = DenseReference(
        tmp_path, "KGRec", mess_dropout_rate=0, node_dropout_rate=0.2, mae_size=3, ssl_weight=1
    )
    model, p, n, draw = case.model, case.p, case.n_items, case.model.sample_masks()
    assert 3 <= draw.masked.sum() <= 6 and not (draw.masked * draw.triplets).any()
    assert draw.view_pairs.sum() == draw.pairs.sum() // 2
    monkeypatch.setattr(model, "sample_masks", lambda: draw)
    monkeypatch.setattr(torch, "randperm", lambda size, device: torch.arange(size).roll(1))
    seen, masked, view = (
        case.densify_edge_values(model.edges, v)
        for v in (draw.triplets, draw.masked, draw.view_triplets)
    )
    pairs, view_pairs = (
        case.densify_edge_values(model.graph.by_user, v) * compute_mean_weights(case.x)
        for v in (draw.pairs, draw.view_pairs)
    )

    users, entities, layer = p["users"], p["entities"], p["entities"]
    view_users, view_entities, view_items = p["users"], layer, layer[:n]
    positives = known = layer[:n]
    for _ in range(2):
        keys, heads = layer @ p["query"], []
        for half in slice(0, 8), slice(8, 16):
            logits = torch.einsum(
                "hd,rd,td->hrt", keys[:, half], p["relations"][:, half], keys[:, half]
            )
            heads.append(
                aggregate_messages(
                    compute_masked_softmax(logits / 8**0.5, seen),
                    p["relations"][:, half],
                    layer[:, half],
                )
            )
        users, layer = users + normalize(pairs @ layer[:n]), normalize(torch.cat(heads, 1))
        entities = entities + layer
        view_users, view_items = (
            normalize(view_pairs @ view_items),
            normalize(view_pairs.T @ view_users),
        )
        view_entities = normalize(
            aggregate_messages(compute_mean_weights(view), p["relations"], view_entities)
        )
        positives, known = positives + view_items, known + view_entities[:n]
    fit = torch.einsum("hd,rd,td->hrt", entities, p["relations"], entities)[masked > 0]
    a, b = (
        normalize(case.apply_mlp(f"heads.{k}", v[1:], 2)) for k, v in enumerate((positives, known))
    )
    own, first, second = (
        (x * y).sum(1).exp() for x, y in ((a, b), (a, b.roll(1, 0)), (a.roll(1, 0), b))
    )
    expected = (
        case.compute_bpr_loss(users, entities)
        - 0.1 * logsigmoid(fit).mean()
        - (own / (own + first + second)).log().mean()
    )
    parts = model.named_losses(case.interaction)
    case.assert_same_loss(parts["ranking"] + parts["reconstruction"] + parts["contrast"], expected)


def test_ckan_matches_its_equations(tmp_path):
    case = DenseReference(tmp_path, "CKAN", set_size=5)
    model, p, kg_tensor = case.model, case.p, case.build_kg_tensor()
    groups, starts = (
        model.edges.relation_groups[0],
        [case.x, case.x.T @ case.x + torch.eye(case.n_items)],
    )
    sides = [
        [compute_mean_weights(case.x) @ p["entities"][: case.n_items]],
        [p["entities"][: case.n_items]],
    ]
    for parts, sets, reached in zip(sides, model.sets, starts, strict=True):
        for tails, group in sets:
            h, r, t = groups.row[group], groups.col[group], tails.col
            assert (
                kg_tensor[h, r, t].all() and reached[tails.row, h].all() and tails.degree.max() == 5
            )
            logits = case.apply_mlp(
                "attention", torch.cat([p["entities"][h], p["relations"][r]], 1), 3
            ).sigmoid()
            owns = tails.row == torch.arange(tails.n_rows)[:, None]
            parts.append(compute_masked_softmax(logits.T, owns) @ p["entities"][t])
            reached = case.densify_edge_values(tails, torch.ones(len(t), 1))
    scores = (torch.cat(sides[0], 1) @ torch.cat(sides[1], 1).T).sigmoid()
    user, positive, negative = case.batch
    expected = -(scores[user, positive].log() + (1 - scores[user, negative]).log()).mean() / 2
    case.assert_same_loss(model.named_losses(case.interaction)["ranking"], expected)


def test_krdn_matches_its_equations(tmp_path):
    case = DenseReference(tmp_path, "KRDN", gamma=0.002, margin=0.1, n_negatives=9)
    model, p, n, x = case.model, case.p, case.n_items, case.x
    is_item = torch.arange(case.n_entities) < n
    crosses, pruned = (is_item[:, None] != is_item)[:, None], []

    def compute_loss(kept):
        kg_tensor = case.build_kg_tensor(values=kept[:, 0])
        across, within = (
            compute_mean_weights(kg_tensor * crosses),
            compute_mean_weights(kg_tensor * ~crosses),
        )
        relation = (compute_mean_weights(kg_tensor).sum(2) @ p["relations"])[:n]
        u, c, e, i = layer = [p[key] for key in ("users", "cf_users", "entities", "cf_items")]
        for hop in range(2):
            following = normalize(compute_mean_weights(x.T) @ c)
            for _ in range(2):
                a, b = (
                    compute_masked_softmax(s.sigmoid(), x)
                    for s in (u @ (e[:n] * relation).T, c @ i.T)
                )
                agreed = (a.sigmoid() - b.sigmoid()).abs() < 0.002
                u, c = normalize((a * agreed) @ e[:n]), normalize((b * agreed) @ i)
            product = case.apply_linear(
                f"across.{hop}", aggregate_messages(across, p["relations"], e)
            )
            total = case.apply_linear(
                f"within.{hop}", within.sum(1) @ e + within.sum(2) @ p["relations"]
            )
            e, i = normalize(leaky_relu(product) + leaky_relu(total)), following
            layer = [old + new for old, new in zip(layer, (u, c, e, i), strict=True)]
        pruned.append((~agreed).sum())
        (user, positive, negative), value = case.batch, 0
        for users, items in (layer[0], layer[2]), (layer[1], layer[3]):
            cosines = normalize(users) @ normalize(items).T
            excess = (cosines[user][:, negative[:9]] - 0.1).relu()
            value = value + agreed[user, positive] * (1 - cosines[user, positive])
            value = value + excess.sum(1) / (excess > 0).sum(1).clamp(min=1)
        return value.mean()

    noise, pairs = torch.rand_like(model.keep_logits), torch.ones(int(x.sum()), 1)
    probability = p["keep_logits"].sigmoid()
    first, second = (1 - noise < probability).float(), (noise < probability).float()
    case.assert_same_loss(
        model.compute_ranking_loss(model.propagate_views(first, pairs), case.batch),
        compute_loss(first),
    )
    assert 0 < pruned[0] < x.sum()
    disarm = (
        (compute_loss(first) - compute_loss(second))
        / 2
        * (first - second)
        * probability.maximum(1 - probability)
    )
    torch.testing.assert_close(
        model.estimate_keep_gradient(noise, pairs, case.batch), disarm.float(), rtol=1e-2, atol=1e-6
    )


@pytest.mark.parametrize("variant", [{}, {"path_nodes": "learned", "gate": "relu"}], ids=str)
def test_mcrec_matches_its_equations(tmp_path, variant):
    case = DenseReference(tmp_path, "MCRec", n_paths=20, n_meta_paths=2, dropout_prob=0, **variant)
    nodes, users_from, kg_tensor = (
        case.p["nodes"],
        case.n_entities,
        case.build_kg_tensor()[: case.n_items],
    )
    common = kg_tensor.sum((0, 2)).argsort(descending=True, stable=True)[:2]
    middles = [(case.x.T, users_from), *((kg_tensor[:, r], 0) for r in common)]

    def compute_context(user, item, kind, links, offset):
        encoded = [nodes.new_zeros(16)]
        for middle in links[item].nonzero()[:, 0].tolist():
            firsts = [
                j for j in range(case.n_items) if case.x[user, j] and links[j, middle] and j != item
            ]
            if firsts and middle + offset != user + users_from:
                path = [user + users_from, firsts[0], middle + offset, item]
                if variant:
                    windows = [nodes[path[k : k + 2]].flatten() for k in range(3)]
                    encoded += [
                        case.apply_linear("convolution", window).relu() for window in windows
                    ]
                else:
                    frozen = case.model.path_nodes[path].double().flatten()
                    assert frozen.any()
                    encoded.append(case.apply_linear(f"convolutions.{kind}", frozen).relu())
        return torch.stack(encoded).amax(0)

    def score_pair(user, item):
        u, i = nodes[user + users_from], nodes[item]
        contexts = torch.stack(
            [compute_context(user, item, k, *middle) for k, middle in enumerate(middles)]
        )
        hidden = (
            case.apply_linear("of_pair", torch.cat([u, i]))
            + case.apply_linear("of_context", contexts)
        ).relu()
        c = case.apply_linear("path_score", hidden)[:, 0].softmax(0) @ contexts
        gates = [
            case.apply_linear(f"{k}_gate", torch.cat([e, c])).relu()
            for k, e in (("user", u), ("item", i))
        ]
        if not variant:
            gates = [16 * gate.softmax(0) for gate in gates]
        u, i = gates[0] * u, gates[1] * i
        return case.apply_mlp("network", torch.cat([u, c, i]), 3)

    triples = torch.stack(case.batch, 1).tolist()
    expected = (
        -sum(logsigmoid(score_pair(u, i)) + logsigmoid(-score_pair(u, j)) for u, i, j in triples)
        / 40
    )
    case.assert_same_loss(case.model.named_losses(case.interaction)["ranking"], expected[0])


def test_fm_is_the_sum_of_all_pairwise_products(tmp_path):
    case = DenseReference(tmp_path, "FM")
    factors, has = case.p["features.factors"], case.build_kg_tensor()[: case.n_items].sum(1).sign()
    values = torch.eye(*has.shape) + has / has.sum(1, keepdim=True).clamp(min=1).sqrt()
    among = torch.einsum("ia,ab,ib->i", values, (factors @ factors.T).triu(1), values)
    expected = (
        case.p["users"] @ (values @ factors).T + among + values @ case.p["features.linear"][:, 0]
    )
    scores = case.model.full_sort_predict(Interaction({"user_id": torch.arange(len(case.x))}))
    torch.testing.assert_close(scores, expected.flatten().float())


@pytest.mark.filterwarnings("ignore:torch.sparse.SparseTensor")
@pytest.mark.parametrize("kind", ["ED", "ND", "RW"])
def test_sgl_equals_recboles_on_the_same_views(tmp_path, kind):
    dense = DenseReference(tmp_path, "SGL", type=kind, drop_ratio=0.3, reg_weight=0)
    model, stock = dense.model.train(), build_stock_model(dense.model, dense.config, dense.dataset)

    def build_matrix(weights):
        kept = dense.densify_edge_values(model.graph.by_user, (weights[0] > 0).float()).float()
        both = torch.block_diag(kept, kept.T).roll(kept.shape[0], 1)
        norm = both.sum(1).clamp(min=1).rsqrt()
        return (norm[:, None] * both * norm).to_sparse()

    stock.sub_graph1, stock.sub_graph2 = ([*map(build_matrix, view)] for view in model.views)
    expected = stock.calculate_loss(dense.interaction) / len(dense.batch.user)
    assert model.calculate_loss(dense.interaction).item() == pytest.approx(expected.item(), 1e-4)
    kept = [(layer[0] > 0).flatten() for layer in model.views[0]]
    assert 0.2 < kept[0].float().mean() < 0.8 and kept[0].equal(kept[1]) == (kind != "RW")
