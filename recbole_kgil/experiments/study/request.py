"""Validation of a study's options and of each variant's, before PyTorch or the data is loaded."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

from typing_extensions import TypedDict

from recbole_kgil.errors import OptionError, RunError, suggest_name
from recbole_kgil.experiments.study.plan import Cell, plan_cells
from recbole_kgil.experiments.study.variants import OptionLayer, Variant, build_variants
from recbole_kgil.experiments.tune.space import Space, build_default_space, read_space
from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.experiments import StudyOptions, check_test_metric, pop_options
from recbole_kgil.options.resolve import ConfigFiles, read_layers
from recbole_kgil.options.run import RunOptions
from recbole_kgil.store import records
from recbole_kgil.store.directory import check_path_unused

STUDY_FILE = "study.json"
_SHARED_OPTIONS = *DataOptions.model_fields, "metrics", "topk", "selection_metric", "fold_in_valid"
_TEMPORAL_SPLIT = {"order": "TO", "group_by": None, "split": {"RS": [8, 1, 1]}}


class StudyIdentity(TypedDict):
    """The keys of study.json that identify the study of a directory, in every format."""

    kind: str
    dataset: str


class StudyRequest(NamedTuple):
    """A validated study."""

    study_options: StudyOptions
    variants: list[Variant]
    run_options: RunOptions  # the first variant's; its data, metrics and output_dir are shared
    metric: str  # of the tests, the figure and the verdict
    cells: list[Cell]
    spaces: dict[str, Space]  # by label; empty without a tuning budget

    @property
    def seeds(self) -> range:
        return range(self.run_options.seed, self.run_options.seed + self.study_options.seed_count)


def _require_same_data(variants: list[Variant]) -> None:
    first = variants[0].resolve_options()
    for variant in variants[1:]:
        options = variant.resolve_options()
        for name in _SHARED_OPTIONS:
            expected, actual = getattr(first, name, False), getattr(options, name, False)
            if expected != actual:
                raise OptionError(
                    f"{variants[0].label} has {name}={expected}, but {variant.label} has {actual}."
                    " All models of a study must share their data and metrics."
                )


def _require_matching_directory(directory: Path, identity: StudyIdentity) -> None:
    if not (directory / STUDY_FILE).exists():
        check_path_unused(directory)
    elif (stored := records.load_record(directory / STUDY_FILE, StudyIdentity)) != identity:
        raise RunError(
            f"{directory} contains the {stored['kind']} study of {stored['dataset']}, and is never"
            " overwritten. Choose another output_dir; studies with one --cache_dir share runs."
        )


def _build_spaces(
    options: StudyOptions, variants: list[Variant], cells: list[Cell]
) -> dict[str, Space]:
    """Return each variant's search space, without what the user sets or the study varies."""
    files = options.params_files or {}
    names = {variant.label for variant in variants} | {variant.model for variant in variants}
    if unknown := sorted(files.keys() - names):
        hint = suggest_name(unknown[0], names)
        raise OptionError(f"params_files names {unknown[0]}, which is not in the study.{hint}")
    spaces = {}
    for variant in variants:
        base = variant.resolve_options()
        varied = {name for cell in cells if cell.variant is variant for name in cell.changes}
        pinned = varied | variant.explicit_settings.keys()
        if path := files.get(variant.label, files.get(base.model)):
            spaces[variant.label] = read_space(path, base)
            if conflicts := sorted(pinned & spaces[variant.label].keys()):
                raise OptionError(
                    f"{path} searches {conflicts[0]}, which is set for {variant.label}."
                )
        else:
            spaces[variant.label] = build_default_space(base, pinned)
    return spaces


def _read_layers(config_files: ConfigFiles, overrides: Mapping[str, Any]) -> list[OptionLayer]:
    paths = [config_files] if isinstance(config_files, str | Path) else list(config_files)
    *files, flags = read_layers(paths, overrides)
    if "model" in flags:
        if "models" in flags:
            raise OptionError("Give model or models, not both.")
        flags["models"] = flags.pop("model")
    dataset = flags.get("dataset", "")
    if isinstance(dataset, list | tuple) or "," in str(dataset):
        raise OptionError(
            f"dataset={dataset}: a study takes one data set. Run it once for each, and join the"
            " results with `recbole-kgil table DIRECTORY DIRECTORY`."
        )
    return [*map(OptionLayer, map(Path, paths), files), OptionLayer(None, flags)]


def build_study_request(config_files: ConfigFiles, overrides: Mapping[str, Any]) -> StudyRequest:
    """Validate the options of a study, and plan its cells.

    Args:
        config_files: YAML files of options. One that names a model applies only to that model.
        overrides: Options that take precedence over the files.

    Raises:
        OptionError: An option is invalid, has no effect, or makes the variants incomparable.
        RunError: `output_dir` contains something other than this study.
    """
    layers = _read_layers(config_files, overrides)
    options = pop_options(StudyOptions, *(layer.values for layer in layers))
    if options.kind == "backtest":
        layers.insert(0, OptionLayer(None, {"eval_args": _TEMPORAL_SPLIT}))
    variants = build_variants(options, layers)
    _require_same_data(variants)
    base = variants[0].resolve_options()
    if base.seed + options.seed_count > 2**32:
        raise OptionError(f"seed={base.seed} plus seeds={options.seed_count} exceeds 4294967296.")
    if base.output_dir is not None:
        identity: StudyIdentity = {"kind": options.kind, "dataset": base.dataset}
        _require_matching_directory(base.output_dir, identity)
    metric = base.selection_metric
    if options.test_metric is not None:
        metric = check_test_metric(options.test_metric, base.metrics, base.topk)
    cells = plan_cells(options, variants)
    spaces = _build_spaces(options, variants, cells) if options.trials > 1 else {}
    return StudyRequest(options, variants, base, metric, cells, spaces)
