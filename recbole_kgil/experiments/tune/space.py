"""Hyperparameter search spaces: from RecBole's parameter file, from YAML, or a model's default."""

import math
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, NamedTuple, get_args

from recbole_kgil.errors import OptionError, suggest_name
from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.kgil import KGILOptions, RecipeOptions
from recbole_kgil.options.listing import format_value
from recbole_kgil.options.resolve import list_constraints, merge_layers, validate_options
from recbole_kgil.options.run import MACHINE_OPTIONS, PATH_OPTIONS, RANKING_OPTIONS, RunOptions
from recbole_kgil.options.yaml_files import parse_yaml, read_options_text

AxisKind = Literal["choice", "uniform", "quniform", "loguniform"]

RESOLUTION = 1000  # minimum number of distinct values in a real-valued range, after rounding
# The options that all runs of a search or a study share.
FIXED_OPTIONS = {*DataOptions.model_fields, *RANKING_OPTIONS, *MACHINE_OPTIONS, *PATH_OPTIONS}
FIXED_OPTIONS |= {"model", "valid_metric"}


class Axis(NamedTuple):
    """The values that one hyperparameter may take."""

    kind: AxisKind
    values: list[Any]  # the choices; or low, high and, for quniform, the step
    is_integer: bool = False

    @property
    def size(self) -> float:
        if self.kind == "quniform":
            low, high, step = self.values
            return round((high - low) / step) + 1
        if self.kind == "choice":
            return len(self.values)
        low, high = self.values
        return high - low + 1 if self.is_integer or low == high else RESOLUTION


Space = dict[str, Axis]  # by option name; a dotted name addresses a nested option


def get_root_option(name: str) -> str:
    """Return the top-level option of a dotted name."""
    return name.partition(".")[0]


def get_setting(settings: Mapping[str, Any], name: str) -> Any:
    """Return the value at a possibly dotted `name`, or None if it is not set."""
    value: Any = settings
    for key in name.split("."):
        value = value.get(key) if isinstance(value, Mapping) else None
    return value


def _parse_yaml_axes(document: Any, source: str) -> Iterator[tuple[str, str, Any]]:
    if not isinstance(document, dict):
        raise OptionError(f"{source} must contain lines of the form `option: [A, B]`.")
    for name, axis in document.items():
        if isinstance(axis, dict) and len(axis) != 1:
            raise OptionError(f"{source}: {name} must be a list, or like {{uniform: [0, 1]}}.")
        kind, values = next(iter(axis.items())) if isinstance(axis, dict) else ("choice", axis)
        yield str(name), str(kind).lower(), values if isinstance(values, list) else [values]


def _parse_recbole_axes(text: str, source: str) -> Iterator[tuple[str, str, Any]]:
    """Parse RecBole's `name kind values` lines, whose loguniform bounds are natural logarithms."""
    for line_number, line in enumerate(text.splitlines(), 1):
        if not (fields := line.partition("#")[0].split(maxsplit=2)):
            continue
        location = f"{source}, line {line_number}"
        if len(fields) < 3:
            raise OptionError(f"{location}: must be like `n_layers choice [1,2]`.")
        name, kind = fields[0], fields[1].lower()
        listed = " ".join(fields[2].split()).rstrip(",")
        values = parse_yaml(listed if listed[:1] == "[" else f"[{listed.strip('()')}]", location)
        if kind == "loguniform":
            bounds = _parse_bounds(values, 2, f"{location}: {name}")
            if max(map(abs, bounds)) > 30 or 0 < bounds[0] <= bounds[1] < 1:
                raise OptionError(
                    f"{location}: in this format loguniform takes natural logarithms, as in -8,0."
                    " For plain bounds, use a .yaml file."
                )
            values = [math.exp(bound) for bound in bounds]
        yield name, kind, values


def _parse_bounds(values: Any, count: int, location: str) -> list[float]:
    try:
        bounds = [float(value) for value in values]
    except (TypeError, ValueError):
        bounds = []
    if len(bounds) != count or not all(abs(n) < 1e15 for n in bounds) or bounds[0] > bounds[1]:
        raise OptionError(f"{location} needs low, high{', step' if count == 3 else ''}.")
    return bounds


def _validate_stage_value(name: str, value: Any, source: str) -> Any:
    """Validate `channel_options.STAGE.OPTION` against the typed options of that stage."""
    from recbole_kgil.scoring.channels import CHANNELS  # deferred: these import the kernels
    from recbole_kgil.scoring.rerankers import RERANKERS
    from recbole_kgil.scoring.retriever import RETRIEVERS

    stages: dict[str, Any] = {**CHANNELS, **RETRIEVERS, **RERANKERS}
    _, stage, option = name.split(".", 2)
    if stage not in stages:
        raise OptionError(
            f"{source}: {name}: {stage} is not registered.{suggest_name(stage, stages)}"
        )
    try:
        options = validate_options(stages[stage].Options, {option: value})
    except OptionError as error:
        raise OptionError(f"{source}: channel_options.{stage}: {error}") from None
    return options.model_dump(mode="json")[option]


def validate_value(base: RunOptions, name: str, value: Any, source: str) -> Any:
    """Return `value` as the option `name` parses it, so that an invalid one fails early.

    Raises:
        OptionError: The option is unknown or rejects `value`. The message starts with `source`.
    """
    if get_root_option(name) == "channel_options" and name.count(".") >= 2:
        value = _validate_stage_value(name, value, source)
    errors = []
    for settings in {}, base.dump_settings():  # some values are valid only beside other options
        try:
            options = validate_options(type(base), merge_layers([settings, {name: value}]))
            return get_setting(options.dump_settings(), name)
        except OptionError as error:
            errors.append(error)
    raise OptionError(f"{source}: {errors[0]}")


