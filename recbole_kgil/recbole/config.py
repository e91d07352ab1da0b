"""Conversion between typed options and RecBole's `Config`."""

import copy
import re
from functools import cache
from pathlib import Path
from typing import Any

import recbole_kgil.recbole.preload  # noqa: F401

# isort: split
import torch
import yaml
from recbole.config import Config

from recbole_kgil.errors import OptionError
from recbole_kgil.options.data import EvalArgs
from recbole_kgil.options.resolve import validate_options
from recbole_kgil.options.run import RunOptions
from recbole_kgil.recbole.stock_config import (
    FULL_BATCH_SIZE,
    is_plugin_model,
    register_plugin_model,
    sync_config_options,
)
from recbole_kgil.registry import get_model_class


class _ExponentLoader(yaml.SafeLoader):
    """Reads 1e-5 as a number, which YAML 1.1 does not."""


_ExponentLoader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"[-+]?[0-9.]+[eE][-+]?[0-9]+$"), list("-+0123456789.")
)


@cache
def _read_recbole_defaults(path: str) -> dict[str, Any]:
    """Return one of RecBole's packaged YAML files. Parsing them costs more than a small run."""
    return yaml.load(Path(path).read_text("utf-8"), _ExponentLoader) or {}


class KGILConfig(Config):
    """RecBole's config, built from typed `options`.

    Unlike its parent it reads no command line, evaluates no text and sets no environment variable.
    """

    restoring = False  # stored weights will be loaded, so a model can skip its initialization

    def __init__(self, options: RunOptions) -> None:
        self.options = options
        values = options.model_dump(mode="json")
        values["eval_args"] = (options.eval_args or EvalArgs()).to_recbole_dict()
        values["train_batch_size"] = options.train_batch_size or FULL_BATCH_SIZE
        values["valid_metric"] = options.selection_metric
        values["metric_decimal_place"] = 12  # RecBole's 4 would decide early stopping by rounding
        super().__init__(get_model_class(options.model), options.dataset, config_dict=values)

    def compatibility_settings(self) -> None:
        pass

    def _init_parameters_category(self) -> None:
        super()._init_parameters_category()  # copy RecBole's global lists, which loading extends
        self.parameters: dict[str, list[str]] = {
            name: list(keys) for name, keys in self.parameters.items()
        }

    def _build_yaml_loader(self) -> type[yaml.SafeLoader]:
        """Return a private loader. The parent modifies PyYAML's global one."""
        return _ExponentLoader

    def _load_cmd_line(self) -> dict[str, Any]:
        return {}

    def _convert_config_dict(self, config_dict: dict[str, Any]) -> dict[str, Any]:
        return config_dict

    def _load_internal_config_dict(self, model: str, model_class: type, dataset: str) -> None:
        super()._load_internal_config_dict(model, model_class, "sample")  # no per-dataset file

    def _update_internal_config_dict(self, file: str) -> dict[str, Any]:
        defaults = copy.deepcopy(_read_recbole_defaults(file))
        self.internal_config_dict.update(defaults)
        return defaults

    def _init_device(self) -> None:
        options, device = self.options, torch.device("cpu")
        if options.use_gpu and torch.cuda.is_available():
            if options.gpu_id >= (count := torch.cuda.device_count()):
                raise OptionError(f"gpu_id={options.gpu_id}: must be below the GPU count, {count}.")
            device = torch.device("cuda", options.gpu_id)
        self.final_config_dict.update(device=device, single_spec=True, local_rank=0)


def get_options(config: Config) -> RunOptions:
    """Return the typed options of a `KGILConfig`, or of RecBole's `Config` for a KGIL model."""
    return config.options if isinstance(config, KGILConfig) else sync_config_options(config)


def is_restoring(config: Config) -> bool:
    """Return whether stored weights will be loaded into the model that is being built."""
    return isinstance(config, KGILConfig) and config.restoring


def to_kgil_config(config: Config, model_class: type | None = None) -> KGILConfig:
    """Return the config that `recbole_kgil.run` would build for the same options and device.

    Args:
        config: RecBole's config or a `KGILConfig`.
        model_class: The class that is trained. It may be a subclass of the config's model, and a
            run is then saved under the subclass's name.
    """
    options = get_options(config)
    if model_class and model_class is not config.model_class and is_plugin_model(model_class):
        entry = register_plugin_model(config, model_class)
        added = {key: config[key] for key in entry.options.model_fields if key in config}
        values = added | options.model_dump(mode="json") | {"model": entry.name}
        options = validate_options(entry.options, values)
    elif isinstance(config, KGILConfig):
        return config
    converted = KGILConfig(options)
    for key in "device", "NEG_PREFIX", "tail_ratio":
        converted[key] = config[key]
    return converted
