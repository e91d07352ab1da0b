"""The cells that each kind of study runs, and the reference cell of each."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from recbole_kgil.errors import OptionError, suggest_name
from recbole_kgil.experiments.study.variants import Variant
from recbole_kgil.experiments.tune.space import (
    FIXED_OPTIONS,
    get_root_option,
    get_setting,
    validate_value,
)
from recbole_kgil.options.experiments import StudyOptions
from recbole_kgil.options.listing import format_value
from recbole_kgil.options.run import RunOptions

NOISE_PARTS = {
    "tails": "tails replaced",
    "triplets": "false triplets added",
    "interactions": "interactions added",
}


class Perturbation(NamedTuple):
    """A seeded change to the training data."""

    kind: str  # a key of NOISE_PARTS, or "shuffle"
    rate: float = 1.0


class Cell(NamedTuple):
    """One setting of one variant, which runs once for each seed."""

    variant: Variant
    part: str = ""  # one table, and one panel of the figure
    setting: str = ""
    changes: dict[str, Any] = {}
    perturbation: Perturbation | None = None
    is_reference: bool = False  # for the variant's other settings in this part

    @property
    def description(self) -> str:
        return self.variant.label + (f", {self.part}: {self.setting}" if self.part else "")


def _format_setting(value: Any) -> str:
    return f"{value:.12g}" if isinstance(value, float) else format_value(value)


def _validate_value(variant: Variant, name: str, value: Any) -> Any:
    return validate_value(variant.resolve_options(), name, value, variant.label)


def _parse_option_name(ablation: str) -> str:
    return ablation.partition("=")[0].strip()


def _is_active(options: RunOptions, name: str) -> bool:
    """Return whether the model has the option `name`, and it has an effect."""
    root = get_root_option(name)
    return root in type(options).model_fields and root not in options.find_inactive_options()


def _generate_ablated_cells(variant: Variant, study: StudyOptions) -> Iterator[Cell]:
    options = variant.resolve_options()
    settings = options.dump_settings()
    switches = [switch for switch in options.ABLATIONS if settings.get(switch)]
    for ablation in dict.fromkeys(study.ablate or switches):
        name = _parse_option_name(ablation)
        if not _is_active(options, name):
            continue
        current = get_setting(settings, name)
        if "=" in ablation:
            value = _validate_value(variant, name, ablation.partition("=")[2].strip())
        elif isinstance(current, bool | int | float):
            value = _validate_value(variant, name, 0)
        else:
            raise OptionError(f"ablate={name} is not a boolean or a number: give {name}=VALUE.")
        if value != current:
            label = f"{name}={_format_setting(value)}"
            if value is False:
                label = options.ABLATIONS.get(name, label)
            yield Cell(variant, "variant", label, {name: value})
        elif len(study.models or ()) + len(study.variants or ()) == 1:
            raise OptionError(f"{variant.label} has {name}={_format_setting(value)} already.")


def _plan_ablation(variant: Variant, study: StudyOptions) -> Iterator[Cell]:
    if cells := list(_generate_ablated_cells(variant, study)):
        yield Cell(variant, "variant", "full model", is_reference=True)
        yield from cells


def _plan_sensitivity(variant: Variant, study: StudyOptions) -> Iterator[Cell]:
    options = variant.resolve_options()
    sweeps = study.sweep or {name: list(sweep.values) for name, sweep in options.SWEEPS.items()}
    for name, swept in sweeps.items():
        if not _is_active(options, name):
            continue
        part = options.SWEEPS[name].label if name in options.SWEEPS else name
        current = get_setting(options.dump_settings(), name)
        values = [current, *(_validate_value(variant, name, value) for value in swept)]
        if all(isinstance(value, int | float) for value in values):
            values.sort()
        for label, value in {_format_setting(value): value for value in values}.items():
            changes = {} if value == current else {name: value}
            yield Cell(variant, part, label, changes, is_reference=not changes)


def _plan_noise(variant: Variant, study: StudyOptions) -> Iterator[Cell]:
    for kind in dict.fromkeys(study.noise_kinds):
        if kind == "interactions" or variant.resolve_options().needs_kg:
            part = NOISE_PARTS[kind]
            yield Cell(variant, part, "0%", is_reference=True)
            for rate in sorted(set(study.rates)):
                yield Cell(variant, part, f"{100 * rate:g}%", perturbation=Perturbation(kind, rate))


def _plan_kg_value(variant: Variant, _: StudyOptions) -> Iterator[Cell]:
    options = variant.resolve_options()
    if options.needs_kg:
        yield Cell(variant, "graph", "true KG", is_reference=True)
        yield Cell(variant, "graph", "shuffled KG", perturbation=Perturbation("shuffle"))
        if "use_kg" in type(options).model_fields:
            yield Cell(variant, "graph", "no KG", {"use_kg": False})


def _require_variable_options(names: Iterable[str], variants: list[Variant]) -> None:
    known = {name for variant in variants for name in type(variant.resolve_options()).model_fields}
    for name in map(get_root_option, names):
        if name not in known:
            raise OptionError(
                f"No model of the study has the option {name}.{suggest_name(name, known)}"
            )
        if name in FIXED_OPTIONS:
            raise OptionError(
                f"{name} cannot be varied: all runs must share their data and metrics."
            )


# For each kind: its planner, and the error for a variant that gets no cell.
_PLANNERS = {
    "ablation": (_plan_ablation, "has no component to remove. Name one, as in --ablate=OPTION"),
    "sensitivity": (_plan_sensitivity, "has nothing to sweep. Give --sweep='{OPTION: [1, 2]}'"),
    "noise": (_plan_noise, "reads no KG, so noise in the KG does not apply to it"),
    "kg-value": (_plan_kg_value, "reads no KG, so kg-value does not apply to it"),
}


def plan_cells(study: StudyOptions, variants: list[Variant]) -> list[Cell]:
    """Return the cells of `study`. Without reference cells, the reference is the first variant.

    Raises:
        OptionError: The study does not apply to a variant, or varies a fixed or unknown option.
    """
    if study.kind not in _PLANNERS:
        return [Cell(variant) for variant in variants]
    varied = [*map(_parse_option_name, study.ablate or ()), *(study.sweep or ())]
    _require_variable_options(varied, variants)
    plan_variant, problem = _PLANNERS[study.kind]
    cells = []
    for variant in variants:
        if not (variant_cells := list(plan_variant(variant, study))):
            raise OptionError(f"{variant.label} {problem}.")
        cells += variant_cells
    return cells
