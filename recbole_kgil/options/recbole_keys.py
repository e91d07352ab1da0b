"""RecBole's metric names, and the keys of its config files that are not options here."""

import sys
from collections.abc import Container, Mapping
from typing import Annotated, Any

from pydantic import BeforeValidator

from recbole_kgil.options.listing import format_value

# They change no data, training or score here: logs, caches, and columns that no model reads.
_IGNORED_KEYS = {
    "worker",
    "state",
    "reproducibility",
    "save_dataset",
    "dataset_save_path",
    "save_dataloaders",
    "dataloaders_save_path",
    "wandb_project",
    "loss_decimal_place",
    "metric_decimal_place",
    "valid_metric_bigger",
    "RATING_FIELD",
    "NEG_PREFIX",
    "ITEM_LIST_LENGTH_FIELD",
    "LIST_SUFFIX",
    "MAX_ITEM_LIST_LENGTH",
    "POSITION_FIELD",
    "numerical_features",
    "normalize_field",
    "normalize_all",
    "discretization",
}
# They are unsupported at any value but RecBole's default.
_DEFAULT_ONLY_KEYS = {
    "log_wandb": "false",
    "shuffle": "true",
    "enable_amp": "false",
    "enable_scaler": "false",
    "require_pow": "false",
    "embedding_size": "64",  # RecBole's benchmarks give it to every model
    "transform": "null",
    "seq_len": "null",
    "additional_feat_suffix": "null",
    "alias_of_user_id": "null",
    "alias_of_item_id": "null",
    "alias_of_entity_id": "null",
    "alias_of_relation_id": "null",
    "preload_weight": "null",
    "tail_ratio": "0.1",
    "nproc": "1",
}
_REPLACED_KEYS = {  # by RecBole itself, which now ignores them
    "neg_sampling": "train_neg_sample_args",
    "training_neg_sample_num": "train_neg_sample_args",
    "eval_setting": "eval_args",
    "split_ratio": "eval_args",
    "leave_one_num": "eval_args",
    "group_by_user": "eval_args",
    "lowest_val": "val_interval",
    "highest_val": "val_interval",
    "min_user_inter_num": "user_inter_num_interval",
    "max_user_inter_num": "user_inter_num_interval",
    "min_item_inter_num": "item_inter_num_interval",
    "max_item_inter_num": "item_inter_num_interval",
}
_EQUIVALENT_VALUES = {"neg_sampling": "{uniform: 1}", "training_neg_sample_num": "1"}

RECBOLE_KEYS = frozenset([*_IGNORED_KEYS, *_DEFAULT_ONLY_KEYS, *_REPLACED_KEYS])


def _normalize_value(value: Any) -> str:
    text = format_value(value).lower()
    return "null" if text in ("none", "~") else text


def drop_recbole_keys(values: Mapping[str, Any], options: Container[str]) -> dict[str, Any]:
    """Return `values` without RecBole's keys that have no effect, unless they are in `options`.

    Raises:
        ValueError: A key would have an effect in RecBole that is not supported here.
    """
    kept = {}
    for key, value in values.items():
        if key in options or key not in RECBOLE_KEYS:
            kept[key] = value
            continue
        text = _normalize_value(value)
        if key in _DEFAULT_ONLY_KEYS and text != _DEFAULT_ONLY_KEYS[key]:
            raise ValueError(
                f"{key}={format_value(value)[:80]} is not supported for this model. Remove it, or"
                f" set it to {_DEFAULT_ONLY_KEYS[key]}"
            )
        if key in _REPLACED_KEYS and text not in ("null", _EQUIVALENT_VALUES.get(key)):
            replacement = _REPLACED_KEYS[key]
            raise ValueError(f"{key} is not supported: RecBole replaced it with {replacement}")
    return kept


TOP_K_METRICS = (
    "Recall",
    "NDCG",
    "MRR",
    "Hit",
    "Precision",
    "MAP",
    "ItemCoverage",
    "AveragePopularity",
    "GiniIndex",
    "ShannonEntropy",
    "TailPercentage",
)
_OTHER_METRICS = ("gauc", "auc", "mae", "rmse", "logloss")


def normalize_metric_name(name: Any) -> str:
    """Return the name of one of RecBole's top-k metrics, or of one that is registered with it.

    Raises:
        ValueError: The metric is unknown, or needs more than each user's top k items.
    """
    key = str(name).lower()
    if known := next((metric for metric in TOP_K_METRICS if metric.lower() == key), None):
        return known
    if key in _OTHER_METRICS:
        raise ValueError("is not supported: only the metrics of a top k are")
    register = sys.modules.get("recbole.evaluator.register")  # loaded if a metric was registered
    if register is None or key not in register.metrics_dict:
        raise ValueError(f"must be one of {', '.join(TOP_K_METRICS)}, or registered with RecBole")
    return str(name)


Metric = Annotated[str, BeforeValidator(normalize_metric_name)]
