"""Options of the models that RecBole implements, where its YAML files do not suffice."""

from typing import Annotated, Any, Literal, Self

from pydantic import BeforeValidator, field_validator, model_validator

from recbole_kgil.options.baselines import (
    LEARNING_RATE_SPACE,
    AllNegativesOptions,
    BaselineOptions,
    KnowledgeOptions,
    define_count,
    define_rate,
    define_weight,
)
from recbole_kgil.options.run import NegativeSampling, RunOptions
from recbole_kgil.options.types import define_option, override_default
from recbole_kgil.options.yaml_files import parse_value

FIXED_OPTION_HELP = "a RecBole key that is supported only at this value"
_WEIGHT_DECAY_SPACE = LEARNING_RATE_SPACE | {"weight_decay": {"loguniform": [1e-6, 1e-3]}}


def require_value(supported: Any) -> BeforeValidator:
    """Return a validator that accepts only `supported`, or null."""

    def validate_value(value: Any) -> Any:
        if parse_value(value) not in (parse_value(supported), None):
            raise ValueError("is not supported. Remove it, or leave it at RecBole's default")
        return parse_value(supported)

    return BeforeValidator(validate_value)


class SimpleXOptions(BaselineOptions):
    require_pow: bool = define_option(False, "square the norms in the L2 penalty")
    dropout_prob: Annotated[float, require_value(0.1)] = define_option(0.1, FIXED_OPTION_HELP)


class ADMMSLIMOptions(BaselineOptions):
    BYTES_PER_ITEM_PAIR = 48


class SpectralCFOptions(BaselineOptions):
    BYTES_PER_ITEM_PAIR = 32


class CFKGOptions(KnowledgeOptions):
    loss_function: Literal["inner_product", "transe"] = define_option(
        "transe", "scoring function; the paper uses transe"
    )


class RippleNetOptions(KnowledgeOptions):
    FORMAT_1 = {"use_hops": False, "kg_reverse_r": False}
    SEARCH_SPACE = _WEIGHT_DECAY_SPACE | {"n_memory": [16, 32, 64]}
    ABLATIONS = {"use_hops": "first hop only"}

    learning_rate: float = override_default(RunOptions, "learning_rate", 0.01)
    weight_decay: float = override_default(RunOptions, "weight_decay", 1e-5)
    eval_step: int = override_default(RunOptions, "eval_step", 4)
    embedding_size: int = define_count(16, "embedding dimension d; a relation is a d x d matrix")
    n_hop: int = define_count(2, "hops of triplets around a user's items", 8)
    n_memory: int = define_count(16, "triplets sampled for a user at each hop")
    kg_weight: float = define_weight(0.01, "the triplets' plausibility")
    reg_weight: float = define_weight(0.0, "RecBole's penalty on a batch's norms")
    kg_reverse_r: bool = define_option(
        True, "add inverse triplets, so that hops continue from attributes"
    )
    use_hops: bool = define_option(True, "false repeats the first hop, as stock RecBole does")


class KGCNOptions(KnowledgeOptions):
    embedding_size: int = define_count(64, "embedding dimension")
    n_iter: int = define_count(1, "hops of neighbors", 8)
    aggregator: Literal["sum", "neighbor", "concat"] = define_option("sum", "aggregation function")
    reg_weight: float = define_weight(1e-7, "the L2 penalty")
    neighbor_sample_size: int = define_count(4, "neighbors sampled for each entity")


class KGNNLSOptions(KGCNOptions):
    FORMAT_1 = {"ls_weight": 0.0}  # that loss was a constant

    ls_weight: float = define_weight(0.5, "the label smoothness loss")


class MKROptions(KnowledgeOptions):
    FORMAT_1 = {"activation": "sigmoid"}
    # With a larger penalty its ReLU units stay at zero.
    SEARCH_SPACE = LEARNING_RATE_SPACE | {"reg_weight": {"loguniform": [1e-7, 2e-5]}}

    learning_rate: float = override_default(RunOptions, "learning_rate", 0.01)
    eval_step: int = override_default(RunOptions, "eval_step", 10)
    embedding_size: int = define_count(64, "embedding dimension")
    kg_embedding_size: int = define_count(64, "a RecBole key that its MKR does not read")
    low_layers_num: int = define_count(1, "cross-and-compress layers", 8)
    high_layers_num: int = define_count(1, "task-specific layers", 8)
    reg_weight: float = define_weight(5e-6, "the L2 penalty, summed over a batch")
    use_inner_product: bool = define_option(True, "false scores a pair with a network")
    kge_interval: int = define_count(3, "epochs between passes over the triplets")
    dropout_prob: float = define_rate(0.0, "dropout before each layer")
    activation: Literal["relu", "sigmoid"] = define_option(
        "relu", "activation; the authors use relu, RecBole sigmoid"
    )


