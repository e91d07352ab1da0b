"""The paper's equations, one node at a time, in float64. It shares no code with the product."""

from functools import cache

import torch
from torch.nn.functional import elu, leaky_relu, logsigmoid


def compute_cosine(a, b):
    return a @ b / (a.norm() * b.norm())


class Equations:
    def __init__(self, model, splits):
        self.o, self.n_items = model.options, splits.n_items
        self.p = {k: v.detach().double().requires_grad_() for k, v in model.named_parameters()}
        self.triplets, self.pairs = (
            splits.training_knowledge.nodes.triplets.tolist(),
            splits.train.pairs.tolist(),
        )
        self.n_envs = self.o.n_envs if self.o.use_kg else 1
        self.relevance = model.triplet_relevance.tolist() if self.o.has_relevance else None
        self.neighbours = {}
        for n, (h, r, t) in enumerate(self.triplets):
            self.neighbours.setdefault(h, []).append((r, t, n))
            self.neighbours.setdefault(t, []).append((r + model.n_relations, h, n))
        self.items_of = [[i for v, i in self.pairs if v == u] for u in range(splits.n_users)]
        self.users_of = [[u for u, j in self.pairs if j == i] for i in range(self.n_items)]
        self.compute_alpha, self.compute_beta, self.compute_trust = map(
            cache, (self.compute_alpha, self.compute_beta, self.compute_trust)
        )

    def compute_omega(self):  # eq. 1
        if not (self.o.use_generators and self.o.has_environments):
            return torch.zeros(len(self.triplets), self.n_envs, dtype=torch.float64)
        e, rel = self.p["entities"].detach(), self.p["relations"].detach()
        g = {k.split(".")[1]: v for k, v in self.p.items() if k.startswith("generators.")}
        if self.o.generators == "balanced":
            return self.compute_balanced_logits(e, rel, g["first"], g["second"])

        def phi(m, h, r, t):
            w = g["projection"][m, r]
            joined = torch.cat([w @ e[h], rel[r], w @ e[t]])
            hidden = (joined @ torch.cat(list(g["first"][:, m])) + g["first_bias"][m]).relu()
            return hidden @ g["second"][m] + g["second_bias"][m]

        envs = range(self.n_envs)
        return torch.stack(
            [torch.stack([phi(m, *triplet) for m in envs]) for triplet in self.triplets]
        )

    def list_same_relation(self, n):
        return [k for k, triplet in enumerate(self.triplets) if triplet[1] == self.triplets[n][1]]

    def compute_balanced_logits(self, e, rel, first, second):
        def phi(h, r, t):
            joined = torch.cat([x / x.norm() for x in (e[h], rel[r], e[t])])
            return ((joined @ torch.cat(list(first))).tanh().view_as(second) * second).sum(1)

        raw, rows = torch.stack([phi(*triplet) for triplet in self.triplets]), []
        for n, own in enumerate(raw):
            peers = raw[self.list_same_relation(n)]
            bounded = ((own - peers.mean(0)) / (peers.var(0, correction=0) + 1e-6).sqrt()).tanh()
            rows.append(bounded - bounded.mean())
        smooth, logits = torch.stack(rows), []
        for n, own in enumerate(smooth):
            peers = smooth[self.list_same_relation(n)]
            rank = (2 * (peers < own).sum(0) + 1) / len(peers) - 1
            logits.append(1.5 * (rank + own - own.detach()))
        return torch.stack(logits)

    def compute_masks(self, omega, delta):  # eq. 2
        kept = torch.sigmoid((delta.log() - (1 - delta).log() + omega) / self.o.mask_temperature)
        if self.o.generators == "paper":
            return kept
        return 2 * kept if self.n_envs > 1 else torch.ones(len(self.triplets), 1)

    def compute_trust(self, n):
        if not self.o.use_relation_trust:
            return 1
        margins = [2 * self.relevance[k] - 1 for k in self.list_same_relation(n)]
        return min(max(4 * sum(margins) / len(margins), 0.1), 1) ** 2

    def compute_alpha(self, h):  # eq. 3 to 5
        edges, p = self.neighbours[h], self.p
        if not self.o.use_kg_attention:
            return [1 / len(edges)] * len(edges)
        if self.o.kg_attention == "relevance":
            odds = [self.relevance[n] ** 4 / len(self.neighbours[t]) ** 0.5 for _, t, n in edges]
            return [each / sum(odds) for each in odds]
        e, rel = p["entities"], p["relations"]
        relations = sorted({r for r, _, _ in edges})
        g = [(e[h] @ p["kg_attention.query"]) @ (rel[r] @ p["kg_attention.key"]) for r in relations]
        g = dict(zip(relations, (torch.stack(g) / e.shape[1] ** 0.5).softmax(0), strict=True))
        logits = [
            torch.cat([e[h], g[r] * rel[r]]) @ torch.cat([e[t], g[r] * rel[r]]) for r, t, _ in edges
        ]
        return torch.stack(logits).softmax(0)

    def compute_kg_layer(self, e, mask):  # eq. 6
        rows = []
        for h in range(len(e)):
            total, edges = torch.zeros_like(e[0]), self.neighbours.get(h, [])
            for (r, t, n), alpha in zip(edges, self.compute_alpha(h) if edges else [], strict=True):
                total = (
                    total + mask[n] * alpha * self.compute_trust(n) * self.p["relations"][r] * e[t]
                )
            rows.append(total / max(len(edges), 1) if self.o.normalization == "paper" else total)
        return torch.stack(rows)

    def compute_beta(self, u):  # eq. 10
        items, p = self.items_of[u], self.p
        if not self.o.use_interaction_attention:
            return [1 / len(items)] * len(items)
        w = torch.cat([p["interaction_attention.item"], p["interaction_attention.user"]])[:, 0]
        logits = [leaky_relu(w @ torch.cat([p["entities"][i], p["users"][u]]), 0.2) for i in items]
        return torch.stack(logits).softmax(0)

    def compute_interaction_layer(self, users, items):  # eq. 11
        paper = self.o.normalization == "paper"
        to_users, to_items = torch.zeros_like(users), torch.zeros_like(items)
        for u, own in enumerate(self.items_of):
            for i, beta in zip(own, self.compute_beta(u) if own else [], strict=True):
                du, di = len(own), len(self.users_of[i])
                to_users[u] += beta * items[i] * (1 / du if paper else du / (du * di) ** 0.5)
                to_items[i] += users[u] * (1 / di if paper else 1 / (du * di) ** 0.5)
        return to_users, to_items

    def encode_environment(self, mask):  # eq. 7 and 12
        e, users = self.p["entities"], self.p["users"]
        z = items = e[: self.n_items]
        h_users, h_items = users * self.o.sum_layer_zero, items * self.o.sum_layer_zero
        for _ in range(self.o.n_layers):
            users, items = self.compute_interaction_layer(users, items)
            if self.o.use_kg:
                e = self.compute_kg_layer(e, mask)
                z, items = z + e[: self.n_items], items + self.o.kg_weight * e[: self.n_items]
            h_users, h_items = h_users + users, h_items + items
        for _ in range(self.o.extra_kg_layers if self.o.use_kg else 0):
            e = self.compute_kg_layer(e, mask)
            z, h_items = z + e[: self.n_items], h_items + self.o.kg_weight * e[: self.n_items]
        return h_users, h_items, z

    def encode_environments(self, omega, delta):
        if not self.o.use_kg:
            return [self.encode_environment(None)]
        return [self.encode_environment(mask) for mask in self.compute_masks(omega, delta).T]

    def compute_contrast(self, head, own, following):  # eq. 8 and 9, or 13
        w1, b1, w2, b2 = (self.p[f"{head}.head.{n}.{k}"] for n in "02" for k in ("weight", "bias"))
        own, following = (elu(x @ w1.T + b1) @ w2.T + b2 for x in (own, following))
        tau, terms = self.o.inv_temperature, []
        for i, z in enumerate(own):
            others = torch.cat([own[:i], own[i + 1 :]])
            denominator = (others @ z / others.norm(dim=1) / z.norm() / tau).exp().sum()
            terms.append(-((compute_cosine(z, following[i]) / tau).exp() / denominator).log())
        return torch.stack(terms).mean()

    def compute_invariance(self, envs):
        users = [u for u, own in enumerate(self.items_of) if own]
        items = [i for i, own in enumerate(self.users_of) if own]
        known = [z[items] for _, _, z in envs]
        nodes = [torch.cat([hu[users], hi[items]]) for hu, hi, _ in envs]
        pairs = [(m, (m + 1) % len(envs)) for m in range(len(envs))]
        return [
            torch.stack([self.compute_contrast(head, views[m], views[n]) for m, n in pairs])
            for head, views in (("kg_invariance", known), ("interaction_invariance", nodes))
        ]

    def compute_ranking(self, hu, hi, users, items, negatives):
        if self.o.loss == "bpr":  # eq. 14
            triples = zip(users, items, negatives, strict=True)
            return -sum(logsigmoid(hu[u] @ hi[i] - hu[u] @ hi[j]) for u, i, j in triples)
        total, weights, tau = 0, [len(self.items_of[u]) ** -0.5 for u in users], self.o.temperature
        for u, i, weight in zip(users, items, weights, strict=True):
            denominator = sum((compute_cosine(hu[u], hi[j]) / tau).exp() for j in negatives)
            total = total + weight * (denominator.log() - compute_cosine(hu[u], hi[i]) / tau)
        return total / sum(weights)

    @staticmethod
    def compute_variance(values):
        return ((values - values.mean()) ** 2).mean()

    @staticmethod
    def average_environments(envs):
        return [sum(env[side] for env in envs) / len(envs) for side in (0, 1)]

    def compute_losses(self, delta, *batch):  # eq. 15
        envs = self.encode_environments(
            self.compute_omega().detach() if self.o.use_kg else None, delta
        )
        parts = {
            "ranking": sum(self.compute_ranking(hu, hi, *batch) for hu, hi, _ in envs) / len(envs)
        }
        if self.o.rank_on == "mean":
            parts["ranking"] = self.compute_ranking(*self.average_environments(envs), *batch)
        if self.o.has_environments:
            on_kg, on_interactions = self.compute_invariance(envs)
            parts["kg_invariance"] = self.o.inv_weight * on_kg.mean()
            parts["interaction_invariance"] = self.o.inv_weight * on_interactions.mean()
            parts["variance"] = self.o.var_weight * self.compute_variance(on_kg + on_interactions)
        return parts

    def compute_generator_objective(self, delta):  # eq. 16
        return self.compute_variance(
            sum(self.compute_invariance(self.encode_environments(self.compute_omega(), delta)))
        )

    def compute_scores(self):  # section 3.3.3
        envs = self.encode_environments(
            self.compute_omega() if self.o.use_kg else None, torch.tensor(0.5)
        )
        users, items = self.average_environments(envs)
        if self.o.loss == "bpr":
            return users @ items.T
        degree = torch.tensor([len(own) or 0.1 for own in self.users_of], dtype=torch.float64)
        cosines = users @ items.T / torch.outer(users.norm(dim=1), items.norm(dim=1))
        return cosines / self.o.temperature + self.o.popularity * degree.log()
