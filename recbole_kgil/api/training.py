"""Training, resuming and retraining a run."""

from pathlib import Path
from typing import Any

from recbole_kgil.api import keywords
from recbole_kgil.errors import translate_memory_errors
from recbole_kgil.logs import log_to_console
from recbole_kgil.options.resolve import ConfigFiles, merge_config_files
from recbole_kgil.store.directory import RunDirectory
from recbole_kgil.store.result import Result


@translate_memory_errors()
def run(
    model: str | None = None,
    dataset: str | None = None,
    config_files: ConfigFiles = (),
    **options: Any,
) -> Result:
    """Train a model, select on validation, and test it.

    Args:
        model: The model's name; KGIL if neither this nor a config file gives one.
        dataset: A directory under `data_path`, or a name in the catalogue; by default ml-100k.
        config_files: YAML files of options, including RecBole's. A later file takes precedence.
        options: Any option that `recbole-kgil --model=NAME --help` lists. They override the files.

    Returns:
        The validation and test metrics, and the run directory as `output_dir`.

    Raises:
        KGILError: An option or the data is invalid, `output_dir` has content, or training fails.

    Example:
        >>> result = run("KGILPlus", "ml-100k", topk=[10, 20], output_dir="first")  # doctest: +SKIP
        >>> result.test["recall@20"]  # doctest: +SKIP
    """
    run_options = keywords.resolve_run_options(
        config_files, keywords.drop_none_values(model=model, dataset=dataset) | options
    )
    with RunDirectory.create(run_options) as directory, log_to_console(run_options.show_progress):
        from recbole_kgil.runs.train import train_new_run

        return train_new_run(run_options, directory)


@translate_memory_errors()
def resume(
    run: str | Path, config_files: ConfigFiles = (), stored_data: bool = False, **options: Any
) -> Result:
    """Continue an interrupted run. Options may repeat the run's own, but not change them.

    Args:
        run: The run directory. If the run has finished, its stored result is returned.
        config_files: YAML files of options, as for `run`.
        stored_data: Use the run's stored copy of the data. Without it, a run whose data files have
            changed is refused.
        options: Only machine options may differ from the run's, such as `threads` and `gpu_id`.

    Returns:
        The result that an uninterrupted run would have had.

    Raises:
        KGILError: Another option differs, a data file has changed, or the run is locked or damaged.

    Example:
        >>> resume("first", threads=4).best_epoch  # doctest: +SKIP
    """
    from recbole_kgil.runs.train import resume_run

    return resume_run(
        RunDirectory(Path(run)), merge_config_files(config_files, options), stored_data
    )


@translate_memory_errors()
def retrain(
    run: str | Path, output_dir: str | Path, config_files: ConfigFiles = (), **options: Any
) -> Result:
    """Train again, with a run's options, on every row that it serves.

    Updates, erased users, removed items, conversion settings and business rules carry over. The
    source files are not read.

    Args:
        run: The directory of a finished run, trained or updated. It is not changed.
        output_dir: The new run directory.
        config_files: YAML files of options that replace the run's.
        options: Options that replace the run's, such as `threads`, `seed` or `epochs`. The model,
            and the options that read and filter files, cannot change.

    Returns:
        The metrics on a new split of those rows, and the new directory as `output_dir`.

    Raises:
        KGILError: `run` is unfinished or damaged, `output_dir` exists, or an option is invalid.

    Example:
        >>> retrain("day30", output_dir="retrained").test["recall@20"]  # doctest: +SKIP
    """
    overrides = merge_config_files(config_files, options)
    from recbole_kgil.runs.retrain import retrain_run

    return retrain_run(Path(run), Path(output_dir), overrides)
