"""Training stages that select the sampled softmax's hyperparameters on validation.

Each does nothing for a model with another loss, or without validation users.
"""

import logging
from itertools import chain, islice, repeat
from typing import NamedTuple

import torch

from recbole_kgil.models.kgil import KGIL
from recbole_kgil.models.recipe import INITIAL_TEMPERATURE, SampledSoftmax, ScoringSettings
from recbole_kgil.nn.adam import Adam
from recbole_kgil.scoring.rankers.vectors import FoldIn
from recbole_kgil.training.context import TrainingContext
from recbole_kgil.training.proxy import ProxyModel, sample_user_subgraph
from recbole_kgil.training.selection import MAX_ROUNDS, Point, SettingsSearch, find_local_maximum

TEMPERATURE_GRID = (0.035, 0.05, 0.07, 0.1, 0.14, 0.2, 0.28, 0.4, 0.56, 0.8)
INITIAL_TREND = 0.5
MAX_PROXY_PAIRS = 600_000  # above this, the temperature is selected on a sample of users
MAX_PROXY_VALIDATION_USERS = 2048
MAX_SELECTION_USERS = 4096
RUNNER_UP_MARGIN = 0.05  # a temperature within this share of the proxy's best is tried with the KG
SHORT_RUN_STEPS = 4

logger = logging.getLogger(__name__)


class Trial(NamedTuple):
    """The proxy's best settings at one temperature, and their signed validation metric."""

    settings: ScoringSettings
    score: float


def _get_recipe(context: TrainingContext) -> SampledSoftmax | None:
    recipe = getattr(context.model, "recipe", None)
    return recipe if isinstance(recipe, SampledSoftmax) and context.valid else None


def folds_in_users(context: TrainingContext) -> bool:
    """Return whether the model's scorer computes every user vector from the user's history."""
    model = context.model
    return context.log.task.predicts_future and isinstance(model, KGIL) and model.has_exact_fold_in


def _list_unset_settings(context: TrainingContext) -> list[str]:
    """Return the fields of `ScoringSettings` that apply to the task, and whose option is None."""
    options, has_cutoff = dict(context.options), context.log.task.has_global_cutoff
    applies = {
        "popularity": True,
        "trend": has_cutoff,
        "trend_half_life": has_cutoff and options["trend"] != 0,
        "recency_power": folds_in_users(context),
    }
    return [name for name in applies if applies[name] and options[name] is None]


def _record_selection(context: TrainingContext, values: Point) -> None:
    context.model.recipe.set_hyperparameters(**values)
    context.model.eval()  # clears the cached vectors
    context.progress.settled |= values
    for name, value in values.items():
        logger.info("Validation chose %s %g", name, value)


def _search_with_proxy(context: TrainingContext, search: SettingsSearch) -> dict[float, Trial]:
    """Return the proxy's result at the given temperature, or at each that the search visits."""
    recipe, options = context.model.recipe, context.options
    required = torch.from_numpy(search.histories.user).to(recipe.graph.users.device)
    graph, users = sample_user_subgraph(recipe.graph, MAX_PROXY_PAIRS, options.seed, required)
    proxy = ProxyModel(graph, (recipe.spectral_vectors[0][users], recipe.spectral_vectors[1]))
    settings = recipe.settings._replace(
        **{"trend": INITIAL_TREND} if "trend" in search.grids else {}
    )
    trials: dict[float, Trial] = {}

    def score_temperature(point: Point) -> float:
        nonlocal settings
        context.seed_epoch(0)
        proxy.fit(context.loader, temperature := point["temperature"])
        rounds = 1 if trials or len(search.grids) == 1 else MAX_ROUNDS
        vectors, fold_in = proxy.compute_vectors(), proxy.build_fold_in()
        settings, score = search.select_settings(vectors, fold_in, settings, rounds)
        trials[temperature] = Trial(settings, score)
        logger.info("temperature %g: %s %.4f", temperature, options.selection_metric, abs(score))
        return score

    grid = TEMPERATURE_GRID if options.temperature is None else [options.temperature]
    start = {"temperature": options.temperature or INITIAL_TEMPERATURE}
    find_local_maximum({"temperature": grid}, start, score_temperature)
    return trials