class KTUPOptions(AllNegativesOptions):
    SEARCH_SPACE = _WEIGHT_DECAY_SPACE

    learning_rate: float = override_default(RunOptions, "learning_rate", 0.01)
    weight_decay: float = override_default(RunOptions, "weight_decay", 1e-4)
    eval_step: int = override_default(RunOptions, "eval_step", 10)
    embedding_size: int = define_count(64, "embedding dimension")
    train_rec_step: int = define_count(9, "consecutive epochs on the interactions")
    train_kg_step: int = define_count(1, "consecutive epochs on the triplets")
    use_st_gumbel: bool = define_option(True, "one preference for a pair; false mixes them")
    L1_flag: bool = define_option(False, "use L1 distances, not squared L2 distances")
    margin: float = define_option(1.0, "margin of the triplet loss", ge=0)
    kg_weight: float = define_weight(1.0, "the triplet loss")
    align_weight: float = define_weight(1.0, "the distance between an item and its entity")


class EASEOptions(BaselineOptions):
    BYTES_PER_ITEM_PAIR = 16
    SEARCH_SPACE = {"reg_weight": {"loguniform": [10, 3000]}}

    reg_weight: float | None = define_option(
        None, "L2 penalty; null selects it on validation", gt=0
    )


class ItemKNNOptions(BaselineOptions):
    SEARCH_SPACE = {"k": {"loguniform": [20, 500]}, "shrink": {"uniform": [0, 100]}}

    k: int = define_count(200, "neighbors of each item", 2**24)
    shrink: float = define_option(20.0, "shrinkage, added to the cosine's denominator", ge=0)
    knn_method: Annotated[str, require_value("item")] = define_option("item", FIXED_OPTION_HELP)


class SequentialOptions(BaselineOptions):
    """Options of every sequential model."""

    SEARCH_SPACE = {
        "learning_rate": {"loguniform": [0.0005, 0.005]},
        "dropout_prob": {"uniform": [0.1, 0.6]},
        "hidden_dropout_prob": {"uniform": [0.1, 0.6]},
        "attn_dropout_prob": {"uniform": [0.1, 0.6]},
    }

    train_batch_size: int | None = override_default(RunOptions, "train_batch_size", 1024)
    learning_rate: float = override_default(RunOptions, "learning_rate", 0.002)
    eval_step: int = override_default(RunOptions, "eval_step", 2)
    stopping_step: int = override_default(RunOptions, "stopping_step", 5)
    eval_batch_size: int = override_default(RunOptions, "eval_batch_size", 2**22)

    MAX_ITEM_LIST_LENGTH: int = define_count(50, "maximum length of an input sequence", 4096)

    @field_validator("train_neg_sample_args", mode="before")
    @classmethod
    def _accept_null_sampling(cls, value: Any) -> Any:
        """Accept null, which RecBole's files for sequential models set."""
        return {} if str(value).lower() in ("none", "null", "~") else value

    @model_validator(mode="after")
    def _check_default_sampling(self) -> Self:
        if self.train_neg_sample_args != NegativeSampling():
            raise ValueError(
                f"train_neg_sample_args has no effect: {self.model} scores all items or, with"
                " loss_type=BPR, one uniform negative"
            )
        return self


class SASRecOptions(SequentialOptions):
    SEARCH_SPACE = {
        "learning_rate": {"loguniform": [0.0005, 0.005]},
        "hidden_dropout_prob": {"uniform": [0.1, 0.6]},
        "attn_dropout_prob": {"uniform": [0.1, 0.6]},
        "n_layers": [1, 2, 3],
    }

    n_layers: int = define_count(2, "transformer layers", 16)
    n_heads: int = define_count(2, "attention heads", 64)
    hidden_size: int = define_count(64, "embedding dimension")
    inner_size: int = define_count(256, "dimension of the feed-forward layers", 8192)
    hidden_dropout_prob: float = define_rate(0.5, "dropout on each layer")
    attn_dropout_prob: float = define_rate(0.5, "dropout on the attention weights")
    hidden_act: Literal["gelu", "relu", "swish", "tanh", "sigmoid"] = define_option(
        "gelu", "activation function"
    )
    layer_norm_eps: float = define_option(1e-12, "added to the variance in a layer norm", gt=0)
    initializer_range: float = define_option(0.02, "standard deviation of initial weights", gt=0)
    loss_type: Annotated[str, require_value("CE")] = define_option("CE", FIXED_OPTION_HELP)

    @model_validator(mode="after")
    def _check_head_count(self) -> Self:
        if self.hidden_size % self.n_heads:
            raise ValueError(
                f"hidden_size={self.hidden_size} must be a multiple of n_heads={self.n_heads}"
            )
        return self
