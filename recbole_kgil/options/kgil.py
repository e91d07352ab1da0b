"""KGIL's options. The defaults are the fast recipe."""

from typing import Any, ClassVar, Literal, Self

from pydantic import model_validator

from recbole_kgil.options.run import NegativeSampling, RunOptions, Sweep
from recbole_kgil.options.types import define_option, override_default

_SOFTMAX_OPTIONS = (
    "temperature",
    "popularity",
    "trend",
    "trend_half_life",
    "negative_power",
    "hard_negative_share",
)
_GENERATOR_OPTIONS = "generator_interval", "generator_learning_rate"
_ENVIRONMENT_OPTIONS = (
    *_GENERATOR_OPTIONS,
    "inv_weight",
    "var_weight",
    "inv_temperature",
    "inv_sample_size",
    "inv_interval",
    "mask_temperature",
)
_KG_OPTIONS = (
    *_ENVIRONMENT_OPTIONS,
    "kg_attention",
    "generators",
    "rank_on",
    "extra_kg_layers",
    "relation_learning_rate",
    "max_neighbors",
    "n_envs",
    "kg_weight",
)


class RecipeOptions(RunOptions):
    """The ranking loss and the score of a model with user and item vectors."""

    FORMAT_2: ClassVar[dict[str, Any]] = {"hard_negative_share": 0.0, "trend": 0.0}

    loss: Literal["softmax", "bpr"] = define_option(
        "softmax", "cosine sampled softmax with a popularity offset, or the paper's BPR"
    )
    temperature: float | None = define_option(
        None, "of the softmax; null selects it on validation", ge=0.02, le=10
    )
    popularity: float | None = define_option(
        None, "weight of log(item degree) in the score; null selects it on validation", ge=0, le=1e3
    )
    trend: float | None = define_option(
        None,
        "weight of log(recent / all-time popularity); null selects it under a temporal split",
        ge=0,
        le=1e3,
    )
    trend_half_life: float | None = define_option(
        None,
        "of recent popularity, in durations of the last eighth of events; null selects it",
        gt=0,
    )
    n_negatives: int | None = define_option(
        512,
        "negatives in each user's softmax; null is 128 to 2048, by user count and temperature",
        ge=1,
        le=16384,
    )
    negative_power: float = define_option(
        0.75, "negatives are drawn by item degree to this power", ge=0, le=2
    )
    hard_negative_share: float = define_option(
        0.5, "share of the negatives that are importance-sampled from similar users", ge=0, le=0.9
    )
    momentum: float = define_option(0.9, "Adam's beta 1", ge=0, lt=1)
    averaging: float = define_option(
        0.0, "decay of the moving average of the weights, which is validated and kept", ge=0, lt=1
    )

    def find_inactive_options(self) -> dict[str, str]:
        inactive = super().find_inactive_options()
        if self.trend == 0:
            inactive["trend_half_life"] = "trend"
        if self.loss != "softmax":
            inactive |= dict.fromkeys(_SOFTMAX_OPTIONS, "loss")
        if self.loss not in ("softmax", "margin"):
            inactive["n_negatives"] = "loss"
        return inactive

    @model_validator(mode="after")
    def _check_negative_sampling(self) -> Self:
        if self.loss == "softmax" and self.train_neg_sample_args != NegativeSampling():
            raise ValueError(
                "train_neg_sample_args applies to loss=bpr; with loss=softmax, set n_negatives"
                " and negative_power"
            )
        return self


