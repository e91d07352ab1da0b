"""KGILPlus's training algorithm.

1. Train KGIL's embedding, on a sample of users if the log is large, and select its
   hyperparameters on validation.
2. Choose the components that apply to the data (`select_components`).
3. Cut hold-out folds from the training split. On each, fit a proxy embedding and the components,
   since the real embedding has seen every held-out event (`fit_fold_pipeline`).
4. Fit a reranker on the folds' candidates, for each kind of request (`fit_heads`).
5. Fit the components on the whole training split (`fit_pipeline`).
6. Select on validation how much the reranker counts beside the real embedding, which is better
   than its proxies (`select_reranker_weight`).
"""

import logging
from dataclasses import replace
from typing import Any

import numpy as np
from numpy import ndarray

from recbole_kgil.errors import OptionError, suggest_name
from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.models.kgilplus import sample_embedding_users
from recbole_kgil.models.scorers import build_model_scorer
from recbole_kgil.options.kgilplus import KGILPlusOptions
from recbole_kgil.options.resolve import validate_options
from recbole_kgil.options.types import Options
from recbole_kgil.recbole.dataset import KGDataset
from recbole_kgil.resources import release_freed_pages
from recbole_kgil.scoring.channels import CHANNELS
from recbole_kgil.scoring.component import Settings
from recbole_kgil.scoring.dense import select_top_entries
from recbole_kgil.scoring.log import InteractionLog
from recbole_kgil.scoring.parallel import map_blocks
from recbole_kgil.scoring.pipeline import (
    BASIC_CONTEXT,
    BASKET_HEAD,
    DEFAULT_HEAD,
    Head,
    Pipeline,
    find_component_class,
)
from recbole_kgil.scoring.rankers.vectors import VectorRanker
from recbole_kgil.scoring.reranker import TrainingSetup
from recbole_kgil.scoring.rerankers import RERANKERS
from recbole_kgil.scoring.retriever import RETRIEVERS, EmbeddingRetriever
from recbole_kgil.scoring.scorer import Scorer
from recbole_kgil.scoring.split_views import build_training_log
from recbole_kgil.training.basket_folds import build_basket_folds
from recbole_kgil.training.context import Stage, TrainingContext
from recbole_kgil.training.examples import USERS_PER_BLOCK, FoldPipeline, fit_head
from recbole_kgil.training.folds import build_folds
from recbole_kgil.training.kgil import KGILTrainer
from recbole_kgil.training.proxy import ProxyModel
from recbole_kgil.training.sampling import build_training_loader

HIDDEN_ITEM_SHARE = 0.03  # of a random fold, to stand in for new items
HIDDEN_ITEM_SHARE_FOR_NEW_ITEMS = 0.08  # where the options ask for new items
RERANKER_WEIGHTS = (1.0, 0.7, 0.5)  # a tie goes to the first
MAX_WEIGHT_SELECTION_USERS = 4096
MIN_WEIGHT_SELECTION_TARGETS = 4096  # with fewer, the differences are noise
MAX_BIAS_WEIGHT = 2.0  # of the embedding's popularity and trend terms, under a reranker
MAX_EXAMPLE_USERS = 10_240
MAX_NEXT_ITEM_USERS = 16_384  # where each user has a single target

logger = logging.getLogger(__name__)


def _require_registered(option: str, name: str, known: dict[str, Any]) -> None:
    if name not in known:
        raise OptionError(f"{option}: {name} is not registered.{suggest_name(name, known)}")


def _read_overrides(options: KGILPlusOptions, name: str, schema: type[Options]) -> Settings:
    """Return the validated values that `channel_options` sets for one stage."""
    try:
        values = validate_options(schema, (options.channel_options or {}).get(name, {}))
    except OptionError as error:
        raise OptionError(f"channel_options.{name}: {error}") from None
    return values.model_dump(exclude_unset=True)


def select_components(log: InteractionLog, options: KGILPlusOptions) -> dict[str, Settings]:
    """Return the settings of each channel and retriever that the run uses.

    Raises:
        OptionError: An option names a stage that is not registered, does not apply, or is unused.
    """
    _require_registered("reranker", options.reranker, RERANKERS)
    for name in options.channels or ():
        _require_registered("channels", name, CHANNELS)
    for name in options.retrievers or ():
        _require_registered("retrievers", name, CHANNELS | RETRIEVERS)
    default_channels = [name for name, channel in CHANNELS.items() if channel.is_default_for(log)]
    named = {"channels": options.channels or (), "retrievers": options.retrievers or ()}
    components = {}
    for name in [
        *(options.channels or default_channels),
        *(options.retrievers or [EmbeddingRetriever.name]),
    ]:
        component = find_component_class(name)
        if (settings := component.settings_for(log, options.use_kg)) is not None:
            components[name] = settings | _read_overrides(options, name, component.Options)
        elif option := next((key for key, names in named.items() if name in names), None):
            raise OptionError(f"{option}: {name} does not apply to this data and split.")
    for name in options.channel_options or ():
        if name not in (used := [*components, options.reranker]):
            raise OptionError(
                f"channel_options: this run uses no {name}.{suggest_name(name, used)}"
            )
    return components


