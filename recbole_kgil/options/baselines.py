"""Options of the baselines that are implemented or extended here. RecBole's own are in `stock`."""

from typing import Any, ClassVar, Literal, Self

from pydantic import NonNegativeFloat, PositiveInt, model_validator

from recbole_kgil.options.kgil import KGILOptions, RecipeOptions
from recbole_kgil.options.run import RunOptions
from recbole_kgil.options.types import ListOption, define_option, override_default

_RECIPE_DEFAULTS = (
    "train_batch_size",
    "learning_rate",
    "epochs",
    "n_negatives",
    "momentum",
    "averaging",
)
LEARNING_RATE_SPACE = {"learning_rate": RunOptions.SEARCH_SPACE["learning_rate"]}
_LOSS_HELP = "the model's own loss, or softmax for KGIL's whole recipe"


def define_rate(default: float, description: str) -> Any:
    """Return the field of a probability below 1."""
    return define_option(default, description, ge=0, lt=1)


def define_weight(default: float, term: str) -> Any:
    """Return the field of the non-negative weight of the loss term `term`."""
    return define_option(default, f"weight of {term}", ge=0)


def define_count(default: int, description: str, maximum: int = 1024) -> Any:
    """Return the field of an integer from 1 to `maximum`."""
    return define_option(default, description, ge=1, le=maximum)


class BaselineOptions(RunOptions):
    FORMAT_1: ClassVar[dict[str, Any]] = {}

    learning_rate: float = override_default(RunOptions, "learning_rate", 0.003)
    eval_step: int = override_default(RunOptions, "eval_step", 5)
    stopping_step: int = override_default(RunOptions, "stopping_step", 3)
    eval_batch_size: int = override_default(RunOptions, "eval_batch_size", 2**14)


class KnowledgeOptions(BaselineOptions):
    @property
    def needs_kg(self) -> bool:
        return True


class AllNegativesOptions(KnowledgeOptions):
    """Options of models that would rank items without interactions first, unless penalized."""

    FORMAT_1 = {"sample_new_items": False}

    sample_new_items: bool = define_option(True, "items without interactions are negatives too")


class EmbeddingOptions(BaselineOptions):
    embedding_size: int = define_count(64, "embedding dimension")
    reg_weight: float = define_weight(1e-5, "the L2 penalty on a batch's vectors")


class OptionalRecipeOptions(BaselineOptions, RecipeOptions):
    """Options of a model whose own loss KGIL's recipe may replace."""

    FORMAT_1 = {"momentum": 0.9, "averaging": 0.0}
    SHARED_RECIPE_OPTIONS: ClassVar[tuple[str, ...]] = ()  # that its own loss also reads

    @model_validator(mode="before")
    @classmethod
    def _apply_recipe_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        if str(given.get("loss", cls.model_fields["loss"].default)).lower() != "softmax":
            return given
        return {name: KGILOptions.model_fields[name].default for name in _RECIPE_DEFAULTS} | given

    def find_inactive_options(self) -> dict[str, str]:
        return {
            name: cause
            for name, cause in super().find_inactive_options().items()
            if name not in self.SHARED_RECIPE_OPTIONS
        }

    def _find_inactive_under_recipe(self, *names: str) -> dict[str, str]:
        return dict.fromkeys(names, "loss") if self.loss == "softmax" else {}


class CustomTableOptions(OptionalRecipeOptions):
    """Options of a registered model whose forward() returns user and item embedding tables."""

    loss: Literal["own", "softmax"] = define_option("own", _LOSS_HELP)  # type: ignore[assignment]


class TableOptions(EmbeddingOptions, OptionalRecipeOptions):
    loss: Literal["bpr", "softmax"] = define_option("bpr", _LOSS_HELP)


class LightGCNOptions(TableOptions):
    n_layers: int = define_count(2, "layers of propagation", 8)
    require_pow: bool = define_option(False, "square the norms in the L2 penalty")


class SGLOptions(TableOptions):
    n_layers: int = define_count(3, "layers of propagation", 8)
    type: Literal["ED", "ND", "RW"] = define_option(
        "ED", "views drop edges, nodes, or edges by layer"
    )
    drop_ratio: float = define_rate(0.1, "fraction that a view drops")
    ssl_tau: float = define_option(0.5, "temperature of the contrastive loss", ge=0.02)
    ssl_weight: float = define_weight(0.05, "the contrastive loss")


class _TransROptions(TableOptions, KnowledgeOptions):
    kg_embedding_size: int = define_count(64, "dimension of TransR's relation space")