class KGILOptions(RecipeOptions):
    """The options of KGIL, which its subclasses inherit."""

    ADDS_INVERSE_TRIPLETS = True
    FORMAT_1: ClassVar[dict[str, Any]] = {
        "kg_attention": "paper",
        "use_relation_trust": False,
        "generators": "paper",
        "rank_on": "each",
        "momentum": 0.9,
        "averaging": 0.0,
        "extra_kg_layers": 0,
        "relation_learning_rate": None,
        "use_fact_popularity": False,
    }
    FORMAT_2 = {"recency_power": 0.0, "max_neighbors": None, "inv_interval": 1}
    SEARCH_SPACE = {
        "n_envs": [2, 3, 4, 5],
        "var_weight": {"loguniform": [0.1, 2]},
        "kg_weight": {"loguniform": [1, 15]},
        "temperature": {"loguniform": [0.05, 0.5]},
        "inv_temperature": {"loguniform": [0.1, 1]},
        "mask_temperature": {"loguniform": [0.2, 1]},
        "learning_rate": {"loguniform": [0.02, 0.12]},
    }
    ABLATIONS = {
        "use_generators": "no generators",
        "use_kg_attention": "no KG attention",
        "use_relation_trust": "no relation trust",
        "use_interaction_attention": "no interaction attention",
    }
    SWEEPS = {
        "n_envs": Sweep("environments M", (2, 3, 4, 5)),
        "var_weight": Sweep("variance weight λ", (0.1, 0.5, 1.0, 1.5, 2.0)),
    }

    epochs: int = override_default(RunOptions, "epochs", 200)
    train_batch_size: int | None = override_default(RunOptions, "train_batch_size", None)
    learning_rate: float = override_default(RunOptions, "learning_rate", 0.06)
    eval_step: int = override_default(RunOptions, "eval_step", 6)
    stopping_step: int = override_default(RunOptions, "stopping_step", 1)
    n_negatives: int | None = override_default(RecipeOptions, "n_negatives", None)

    relation_learning_rate: float | None = define_option(
        0.003, "learning rate of the relation embeddings; null uses learning_rate", gt=0
    )
    momentum: float = override_default(RecipeOptions, "momentum", 0.6)
    averaging: float = override_default(RecipeOptions, "averaging", 0.8)
    embedding_size: int = define_option(64, "embedding dimension d", ge=1, le=1024)
    n_layers: int = define_option(1, "layers L of message passing", ge=1, le=8)
    extra_kg_layers: int = define_option(1, "additional layers over the KG alone", ge=0, le=8)
    max_neighbors: int | None = define_option(
        32, "an entity aggregates this many triplets, sampled by attention; null is all", ge=1
    )
    n_envs: int = define_option(3, "environments M", ge=1, le=16)
    inv_weight: float = define_option(0.01, "weight of the invariance losses", ge=0)
    var_weight: float = define_option(
        1.0, "weight (lambda) of their variance over environments", ge=0
    )
    inv_temperature: float = define_option(0.2, "temperature of both invariance losses", gt=0)
    inv_sample_size: int = define_option(
        256, "items, and users, in an invariance loss", ge=2, le=8192
    )
    inv_interval: int = define_option(
        4, "steps between invariance losses; other steps use the environments' mean mask", ge=1
    )
    generator_interval: int = define_option(8, "model steps T between generator updates", ge=1)
    generator_learning_rate: float = define_option(0.1, "the generators' learning rate", gt=0)
    mask_temperature: float = define_option(0.5, "temperature of the Gumbel masks", gt=0)
    kg_weight: float = define_option(5.0, "weight of the knowledge term in an item's layer", ge=0)
    kg_attention: Literal["relevance", "paper"] = define_option(
        "relevance", "weight a head's triplets by their relevance, or by eq. 3 to 5"
    )
    generators: Literal["balanced", "paper"] = define_option(
        "balanced", "each environment keeps half of every relation, or is unconstrained as in eq. 1"
    )
    rank_on: Literal["mean", "each"] = define_option(
        "mean", "one ranking loss on the environments' mean vectors, or one each as in eq. 15"
    )
    normalization: Literal["symmetric", "paper"] = define_option(
        "symmetric", "paper divides attention weights by the degree once more"
    )
    sum_layer_zero: bool = define_option(False, "include the raw embeddings in the sum of layers")
    initializer: Literal["spectral", "xavier"] = define_option(
        "spectral", "initialize from the interactions' singular vectors, or randomly"
    )
    recency_power: float | None = define_option(
        None,
        "a user's n-th latest item has weight n^-power; null selects it if the split is by time",
        ge=0,
        le=8,
    )
    fold_in_valid: bool = define_option(
        False, "after model selection, add the validation pairs to the graph, without retraining"
    )
    new_item_offset: float | None = define_option(
        None, "added to the score of items without interactions; null selects it", ge=-100, le=100
    )
    step_memory: float | None = define_option(
        None,
        "GB for a step's tables, above which environments run in blocks; null is a third of memory",
        gt=0,
    )
    use_kg: bool = define_option(True, "false uses only the interaction graph, in one environment")
    use_generators: bool = define_option(True, "false draws random masks")
    use_kg_attention: bool = define_option(True, "false weights a head's triplets equally")
    use_relation_trust: bool = define_option(
        True, "false gives full weight to a relation even if its triplets have low relevance"
    )
    use_fact_popularity: bool = define_option(
        True, "false gives every item without interactions the same popularity offset"
    )
    use_interaction_attention: bool = define_option(True, "false weights a user's items equally")

    @property
    def needs_kg(self) -> bool:
        return self.use_kg

    @property
    def has_relevance(self) -> bool:
        return self.use_kg and (self.kg_attention == "relevance" or self.use_relation_trust)

    @property
    def has_environments(self) -> bool:
        """False for one balanced environment, which has no masks and no invariance loss."""
        return self.use_kg and (self.n_envs > 1 or self.generators == "paper")

    def find_inactive_options(self) -> dict[str, str]:
        inactive = super().find_inactive_options()
        if self.loss != "softmax":
            inactive["recency_power"] = "loss"
        if not self.use_generators:
            inactive |= dict.fromkeys(_GENERATOR_OPTIONS, "use_generators")
        if self.n_envs == 1:
            inactive |= dict.fromkeys(("var_weight", "rank_on"), "n_envs")
        if not self.has_environments:
            inactive |= dict.fromkeys(_ENVIRONMENT_OPTIONS, "n_envs")
        if self.learner != "adam":
            inactive |= dict.fromkeys(("momentum", "averaging"), "learner")
        if not self.use_kg:
            inactive |= dict.fromkeys(_KG_OPTIONS, "use_kg")
        return inactive