def create_heads(
    log: InteractionLog, components: dict[str, Settings], options: KGILPlusOptions
) -> dict[str, Head]:
    """Return a head without a reranker for each kind of request that the components serve."""
    context = [*BASIC_CONTEXT, *["idle_time"] * log.task.has_global_cutoff, "is_cold_start"]
    tasks = {name: find_component_class(name).task for name in components}
    heads = {}
    for task in [DEFAULT_HEAD, *[BASKET_HEAD] * (BASKET_HEAD in tasks.values())]:
        names = [name for name in components if tasks[name] in (None, task)]
        retrievers = [name for name in names if name in (options.retrievers or names)]
        extractors = [name for name in names if name in (options.channels or CHANNELS)]
        heads[task] = Head(retrievers, extractors, context)
    return heads


def fit_fold_pipeline(
    context: TrainingContext, log: InteractionLog, template: Pipeline, settings: dict[str, Settings]
) -> Pipeline:
    """Fit a proxy of the template's embedding, and the components, on one fold's rows."""
    options, embedding = context.options, template.embedding
    proxy = ProxyModel.from_index(
        log, options.embedding_size, options.seed, context.config["device"]
    )
    proxy.fit(context.loader, float(context.model.recipe.temperature))
    ranker = proxy.build_ranker(log, embedding.popularity, embedding.use_attributes)
    ranker = replace(
        ranker,
        trend=embedding.trend,
        trend_half_life=embedding.trend_half_life,
        recency_power=embedding.recency_power,
    )
    ranker = ranker.rebuild_bias(log, 0.0)
    return Pipeline.fit(log, ranker, settings, template.heads, template.shortlist_size)


def fit_heads(
    context: TrainingContext, template: Pipeline, settings: dict[str, Settings]
) -> dict[str, Head]:
    """Return the template's heads with fitted rerankers, without those that had no examples."""
    options, log = context.options, template.log
    ranks_new_items = options.include_new_items or options.valid_holdout == "items"
    hidden_share = HIDDEN_ITEM_SHARE_FOR_NEW_ITEMS if ranks_new_items else HIDDEN_ITEM_SHARE
    folds = build_folds(log, hidden_share * options.use_kg, options.include_new_items, options.seed)
    folds_by_head = {DEFAULT_HEAD: folds}
    if BASKET_HEAD in template.heads:
        folds_by_head[BASKET_HEAD] = build_basket_folds(log, folds, options.seed)
    logs = {id(fold.log): fold.log for each in folds_by_head.values() for fold in each}
    pipelines = {
        key: fit_fold_pipeline(context, logs[key], template, settings)
        for key in context.track_progress([*logs], "fold")
    }
    reranker_class = RERANKERS[options.reranker]
    setup = TrainingSetup(
        feature_names=[],
        feature_scales=np.empty(0, np.float32),
        settings=reranker_class.Options().model_dump()
        | _read_overrides(options, options.reranker, reranker_class.Options),
        task=log.task,
        max_steps=options.combiner_steps,
        seed=options.seed,
        device=str(context.config["device"]),
    )
    max_users = MAX_NEXT_ITEM_USERS if log.task.predicts_next_item else MAX_EXAMPLE_USERS
    heads = {}
    for name, head_folds in folds_by_head.items():
        sources = [FoldPipeline(fold, pipelines[id(fold.log)]) for fold in head_folds]
        if head := fit_head(sources, reranker_class, setup, max_users):
            heads[name] = head
    return heads


def limit_bias_weights(embedding: VectorRanker, log: InteractionLog) -> VectorRanker:
    """Scale down a bias that dominates the embedding, since it would dominate the features too."""
    factor = MAX_BIAS_WEIGHT / max(embedding.popularity, embedding.trend, MAX_BIAS_WEIGHT)
    popularity, trend = factor * embedding.popularity, factor * embedding.trend
    limited = replace(embedding, popularity=popularity, trend=trend)
    return limited.rebuild_bias(log, embedding.new_item_offset)


