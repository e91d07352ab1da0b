"""KGIL's ablations under noise and under a shift in popularity, on a sample of validation users.

A row is VARIANT or VARIANT/NOISE. Each prints its recall, and its recall on flattened targets, of
which each item has one. That is given with the selected `popularity`, and with `popularity=0`,
which is the plain penalty on popular items. Takes any option of `recbole-kgil`.
"""

import json
import sys
from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from accuracy import list_seeds, summarize_metrics

import recbole_kgil
from recbole_kgil import ops
from recbole_kgil.cli.parsing import CommandParser
from recbole_kgil.datasets.loading import load_data
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.experiments.study.perturbations import Perturbation, apply_perturbation
from recbole_kgil.graph import Adjacency
from recbole_kgil.recbole.config import KGILConfig
from recbole_kgil.registry import resolve_options
from recbole_kgil.runs.fitting import fit_model

MAX_USERS = 12_000
VARIANTS = {
    "default": {},
    "random-masks": {"use_generators": False},
    "no-masks": {"n_envs": 1},
    "uniform-kg-attention": {"use_kg_attention": False},
    "uniform-interaction-attention": {"use_interaction_attention": False},
    "periods": {"model": "PeriodKGIL", "rank_on": "each"},
}
NOISE = {
    "": None,
    "tails": Perturbation("tails", 0.2),
    "interactions": Perturbation("interactions", 0.2),
    "triplets": Perturbation("triplets", 1.0),
}


class PeriodKGIL(recbole_kgil.KGIL):
    """Environment m ranks the pairs of the m-th period, and their losses' variance is penalized."""

    @cached_property
    def periods(self):
        graph, count = self.graph, self.options.n_envs  # the pairs are in the order of time
        shape = graph.by_user.n_rows, graph.by_user.n_cols
        parts = zip(graph.users.chunk(count), graph.items.chunk(count), strict=True)
        return [Adjacency.from_edges(users, items, shape) for users, items in parts]

    def compute_ranking_loss(self, users, items, batch):
        if items.shape[1] == 1:  # a step between invariance losses
            return super().compute_ranking_loss(users, items, batch)
        sets, scale = self.recipe.build_negative_sets(batch[2]), 1 / float(self.recipe.temperature)
        weight, losses = self.graph.user_degree.clamp(min=1).rsqrt(), []
        for env, pairs in enumerate(self.periods):
            tables = (table[:, env, None].contiguous() for table in (users, items))
            share = weight / (weight * pairs.degree).sum()
            losses.append(ops.compute_sampled_softmax(pairs, share, *tables, sets, scale))
        return torch.cat(losses)

    def combine_losses(self, ranking, *invariances):
        variance = self.options.var_weight * ranking.var(correction=0)
        return super().combine_losses(ranking, *invariances) | {"period_variance": variance}


def flatten_targets(splits):
    """Return `splits` with one random validation pair for each item."""
    order = np.random.default_rng(0).permutation(len(splits.valid))
    rows = order[np.unique(splits.valid.item[order], return_index=True)[1]]
    return replace(splits, valid=splits.valid[np.sort(rows)])


def measure_row(options, splits, noise):
    splits = apply_perturbation(splits, noise, options.seed)
    splits, config = replace(splits, test=splits.test[:0]), KGILConfig(options)
    scorer = fit_model(config, splits).test_scorer
    ranker = replace(scorer.ranker, popularity=0.0, trend=0.0).rebuild_bias(scorer.log, 0.0)

    def compute_recall(targets, scorer):
        valid = Holdout(config, targets, "valid").sample_users(MAX_USERS)
        return valid.evaluate_scorer(scorer)[options.selection_metric]

    return {
        "recall": compute_recall(splits, scorer),
        "flattened": compute_recall(flatten_targets(splits), scorer),
        "penalized": compute_recall(flatten_targets(splits), replace(scorer, ranker=ranker)),
    }


def main():
    parser = CommandParser("", __doc__)
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--rows", nargs="+", default=["default", "random-masks", "no-masks"])
    args, given = parser.parse_with_options(sys.argv[1:])
    recbole_kgil.register(PeriodKGIL)
    settings = {"model": "KGIL", "show_progress": False} | given
    seeds = list_seeds(args.seeds)
    splits = {s: load_data(resolve_options((), settings | {"seed": s})).splits for s in seeds}
    for row in args.rows:
        variant, _, noise = row.partition("/")
        runs = []
        for seed in seeds:
            options = resolve_options((), settings | VARIANTS[variant] | {"seed": seed})
            runs.append(measure_row(options, splits[seed], NOISE[noise]))
        print(json.dumps({"row": row} | summarize_metrics(runs), ensure_ascii=False), flush=True)


if __name__ == "__main__":
    main()