class CKEOptions(_TransROptions):
    reg_weights: ListOption[NonNegativeFloat] | None = define_option(
        None,
        "RecBole's penalties on pairs and triplets, with its TransR on unit vectors",
        min_length=2,
        max_length=2,
    )

    @model_validator(mode="before")
    @classmethod
    def _disable_default_penalty(cls, given: dict[str, Any]) -> dict[str, Any]:
        return {"reg_weight": 0.0} | given if given.get("reg_weights") else given


class FMOptions(TableOptions, KnowledgeOptions):
    ADDS_INVERSE_TRIPLETS = True


class NFMOptions(EmbeddingOptions, AllNegativesOptions):
    ADDS_INVERSE_TRIPLETS = True
    FORMAT_1 = AllNegativesOptions.FORMAT_1 | {"initializer": "xavier"}

    learning_rate: float = override_default(RunOptions, "learning_rate", 0.01)
    initializer: Literal["spectral", "xavier"] = define_option(
        "spectral", "initialize from the interactions' singular vectors, or randomly"
    )
    mlp_hidden_size: ListOption[PositiveInt] = define_option(
        [64], "dimensions of the hidden layers"
    )
    dropout_prob: float = define_rate(0.1, "dropout on the pooled interactions")


class KGATOptions(_TransROptions):
    ADDS_INVERSE_TRIPLETS = True
    SEARCH_SPACE = LEARNING_RATE_SPACE | {
        "layers": [[64], [64, 32], [64, 32, 16]],
        "weight_decay": {"loguniform": [1e-7, 1e-4]},
        "mess_dropout": {"uniform": [0, 0.3]},
    }

    layers: ListOption[PositiveInt] = define_option(
        [64, 32, 16], "dimensions of the propagation layers"
    )
    aggregator_type: Literal["bi", "gcn", "graphsage"] = define_option("bi", "aggregation function")
    mess_dropout: float = define_rate(0.1, "dropout on each layer")


class _DropoutOptions(TableOptions, KnowledgeOptions):
    node_dropout_rate: float = define_rate(0.5, "fraction of triplets dropped at each step")
    mess_dropout_rate: float = define_rate(0.1, "dropout on each layer")


class RelationalOptions(_DropoutOptions):
    SHARED_RECIPE_OPTIONS = ("temperature",)

    kg_reverse_r: bool = define_option(True, "add inverse triplets, as the paper does")
    temperature: float | None = define_option(
        None, "temperature of the contrastive loss, or of loss=softmax", ge=0.02, le=10
    )


class KGINOptions(RelationalOptions):
    SEARCH_SPACE = RunOptions.SEARCH_SPACE | {
        "context_hops": [1, 2, 3],
        "n_factors": [2, 4, 8],
        "node_dropout_rate": {"uniform": [0.1, 0.6]},
    }

    context_hops: int = define_count(2, "layers of propagation", 8)
    n_factors: int = define_count(4, "user intents", 64)
    ind: Literal["cosine", "distance", "mi"] = define_option(
        "cosine", "measure of intents' dependence"
    )
    sim_regularity: float = define_weight(1e-4, "the intents' dependence")


class MCCLKOptions(RelationalOptions):
    FORMAT_1 = {"max_steps": None}

    train_batch_size: int | None = override_default(RunOptions, "train_batch_size", 512)
    learning_rate: float = override_default(RunOptions, "learning_rate", 0.01)
    eval_step: int = override_default(RunOptions, "eval_step", 2)
    max_steps: int | None = define_option(
        64, "maximum steps per epoch: batches are merged, unless train_batch_size is set", ge=1
    )
    n_hops: int = define_count(2, "layers over the knowledge graph", 8)
    lightgcn_layer: int = define_count(2, "layers over the interactions", 8)
    item_agg_layer: int = define_count(1, "layers over the graph of similar entities", 8)
    k: int = define_count(10, "neighbors in the similarity graph")
    lambda_coeff: float = define_option(
        0.5, "weight of the raw embeddings' similarity graph", ge=0, le=1
    )
    alpha: float = define_option(
        0.2, "weight of the local level in the contrastive loss", ge=0, le=1
    )
    beta: float = define_weight(0.1, "the contrastive loss")
    build_graph_separately: bool = define_option(
        True, "false takes similar entities from the structural view, as the authors' code does"
    )
    loss_type: Literal["BPR", "BCE"] = define_option("BPR", "the model's own ranking loss")

    @model_validator(mode="before")
    @classmethod
    def _keep_explicit_batch_size(cls, given: dict[str, Any]) -> dict[str, Any]:
        if "train_batch_size" in given and str(given.get("loss")).lower() != "softmax":
            return {"max_steps": None} | given
        return given

    def find_inactive_options(self) -> dict[str, str]:
        return super().find_inactive_options() | self._find_inactive_under_recipe(
            "loss_type", "max_steps"
        )