def _score_short_run(
    context: TrainingContext, search: SettingsSearch, temperature: float, settings: ScoringSettings
) -> float:
    """Return KGIL's signed metric after a few steps, and restore its weights."""
    model, options = context.model.train(), context.options
    initial = {name: value.clone() for name, value in model.state_dict().items()}
    model.recipe.set_hyperparameters(temperature=temperature)
    context.loader.set_temperature(temperature)
    context.seed_epoch(0)
    betas = options.momentum, 0.999
    optimizer = Adam([model.users, model.entities], options.learning_rate, betas=betas)
    model.step_index = 1  # without invariance losses, unless every step has them
    for batch in islice(chain.from_iterable(repeat(context.loader)), SHORT_RUN_STEPS):
        torch.stack([*model.named_losses(batch).values()]).sum().backward()
        optimizer.step()
        model.zero_grad()
    fold_in = model.build_fold_in() if folds_in_users(context) else None
    score = search.select_settings(model.eval().get_vectors(), fold_in, settings, 1)[1]
    model.load_state_dict(initial)
    logger.info(
        "temperature %g with the KG: %s %.4f", temperature, options.selection_metric, abs(score)
    )
    return score


def _choose_temperature(
    context: TrainingContext, search: SettingsSearch, trials: dict[float, Trial]
) -> float:
    """Return the proxy's best temperature or, if KGIL itself does better there, the next lower.

    An informative KG regularizes the vectors, which lowers the optimum, and the proxy has no KG.
    """
    best = max(trials, key=lambda temperature: trials[temperature].score)
    lower = max((temperature for temperature in trials if temperature < best), default=None)
    model, margin = context.model, RUNNER_UP_MARGIN * abs(trials[best].score)
    has_kg = isinstance(model, KGIL) and model.options.use_kg and len(context.loader) == 1
    if lower is None or not has_kg or trials[lower].score < trials[best].score - margin:
        return best
    return max(best, lower, key=lambda t: _score_short_run(context, search, t, trials[t].settings))


def select_temperature(context: TrainingContext) -> None:
    """Select the temperature by short runs of a proxy model on a sample of users.

    The proxy also gives provisional scoring settings, under which epochs are then compared.
    """
    recipe = _get_recipe(context)
    if recipe is None or context.valid is None:
        return
    names, temperature = _list_unset_settings(context), context.options.temperature
    if not context.progress.epoch and (temperature is None or set(names) - {"popularity"}):
        valid = context.valid.sample_users(MAX_PROXY_VALIDATION_USERS)
        search = SettingsSearch(valid, context.log, names)
        trials = _search_with_proxy(context, search)
        if temperature is None:
            temperature = _choose_temperature(context, search, trials)
            _record_selection(context, {"temperature": temperature})
        recipe.set_hyperparameters(**trials[temperature].settings._asdict())
    context.loader.set_temperature(float(recipe.temperature))


def select_scoring_settings(context: TrainingContext) -> None:
    """Select `popularity`, `trend`, `trend_half_life` and `recency_power` for the trained model.

    If ranking by counts alone validates better than the result, the search restarts from there.
    """
    recipe = _get_recipe(context)
    if recipe is None or context.valid is None or not (names := _list_unset_settings(context)):
        return
    search = SettingsSearch(context.valid.sample_users(MAX_SELECTION_USERS), context.log, names)
    vectors = context.model.eval().get_vectors()
    fold_in: FoldIn | None = context.model.build_fold_in() if folds_in_users(context) else None
    settings, score = search.select_settings(vectors, fold_in, recipe.settings)
    if "popularity" in names:
        baseline, baseline_score = search.find_count_baseline(settings)
        if baseline_score > score:
            settings = search.select_settings(vectors, fold_in, baseline)[0]
    _record_selection(context, {name: getattr(settings, name) for name in names})
