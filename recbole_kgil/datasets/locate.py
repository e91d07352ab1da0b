"""Resolving a data set's name to its directory."""

from pathlib import Path

from recbole_kgil.datasets.catalogue import CATALOGUE
from recbole_kgil.datasets.download import download_dataset
from recbole_kgil.errors import DataError, suggest_name
from recbole_kgil.options.data import DataOptions
from recbole_kgil.options.resolve import find_recbole_directory

BUNDLED_DATASET = "ml-100k"


def locate_dataset(options: DataOptions, show_progress: bool = True) -> Path:
    """Find `options.dataset` under `data_path`, else in RecBole, else in the catalogue.

    Raises:
        DataError: If it is in none of them, or its download fails.
    """
    name, root = options.dataset, options.data_path
    if (root / name).is_dir():
        return root / name
    if name == BUNDLED_DATASET:
        return find_recbole_directory() / "dataset_example" / BUNDLED_DATASET
    if name in CATALOGUE:
        return download_dataset(name, show_progress)
    local = [path.name for path in root.glob("[!.]*") if path.is_dir()]
    public = [BUNDLED_DATASET, *CATALOGUE]
    raise DataError(
        f"There is no directory {root / name}, and {name} is not in the catalogue"
        f" ({', '.join(public)}).{suggest_name(name, public + local)}"
    )
