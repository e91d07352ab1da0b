"""The options of KGIL and its subclasses under RecBole's own `Config`."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import Any

from recbole.config import Config
from recbole.evaluator import smaller_metrics

from recbole_kgil.errors import OptionError, suggest_name
from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.recbole_keys import RECBOLE_KEYS
from recbole_kgil.options.resolve import reject_inactive_options, validate_options
from recbole_kgil.options.run import RunOptions
from recbole_kgil.registry import ModelEntry, find_model, register_implicitly

FULL_BATCH_SIZE = 2**31  # RecBole needs a number for train_batch_size=null

# RecBole reads the data and selects the device, so those keys keep its defaults and its meaning.
# Of them, training needs the shared keys.
_SHARED_KEYS = ("seed", "repeatable", "eval_args", "metrics", "checkpoint_dir", "show_progress")
_RECBOLE_OWNED_KEYS = ("model", "gpu_id", "use_gpu", *_SHARED_KEYS, *DataOptions.model_fields)
_UNSUPPORTED_KEYS = ("enable_amp", "enable_scaler", "log_wandb", "transform", "world_size")
_NON_NULL_KEYS = ("field_separator", "eval_args", "repeatable", "valid_metric")  # in RecBole
_RECBOLE_DATA_DEFAULTS = {"drop_unlinked_items": True}  # where they differ from ours
_READ_FIELDS = ("USER_ID", "ITEM_ID", "TIME", "HEAD_ENTITY_ID", "RELATION_ID", "TAIL_ENTITY_ID")

logger = logging.getLogger(__name__)


def is_plugin_model(model_class: type) -> bool:
    """Return whether `model_class` is KGIL or a subclass of it."""
    ancestors = {f"{each.__module__}:{each.__name__}" for each in model_class.__mro__}
    return find_model("KGIL").model in ancestors


def _list_undeclared_keys(config: Config, entry: ModelEntry) -> list[str]:
    """Return the keys that the user set, and that neither RecBole nor the model declares."""
    known = {*config.internal_config_dict, *RECBOLE_KEYS, *entry.options.model_fields}
    known.update(*config.parameters.values())
    return [
        key for key in config.file_config_dict | config.variable_config_dict if key not in known
    ]


def register_plugin_model(config: Config, model_class: type) -> ModelEntry:
    """Return the entry of KGIL or of a subclass, which is registered if it is not yet.

    A subclass may read any key of the config, so undeclared keys become its options, and are saved
    with its run.
    """
    entry = register_implicitly(model_class)
    keys = _list_undeclared_keys(config, entry)
    for key in keys:
        hint = suggest_name(key, entry.options.model_fields)
        if key not in vars(config).setdefault("reported_keys", set()):
            config.reported_keys.add(key)
            logger.warning("%s declares no option %s.%s", entry.name, key, hint)
    if entry.user_classes:
        storable = str | int | float | list | tuple | dict
        keys = [key for key in keys if key[:1].isalpha() and isinstance(config[key], storable)]
        entry = register_implicitly(model_class, dict.fromkeys(keys))
    return entry


def drop_null_defaults(config: Config) -> None:
    """Remove the keys that our YAML files set to null for a default, and that RecBole needs."""
    for key in _NON_NULL_KEYS:
        if config.external_config_dict.get(key, "") is None:
            del config.external_config_dict[key]


def _get_user_values(config: Config) -> dict[str, Any]:
    """Return the keys set in a file, a dictionary or the command line, or assigned since."""
    return {
        key: value
        for key, value in config.final_config_dict.items()
        if key in config.external_config_dict or value != config.internal_config_dict.get(key)
    }


def _read_data_options(config: Config) -> dict[str, Any]:
    """Return how RecBole reads the data, as far as our options express it, for the saved run."""
    values = {"data_path": Path(config["data_path"]).resolve().parent, **_RECBOLE_DATA_DEFAULTS}
    for key in DataOptions.model_fields.keys() & config.external_config_dict.keys() - values.keys():
        with suppress(OptionError):
            validate_options(DataOptions, {key: config[key]})
            values[key] = config[key]
    return values


def _read_options(config: Config, entry: ModelEntry) -> RunOptions:
    fields = entry.options.model_fields
    values = {
        key: value
        for key, value in _get_user_values(config).items()
        if key in fields and key not in _RECBOLE_OWNED_KEYS
    }
    values |= {key: config[key] for key in fields if key in _SHARED_KEYS or key.endswith("_FIELD")}
    values = {key: value for key, value in values.items() if key in config}
    values |= _read_data_options(config) | {"model": entry.name, "dataset": config["dataset"]}
    if values.get("train_batch_size") == FULL_BATCH_SIZE:
        values["train_batch_size"] = None
    if config["train_neg_sample_args"]["distribution"] == "none":  # RecBole's spelling of null
        values["train_neg_sample_args"] = None
    return validate_options(entry.options, values)


def _write_options(config: Config, options: RunOptions) -> None:
    """Write the effective values where RecBole's loaders, trainer and log read them."""
    exclude = {*_RECBOLE_OWNED_KEYS, "train_neg_sample_args"}
    values = options.model_dump(mode="json", exclude=exclude)
    values["train_batch_size"] = options.train_batch_size or FULL_BATCH_SIZE
    values["valid_metric"] = options.valid_metric or options.selection_metric
    defaults = {key: value for key, value in values.items() if key not in options.model_fields_set}
    config.internal_config_dict.update(defaults)
    config.final_config_dict.update(values)
    config["metrics"] = list(options.metrics)  # including valid_metric's
    config["valid_metric_bigger"] = options.selection_metric.split("@")[0] not in smaller_metrics


