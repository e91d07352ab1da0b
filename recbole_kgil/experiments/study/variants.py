"""The variants of a study: each is a model with its own layers of options."""

from collections import Counter
from collections.abc import Container, Iterator
from pathlib import Path
from typing import Any, NamedTuple, get_args

from recbole_kgil.errors import OptionError, suggest_name
from recbole_kgil.experiments.tune.space import get_root_option
from recbole_kgil.options.experiments import StudyOptions
from recbole_kgil.options.recbole_keys import drop_recbole_keys
from recbole_kgil.options.resolve import merge_layers, reject_inactive_options
from recbole_kgil.options.run import RunOptions
from recbole_kgil.registry import find_model, resolve_options

DEFAULT_MODELS = ["KGIL", "KGILPlus"]
DEFAULT_MODELS_BY_KIND = {
    "compare": [*DEFAULT_MODELS, "LightGCN", "KGIN"],
    "backtest": ["KGILPlus"],
}


class OptionLayer(NamedTuple):
    """Options from one source. A layer that names a model applies only to that model."""

    path: Path | None  # None unless the source is a file
    values: dict[str, Any]

    @property
    def model(self) -> str | None:
        return find_model(str(self.values["model"])).name if "model" in self.values else None

    def drop_options(self, names: Container[str]) -> "OptionLayer":
        kept = {k: value for k, value in self.values.items() if get_root_option(k) not in names}
        return OptionLayer(self.path, kept)


class Variant(NamedTuple):
    """A labelled model, which is one row of a study's tables."""

    label: str
    layers: list[OptionLayer]  # what the user set; the rest are the model's defaults

    @property
    def explicit_settings(self) -> dict[str, Any]:
        return merge_layers(layer.values for layer in self.layers)

    @property
    def model(self) -> str:
        return self.explicit_settings["model"]

    def resolve_options(self, **changes: Any) -> RunOptions:
        """Return the validated options with `changes`, or raise `OptionError` with the label."""
        try:
            return resolve_options((), merge_layers([self.explicit_settings, changes]))
        except OptionError as error:
            raise OptionError(f"{self.label}: {error}") from None


def _build_variant(
    label: str,
    model: str,
    layers: list[OptionLayer],
    model_layer: OptionLayer | None,
    overrides: dict[str, Any] = {},
) -> Variant:
    """Combine `model_layer`, `overrides`, and those shared options that `model` has."""
    given = {get_root_option(name) for layer in layers for name in layer.values}
    unknown = given - find_model(model).options.model_fields.keys()
    applicable = [
        layer if layer is model_layer else layer.drop_options(unknown)
        for layer in layers
        if layer is model_layer or layer.model is None
    ]
    return Variant(label, [*applicable, OptionLayer(None, overrides | {"model": model})])


def _build_model_variants(model: str, count: int, layers: list[OptionLayer]) -> Iterator[Variant]:
    """Yield one variant for each config file of `model`, labelled by file name if several."""
    files = [layer for layer in layers if layer.model == model]
    if count > max(len(files), 1):
        raise OptionError(
            f"models names {model} {count} times. Give each its own config file, or name them in"
            f" variants, as in {{{model}-2: {{model: {model}, learning_rate: 0.01}}}}."
        )
    if len(files) < 2:
        yield _build_variant(model, model, layers, files[0] if files else None)
        return
    stems = {layer.path.stem for layer in files if layer.path}
    for layer in files:
        assert layer.path is not None
        name = layer.path.stem if len(stems) == len(files) else layer.path.as_posix()
        yield _build_variant(f"{model} ({name})", model, layers, layer)


def _build_labelled_variant(
    label: str, overrides: dict[str, Any], layers: list[OptionLayer]
) -> Variant:
    """Apply `overrides` on top of the model's config file, if it has exactly one."""
    model = OptionLayer(None, overrides).model
    if model is None:
        raise OptionError(f"The variant {label} names no model. Add one, as in model: KGIL.")
    files = [layer for layer in layers if layer.model == model]
    return _build_variant(label, model, layers, files[0] if len(files) == 1 else None, overrides)


def _build_recipe_variants(variants: list[Variant], layers: list[OptionLayer]) -> Iterator[Variant]:
    """Yield a loss=softmax variant of each model, without its file tuned for another loss."""
    resolved = [variant.resolve_options() for variant in variants]
    with_softmax = {each.model for each in resolved if getattr(each, "loss", None) == "softmax"}
    for model in dict.fromkeys(options.model for options in resolved):
        loss = find_model(model).options.model_fields.get("loss")
        if model not in with_softmax and loss and "softmax" in get_args(loss.annotation):
            yield _build_variant(f"{model} + recipe", model, layers, None, {"loss": "softmax"})


def _require_all_used(layers: list[OptionLayer], variants: list[Variant]) -> None:
    models = {variant.model for variant in variants}
    known = {name for model in models for name in find_model(model).options.model_fields}
    for layer in layers:
        if layer.model is None:
            try:
                names = set(map(get_root_option, drop_recbole_keys(layer.values, known)))
            except ValueError as error:
                raise OptionError(f"{error}.") from None
            if unknown := sorted(names - known):
                hint = suggest_name(unknown[0], known | StudyOptions.model_fields.keys())
                raise OptionError(f"No model of the study has the option {unknown[0]}.{hint}")
        elif layer.model not in models:
            raise OptionError(f"{layer.path} is for {layer.model}, which is not in --models.")


def _require_effect(variants: list[Variant]) -> None:
    """Reject an inactive option, unless it is shared and is active in another variant."""
    active: set[str] = set()
    for variant in variants:
        options = variant.resolve_options()
        active |= type(options).model_fields.keys() - options.find_inactive_options().keys()
    for variant in variants:
        exempt = active & variant.resolve_options().find_inactive_options().keys()
        layers = [layer if layer.model else layer.drop_options(exempt) for layer in variant.layers]
        options = Variant(variant.label, layers).resolve_options()
        reject_inactive_options(options, [layer.values for layer in layers])


def build_variants(study: StudyOptions, layers: list[OptionLayer]) -> list[Variant]:
    """Return the variants of `study.models`, then of `study.variants`, then of `with_recipe`.

    Raises:
        OptionError: A label repeats, or an option or a config file applies to no variant.
    """
    uses_defaults = not (study.models or study.variants)
    names = study.models or []
    if uses_defaults:
        names = DEFAULT_MODELS_BY_KIND.get(study.kind, DEFAULT_MODELS)
    variants: list[Variant] = []
    for model, count in Counter(find_model(name).name for name in names).items():
        variants += _build_model_variants(model, count, layers)
    for label, overrides in (study.variants or {}).items():
        variants.append(_build_labelled_variant(label, overrides, layers))
    _require_all_used(layers, variants)
    adds_recipe_by_default = uses_defaults and study.kind == "compare"
    if study.with_recipe or (study.with_recipe is None and adds_recipe_by_default):
        added = list(_build_recipe_variants(variants, layers))
        if study.with_recipe and not added:
            raise OptionError(
                "with_recipe adds nothing: no model of the study can change to loss=softmax."
            )
        variants += added
    for label, count in Counter(variant.label for variant in variants).items():
        if count > 1:
            raise OptionError(f"Two variants have the label {label}. Give one another label.")
    _require_effect(variants)
    return variants