def fit_pipeline(context: TrainingContext) -> Scorer:
    """Return the scorer of the trained embedding with a fitted pipeline. This is a stage."""
    options = context.options
    context.seed_epoch(0)
    scorer = build_model_scorer(context.model, options, context.log, attention=False)
    if options.use_relevance:
        scorer = scorer.rebuild_from_log(replace(scorer.log, relevance=scorer.triplet_relevance))
    log, embedding = scorer.log, scorer.ranker
    assert isinstance(embedding, VectorRanker)
    embedding = limit_bias_weights(embedding, log)
    settings = select_components(log, options)
    template = Pipeline(
        log, embedding, {}, create_heads(log, settings, options), options.shortlist_size
    )
    heads = fit_heads(context, template, settings)
    if DEFAULT_HEAD not in heads:
        logger.warning("The data is too small to fit a reranker: the embedding ranks alone.")
        return scorer
    release_freed_pages()
    # The offset is the range of the embedding's scores, so that candidates outrank other items.
    offset = 2 / float(context.model.recipe.temperature) + float(np.ptp(embedding.bias))
    heads = {name: replace(head, offset=offset) for name, head in heads.items()}
    pipeline = Pipeline.fit(log, embedding, settings, heads, options.shortlist_size)
    return replace(scorer, ranker=embedding, pipeline=pipeline)


def select_reranker_weight(context: TrainingContext) -> Scorer | None:
    """Return the scorer with the given or the selected `reranker_weight`. This is a stage."""
    scorer, valid, weight = context.scorer, context.valid, context.options.reranker_weight
    if scorer is None or (pipeline := scorer.pipeline) is None:
        return None
    if weight is None and valid and valid.target_count >= MIN_WEIGHT_SELECTION_TARGETS:
        valid = valid.sample_users(MAX_WEIGHT_SELECTION_USERS)
        histories, k = valid.build_histories(scorer), max(context.options.topk)

        def rank_block(rows: slice) -> list[ndarray]:
            block = histories.slice_rows(rows)
            candidates = pipeline.extract_features(block).candidates
            prior, contributions = pipeline.compute_contributions(block, candidates)
            reranked = prior + contributions.sum(1)
            scores = (candidates.base + each * reranked for each in RERANKER_WEIGHTS)
            entries = map(candidates.pairs.with_weights, scores)
            return [select_top_entries(each, block.excluded, k)[1] for each in entries]

        blocks = map_blocks(rank_block, len(histories), USERS_PER_BLOCK, scorer.max_threads)
        metrics = map(valid.compute_metrics, np.concatenate(blocks, 1))
        weight = RERANKER_WEIGHTS[np.argmax([*map(valid.get_signed_metric, metrics)])]
        context.progress.settled["reranker_weight"] = weight
        logger.info("Validation chose reranker_weight %g", weight)
    head = replace(pipeline.heads[DEFAULT_HEAD], weight=weight or 1.0)
    return replace(scorer, pipeline=replace(pipeline, heads=pipeline.heads | {DEFAULT_HEAD: head}))


class KGILPlusTrainer(KGILTrainer):
    """Runs KGIL's stages on the embedding's sample of users, and then fits the pipeline.

    Example:
        >>> trainer = KGILPlusTrainer(config, model)
        >>> best_score, best_metrics = trainer.fit(train, valid)
    """

    def get_stages(self) -> list[Stage]:
        stages = super().get_stages()
        index = [stage.__name__ for stage in stages].index("build_scorer")
        before, after = stages[:index], stages[index + 1 :]
        if self.model.user_sample is not None:
            before = [self.use_sampled_users, *before, self.use_all_users]
        return [*before, fit_pipeline, select_reranker_weight, *after]

    def use_sampled_users(self, context: TrainingContext) -> None:
        """Give the following stages the rows of the embedding's sample of users."""
        self._full_context, sample, valid = context, self.model.user_sample, None
        if context.valid is not None:
            sample = sample_embedding_users(context.valid.splits, context.options)
            assert sample is not None
            valid = Holdout(self.config, sample, "valid") or None
        self.context = replace(
            context,
            log=build_training_log(sample, context.log.repeatable, context.log.threads),
            loader=build_training_loader(self.config, KGDataset(self.config, sample)),
            valid=valid,
        )

    def use_all_users(self, context: TrainingContext) -> None:
        """Give the following stages all training rows again."""
        self.context = self._full_context
        release_freed_pages()