def sync_config_options(config: Config) -> RunOptions:
    """Return the typed options of RecBole's `config`, and write the model's defaults into it.

    Raises:
        OptionError: `config` is for a model that is not KGIL, or has an invalid value.
    """
    if not is_plugin_model(config.model_class):
        raise OptionError(
            f"This config was made for {config['model']}. Make one for the model that you build,"
            " as in Config(model=KGIL, ...)."
        )
    options = _read_options(config, register_plugin_model(config, config.model_class))
    _write_options(config, options)
    return options


def initialize_config(config: Config) -> None:
    """Fill in a new config, and check the keys that RecBole would silently ignore.

    Raises:
        OptionError: A key is unsupported or has no effect.
    """
    for key in _UNSUPPORTED_KEYS:
        if config[key]:
            raise OptionError(f"{key} is not supported by {config['model']}. Remove it.")
    options = sync_config_options(config)
    layers = config.file_config_dict, config.variable_config_dict, config.cmd_config_dict
    reject_inactive_options(options, layers)
    recbole_keys = set(config.internal_config_dict).union(*config.parameters.values())
    for key in DataOptions.model_fields.keys() & config.external_config_dict.keys() - recbole_keys:
        _check_data_option(config, key)
    _report_unread_columns(config)


def _check_data_option(config: Config, key: str) -> None:
    """Reject one of our data options, unless it has no effect or a file lists its default."""
    value, default = config[key], DataOptions.model_fields[key].default
    is_listed_default = value == default and key not in config.variable_config_dict
    if key == "dataset" or is_listed_default or value == _RECBOLE_DATA_DEFAULTS.get(key, default):
        return
    raise OptionError(
        f"{key}={value} is not supported here, where RecBole reads and splits the data."
        " Remove it, or train with recbole_kgil.run."
    )


def _report_unread_columns(config: Config) -> None:
    """Warn about columns that the user's `load_col` names, and that no model or filter reads."""
    read = {config[f"{name}_FIELD"] for name in (*_READ_FIELDS, "ENTITY_ID")}
    read.update(config["val_interval"] or (), *(config["unused_col"] or {}).values())
    for suffix, columns in (config.external_config_dict.get("load_col") or {}).items():
        if columns != "*" and (unread := [name for name in columns if name not in read]):
            message = "load_col names %s of the .%s file, which %s does not read."
            logger.warning(message, ", ".join(unread), suffix, config["model"])
