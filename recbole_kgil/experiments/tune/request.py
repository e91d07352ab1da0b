"""Validation of a search's options, before PyTorch or the data is loaded."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

from recbole_kgil.errors import OptionError, RunError
from recbole_kgil.experiments.tune.journal import BEST_RUN_DIRECTORY, JOURNAL_FILE, Journal
from recbole_kgil.experiments.tune.space import (
    build_default_space,
    count_distinct_trials,
    read_space,
)
from recbole_kgil.options.experiments import TuneOptions, pop_options
from recbole_kgil.options.resolve import (
    ConfigFiles,
    merge_layers,
    read_layers,
    reject_inactive_options,
)
from recbole_kgil.options.run import MACHINE_OPTIONS, PATH_OPTIONS, RunOptions
from recbole_kgil.registry import resolve_options
from recbole_kgil.store.directory import RunDirectory, check_path_unused

GRACE_VALIDATIONS = 3


class TuneRequest(NamedTuple):
    """A validated search."""

    tune_options: TuneOptions
    run_options: RunOptions  # the base configuration; its output_dir is the search's
    journal: Journal
    finished_directory: Path | None  # set if `resume` names a finished search


def _create_journal(options: TuneOptions, base: RunOptions, pinned: set[str]) -> Journal:
    if options.params_file:
        space = read_space(options.params_file, base)
    elif not (space := build_default_space(base, pinned)):
        raise OptionError(
            f"Every option in the search space of {base.model} is set. Give --params_file."
        )
    grace_epochs = options.grace_epochs or GRACE_VALIDATIONS * base.eval_step
    includes_base = options.params_file is None
    return Journal(base.dump_settings(), "", space, includes_base, options.trials, grace_epochs)


def _resume_journal(stored: Journal, options: TuneOptions, base: RunOptions) -> Journal:
    original = resolve_options((), stored.settings)
    changed = [
        name
        for name, value in base
        if value != getattr(original, name, None) and name not in MACHINE_OPTIONS + PATH_OPTIONS
    ]
    if options.params_file and read_space(options.params_file, base) != stored.space:
        changed.append("params_file")
    if options.grace_epochs not in (None, stored.grace_epochs):
        changed.append("grace_epochs")
    if changed:
        raise OptionError(
            f"{base.output_dir} contains a search with a different {changed[0]}, which cannot"
            " change on resume. Omit it, or choose another output_dir."
        )
    budget = options.trials if "trials" in options.model_fields_set else stored.budget
    return replace(stored, budget=budget)


def build_tune_request(
    config_files: ConfigFiles, overrides: Mapping[str, Any], resume: Path | None
) -> TuneRequest:
    """Validate the options of a new or resumed search.

    Args:
        config_files: YAML files of options.
        overrides: Options that take precedence over the files.
        resume: A search directory to continue. An `output_dir` with a search is resumed too.

    Raises:
        OptionError: An option is invalid, or differs from that of the resumed search.
        RunError: `resume` has no search, or `output_dir` contains something else.
    """
    layers = read_layers(config_files, overrides)
    values = merge_layers(layers)
    options = pop_options(TuneOptions, values)
    if resume is not None:
        if not (resume / JOURNAL_FILE).exists():
            raise RunError(f"{resume / JOURNAL_FILE} is missing. Name a directory that tune wrote.")
        values["output_dir"] = resume
    directory = values.get("output_dir")
    if isinstance(directory, str | Path) and Path(directory, JOURNAL_FILE).exists():
        stored = Journal.load_from(Path(directory))
        base = resolve_options((), stored.settings | values)
        journal = _resume_journal(stored, options, base)
    else:
        base = resolve_options((), values)
        reject_inactive_options(base, layers)
        if base.output_dir is not None:
            check_path_unused(base.output_dir)
        journal = _create_journal(options, base, set(values))
    budget = count_distinct_trials(journal.space, journal.includes_base, journal.budget)
    is_tested = (
        resume is not None and RunDirectory(resume / BEST_RUN_DIRECTORY).result_path.exists()
    )
    finished_directory = resume if is_tested and budget <= len(journal.trials) else None
    return TuneRequest(options, base, replace(journal, budget=budget), finished_directory)
