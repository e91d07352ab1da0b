"""Public functions for RecBole's own scripts."""

from pathlib import Path
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from recbole_kgil.recbole.patches import Patch
    from recbole_kgil.runs.loaders import RecBoleObjects


def plug_in() -> None:
    """Make RecBole 1.2.0 run on current libraries, and find KGIL and its subclasses by name.

    The patches last for the rest of the process. Calling it again changes nothing.

    Example:
        >>> recbole_kgil.plug_in()
        >>> from recbole.quick_start import run_recbole
        >>> run_recbole(model="KGIL", dataset="ml-100k", config_dict={"n_envs": 3})
    """
    from recbole_kgil.recbole.quick_start import install_model_finder

    for owner, name, value in list_patches():
        setattr(owner, name, value)
    install_model_finder()


def load_data_and_model(model_file: str | Path) -> "RecBoleObjects":
    """Open a run as RecBole's function of this name opens a checkpoint, without pickle.

    Args:
        model_file: A run directory: the `output_dir` of `run`, or a trainer's `saved_model_file`.

    Returns:
        config, model, dataset, train_data, valid_data, test_data. The data is the run's own copy.

    Raises:
        RunError: `model_file` is not a run directory.
        OptionError: The run's model class is not imported.

    Example:
        >>> config, model, dataset, train, valid, test = recbole_kgil.load_data_and_model("myrun")
        >>> from recbole.utils.case_study import full_sort_topk
        >>> full_sort_topk([dataset.token2id("user_id", "196")], model, test, k=10)
    """
    from recbole_kgil.runs.loaders import load_recbole_objects

    return load_recbole_objects(Path(model_file))


def _load_run_or_checkpoint(model_file: str | Path) -> tuple[Any, ...]:
    from recbole_kgil.recbole.quick_start import original_load_data_and_model

    is_run = Path(model_file).is_dir()
    return load_data_and_model(model_file) if is_run else original_load_data_and_model(model_file)


def list_patches() -> list["Patch"]:
    """Return every attribute that `plug_in` sets."""
    from recbole_kgil.recbole.patches import PATCHES
    from recbole_kgil.recbole.quick_start import iterate_patches

    return [*PATCHES, *iterate_patches(plug_in, _load_run_or_checkpoint)]