class KGCLOptions(TableOptions, KnowledgeOptions):
    ADDS_INVERSE_TRIPLETS = True
    SEARCH_SPACE = LEARNING_RATE_SPACE | {
        "ssl_tau": {"loguniform": [0.1, 0.6]},
        "ssl_weight": {"loguniform": [0.01, 0.5]},
        "kg_drop_rate": {"uniform": [0.1, 0.7]},
        "inter_drop_rate": {"uniform": [0.05, 0.4]},
    }

    n_layers: int = define_count(3, "layers over the interactions", 8)
    kg_drop_rate: float = define_rate(0.5, "fraction of triplets that a view drops")
    inter_drop_rate: float = define_rate(0.1, "mean fraction of interactions that a view drops")
    ssl_tau: float = define_option(0.2, "temperature of the contrastive loss", ge=0.02)
    ssl_weight: float = define_weight(0.1, "the contrastive loss")


class KGRecOptions(_DropoutOptions):
    ADDS_INVERSE_TRIPLETS = True

    embedding_size: int = define_option(
        64, "embedding dimension, split over two heads", ge=2, le=1024, multiple_of=2
    )
    context_hops: int = define_count(2, "layers of propagation", 8)
    mae_size: int = define_count(256, "triplets masked by rationale, and as many at random", 2**20)
    mae_weight: float = define_weight(0.1, "the reconstruction loss")
    ssl_drop_rate: float = define_rate(0.5, "fraction of edges that a contrastive view drops")
    ssl_tau: float = define_option(1.0, "temperature of the contrastive loss", ge=0.02)
    ssl_weight: float = define_weight(0.01, "the contrastive loss")


class CKANOptions(TableOptions, AllNegativesOptions):
    ADDS_INVERSE_TRIPLETS = True

    loss: Literal["bce", "softmax"] = define_option("bce", _LOSS_HELP)  # type: ignore[assignment]
    n_layers: int = define_count(2, "hops of triplet sets", 8)
    set_size: int = define_count(32, "triplets sampled for each user or item, at each hop")

    def find_inactive_options(self) -> dict[str, str]:
        return super().find_inactive_options() | self._find_inactive_under_recipe(
            "sample_new_items"
        )


class KRDNOptions(TableOptions, KnowledgeOptions):
    ADDS_INVERSE_TRIPLETS = True

    loss: Literal["margin", "softmax"] = define_option("margin", _LOSS_HELP)  # type: ignore[assignment]
    n_negatives: int | None = override_default(RecipeOptions, "n_negatives", 200)
    context_hops: int = define_count(2, "layers of propagation", 8)
    max_iter: int = define_count(2, "iterations in which a user's vector reweights its items", 8)
    gamma: float = define_option(
        0.2, "disagreement of the two views that prunes an interaction", gt=0
    )
    margin: float = define_rate(0.6, "cosine below which a negative has zero loss")
    node_dropout_rate: float = define_rate(0.5, "fraction of interactions dropped at each step")


class MCRecOptions(EmbeddingOptions, AllNegativesOptions):
    ADDS_INVERSE_TRIPLETS = True
    FORMAT_1 = AllNegativesOptions.FORMAT_1 | {
        "path_nodes": "learned",
        "gate": "relu",
        "dropout_prob": 0.0,
    }

    path_nodes: Literal["pretrained", "learned"] = define_option(
        "pretrained", "learned shares the pair's vectors, and one convolution over two nodes"
    )
    gate: Literal["softmax", "relu"] = define_option(
        "softmax", "the attention on a user and an item"
    )
    dropout_prob: float = define_rate(0.5, "dropout on each path instance")
    embedding_size: int = override_default(EmbeddingOptions, "embedding_size", 32)
    n_meta_paths: int = define_count(
        3, "relations that become user-item-attribute-item meta-paths", 64
    )
    n_paths: int = define_count(4, "path instances of a pair, for each meta-path", 64)


_HALF_LIFE_HELP = "in the timestamps' unit, usually seconds; null selects it on validation"
_HALF_LIFE_RANGE = {"loguniform": [3600, 10**8]}


class TrendingOptions(BaselineOptions):
    SEARCH_SPACE = {"half_life": _HALF_LIFE_RANGE}

    half_life: float | None = define_option(None, f"of item popularity, {_HALF_LIFE_HELP}", gt=0)


class BuyAgainOptions(TrendingOptions):
    SEARCH_SPACE = TrendingOptions.SEARCH_SPACE | {"own_half_life": _HALF_LIFE_RANGE}

    own_half_life: float | None = define_option(
        None, f"of a user's own counts, {_HALF_LIFE_HELP}", gt=0
    )

    @model_validator(mode="after")
    def _check_repeatable(self) -> Self:
        if self.repeatable is False:
            raise ValueError("BuyAgain recommends items of the user's history: set repeatable=true")
        return self
