"""Importing this loads RecBole's evaluator without scikit-learn, which takes a second and 90 MB.

RecBole imports three of its functions, for metrics that ranking does not use. Each is imported when
it is first called.
"""

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_MODULE_NAME = "sklearn.metrics"


def _defer_import(name: str) -> Callable[..., Any]:
    return lambda *args, **kwargs: getattr(importlib.import_module(_MODULE_NAME), name)(
        *args, **kwargs
    )


if "sklearn" not in sys.modules:
    _deferred = sys.modules[_MODULE_NAME] = ModuleType(_MODULE_NAME)
    for _function in "auc", "mean_absolute_error", "mean_squared_error":
        setattr(_deferred, _function, _defer_import(_function))
    try:
        importlib.import_module("recbole.evaluator.metrics")
    finally:
        del sys.modules[_MODULE_NAME]