def _build_axis(base: RunOptions, name: str, kind: Any, values: Any, source: str) -> Axis:
    location = f"{source}: {name}"
    if get_root_option(name) in FIXED_OPTIONS:
        raise OptionError(
            f"{location} cannot be searched: all trials must share their data and metrics."
        )
    kinds = get_args(AxisKind)
    if kind not in kinds:
        raise OptionError(
            f"{location}: {kind} is not one of {', '.join(kinds)}.{suggest_name(kind, kinds)}"
        )
    if kind != "choice":
        return _build_range_axis(base, name, kind, values, source)
    if not values or not isinstance(values, list):
        raise OptionError(f"{location} needs a list of choices.")
    choices = [validate_value(base, name, value, source) for value in values]
    return Axis(
        kind, [value for index, value in enumerate(choices) if value not in choices[:index]]
    )


def _is_integer_option(base: RunOptions, name: str, low: float, high: float) -> bool:
    if field := type(base).model_fields.get(name):
        types = list_constraints(field.annotation)
        return int in types and float not in types
    try:  # a nested option has no field: test whether it accepts a fraction inside the range
        validate_value(base, name, low + (high - low) / math.pi, name)
    except OptionError:
        return True
    return False


def _build_range_axis(
    base: RunOptions, name: str, kind: AxisKind, values: Any, source: str
) -> Axis:
    location = f"{source}: {name}"
    low, high, *steps = _parse_bounds(values, 3 if kind == "quniform" else 2, location)
    is_integer = _is_integer_option(base, name, low, high)
    if steps:
        (step,) = steps
        if step < 1e-12:
            raise OptionError(f"{location}: step={step:g} must be above 0.")
        if is_integer and not step.is_integer():
            raise OptionError(f"{location} is an integer, so step={step:g} must be one too.")
        first, last = _round_inward(low / step, high / step)  # multiples of step, as in RecBole
        low, high = round(first * step, 12), round(last * step, 12)
        steps = [int(step) if is_integer else step]
    if kind == "loguniform" and low <= 0:
        raise OptionError(f"{location}: the bounds of loguniform must be above 0.")
    if is_integer:
        low, high = _round_inward(low, high)
    if low > high:
        raise OptionError(f"{location}: no value lies between its bounds.")
    for bound in low, high:
        if type(validate_value(base, name, bound, source)) is not (int if is_integer else float):
            raise OptionError(f"{location} is not numeric: give it choices instead of a range.")
    return Axis(kind, [low, high, *steps], is_integer)


def _round_inward(low: float, high: float) -> tuple[int, int]:
    return math.ceil(low - 1e-9), math.floor(high + 1e-9)


def read_space(path: Path, base: RunOptions) -> Space:
    """Read and validate a parameter file.

    Args:
        path: A `.yaml` or `.yml` file; any other suffix is read as RecBole's format.
        base: The options that all trials start from.

    Raises:
        OptionError: The file is malformed, or names an option or a value that cannot be searched.
    """
    text, source = read_options_text(path), str(path)
    if path.suffix.lower() in (".yaml", ".yml"):
        axes = _parse_yaml_axes(parse_yaml(text, source), source)
    else:
        axes = _parse_recbole_axes(text, source)
    space = Space()
    for name, kind, values in axes:
        if name in space:
            raise OptionError(f"{source} repeats {name}.")
        space[name] = _build_axis(base, name, kind, values, source)
    if not space:
        raise OptionError(f"{source} names no option to search.")
    for name, cause in base.find_inactive_options().items():
        if name in map(get_root_option, space) and cause not in space:
            setting = format_value(getattr(base, cause))
            raise OptionError(f"{source}: {name} has no effect with {cause}={setting}. Remove it.")
    return space


def _get_declared_space(base: RunOptions) -> dict[str, Any]:
    """Return `SEARCH_SPACE`. A baseline with loss=softmax also gets KGIL's recipe axes."""
    if not (isinstance(base, RecipeOptions) and base.loss == "softmax") or base.has_default("loss"):
        return base.SEARCH_SPACE
    recipe_options = RecipeOptions.model_fields.keys() - RunOptions.model_fields.keys()
    recipe_options.add("learning_rate")
    axes = {name: axis for name, axis in KGILOptions.SEARCH_SPACE.items() if name in recipe_options}
    return base.SEARCH_SPACE | axes


def build_default_space(base: RunOptions, pinned: set[str]) -> Space:
    """Return the model's space without the `pinned` and inactive options. It may be empty."""
    source = f"the search space of {base.model}"
    searchable = type(base).model_fields.keys() - base.find_inactive_options().keys()
    settings = base.dump_settings()

    def is_pinned(name: str) -> bool:
        is_set = get_root_option(name) in pinned and get_setting(settings, name) is not None
        return name in pinned or is_set

    return {
        name: _build_axis(base, name, kind, values, source)
        for name, kind, values in _parse_yaml_axes(_get_declared_space(base), source)
        if get_root_option(name) in searchable and not is_pinned(name)
    }


def count_distinct_trials(space: Space, includes_base: bool, budget: int) -> int:
    """Return `budget`, or the number of distinct configurations if that is lower."""
    size = math.prod(axis.size for axis in space.values()) if space else 0
    return int(min(budget, size + includes_base))
