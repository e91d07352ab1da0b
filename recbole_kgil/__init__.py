"""KGIL (Knowledge Graph Invariant Learning) for RecBole."""

import os
from pkgutil import resolve_name
from typing import TYPE_CHECKING

from recbole_kgil.api.checking import check
from recbole_kgil.api.converting import convert
from recbole_kgil.api.evaluation import evaluate, report
from recbole_kgil.api.experiments import reproduce, study, table, tune
from recbole_kgil.api.plugin import load_data_and_model, plug_in
from recbole_kgil.api.serving import (
    audience,
    audit,
    explain,
    export,
    load,
    recommend,
    score,
    serve,
    update,
)
from recbole_kgil.api.training import resume, retrain, run
from recbole_kgil.errors import DataError, KGILError, OptionError, RunError, TrainingError
from recbole_kgil.experiments.study.findings import Study
from recbole_kgil.experiments.tune.journal import Search, Trial
from recbole_kgil.registry import register
from recbole_kgil.store.result import Result
from recbole_kgil.version import __version__ as __version__

if TYPE_CHECKING:
    from recbole_kgil.models.kgil import KGIL
    from recbole_kgil.models.kgilplus import KGILPlus
    from recbole_kgil.serving.explaining import Explanation
    from recbole_kgil.serving.recommender import Recommender
    from recbole_kgil.serving.updating import Update
    from recbole_kgil.training.kgil import KGILTrainer
    from recbole_kgil.training.kgilplus import KGILPlusTrainer

# OpenMP reads this when PyTorch loads. With its default busy-wait, two runs on the same cores
# slow each other down tenfold or more.
os.environ.setdefault("GOMP_SPINCOUNT", "3000")
# Huge pages make a large tensor cheaper to fault in, and to gather rows from.
if os.path.exists("/sys/kernel/mm/transparent_hugepage"):
    os.environ.setdefault("THP_MEM_ALLOC_ENABLE", "1")

__all__ = [
    "KGIL",
    "DataError",
    "Explanation",
    "KGILError",
    "KGILPlus",
    "KGILPlusTrainer",
    "KGILTrainer",
    "OptionError",
    "Recommender",
    "Result",
    "RunError",
    "Search",
    "Study",
    "TrainingError",
    "Trial",
    "Update",
    "audience",
    "audit",
    "check",
    "convert",
    "evaluate",
    "explain",
    "export",
    "load",
    "load_data_and_model",
    "plug_in",
    "recommend",
    "register",
    "report",
    "reproduce",
    "resume",
    "retrain",
    "run",
    "score",
    "serve",
    "study",
    "table",
    "tune",
    "update",
]

_LAZY_EXPORTS = {  # these import pandas, or PyTorch and RecBole
    "KGIL": "models.kgil",
    "KGILPlus": "models.kgilplus",
    "KGILTrainer": "training.kgil",
    "KGILPlusTrainer": "training.kgilplus",
    "Explanation": "serving.explaining",
    "Recommender": "serving.recommender",
    "Update": "serving.updating",
}


def __getattr__(name: str) -> type:
    if name not in _LAZY_EXPORTS:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return resolve_name(f"{__name__}.{_LAZY_EXPORTS[name]}:{name}")
