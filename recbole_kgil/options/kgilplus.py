"""KGILPlus's options, on top of KGIL's."""

from typing import Any, ClassVar, Literal

from recbole_kgil.options.kgil import KGILOptions
from recbole_kgil.options.types import ListOption, NestedOption, define_option, override_default


class KGILPlusOptions(KGILOptions):
    """KGIL's options, and those of the retrieval and reranking pipeline."""

    FORMAT_2: ClassVar[dict[str, Any]] = {"max_embedding_events": None}
    SEARCH_SPACE = KGILOptions.SEARCH_SPACE | {
        "shortlist_size": [64, 96, 128],
        "combiner_steps": [200, 400, 1000],
    }
    ABLATIONS = KGILOptions.ABLATIONS | {"use_relevance": "no relevance"}

    model: str = override_default(KGILOptions, "model", "KGILPlus")
    use_fact_popularity: bool = override_default(KGILOptions, "use_fact_popularity", False)
    epochs: int = override_default(KGILOptions, "epochs", 24)
    eval_step: int = override_default(KGILOptions, "eval_step", 8)
    stopping_step: int = override_default(KGILOptions, "stopping_step", 0)
    n_negatives: int = override_default(KGILOptions, "n_negatives", 256)
    n_envs: int = override_default(KGILOptions, "n_envs", 1)
    use_interaction_attention: bool = override_default(
        KGILOptions, "use_interaction_attention", False
    )
    loss: Literal["softmax"] = define_option("softmax", "the pipeline supports only this loss")

    shortlist_size: int = define_option(64, "candidates that each retriever returns", ge=2, le=1024)
    combiner_steps: int = define_option(400, "maximum training steps of the reranker", ge=1)
    reranker_weight: float | None = define_option(
        None, "of the reranker's output, against the embedding's; null selects it", gt=0, le=10
    )
    max_embedding_events: int | None = define_option(
        2_500_000, "with more training events, the embedding trains on a sample of users", ge=100
    )
    use_relevance: bool = define_option(True, "false counts every triplet as fully relevant")
    channels: ListOption[str] | None = define_option(
        None, "feature extractors; null uses the defaults that apply"
    )
    retrievers: ListOption[str] | None = define_option(
        None, "what retrieves candidates; null uses the embedding and every channel"
    )
    reranker: str = define_option("gated", "the name of a registered reranker")
    channel_options: NestedOption[dict[str, dict[str, Any]]] | None = define_option(
        None, "options of channels, retrievers and the reranker, as {NAME: {OPTION: VALUE}}"
    )
