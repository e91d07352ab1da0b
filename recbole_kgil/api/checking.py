"""Checking a data set without training."""

from typing import TYPE_CHECKING, Any

from recbole_kgil.api import keywords
from recbole_kgil.logs import log_to_console
from recbole_kgil.options.resolve import ConfigFiles

if TYPE_CHECKING:
    from recbole_kgil.datasets.report import Report


def check(dataset: str | None = None, config_files: ConfigFiles = (), **options: Any) -> "Report":
    """Return the counts, KG coverage and warnings of a data set, without training.

    Args:
        dataset: A directory under `data_path`, or a name in the catalogue; by default ml-100k.
        config_files: YAML files of options, as for `run`.
        options: A run's options. Those that select and filter the data apply.

    Returns:
        The counts and warnings that a run would start with.

    Raises:
        KGILError: If an option is invalid, or the files are missing or malformed.

    Example:
        >>> check("ml-100k", threshold={"rating": 4}, show_progress=False).interactions
        55375
    """
    checked = keywords.resolve_run_options(
        config_files, keywords.drop_none_values(dataset=dataset) | options
    )
    from recbole_kgil.datasets.loading import check_dataset

    with log_to_console(checked.show_progress):
        return check_dataset(checked)
