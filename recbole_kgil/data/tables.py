"""A data set as tables with text ids, before splitting and numbering."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import pandas as pd

from recbole_kgil.options.data import EvalArgs

FORMAT_VERSION = 3  # of a converted data set's NAME.json
TRAIN, VALID, TEST = range(3)
SPLITS = ("train", "valid", "test")


class ItemVectorTable(NamedTuple):
    """Item embeddings supplied by the user or computed from item text."""

    ids: pd.Index
    matrix: np.ndarray  # (ids, d) float32


@dataclass
class Tables:
    """The tables of one data set or update. Id columns are categorical text."""

    inter: pd.DataFrame  # user, item; optionally time, weight, event_type, basket, returned, split
    kg: pd.DataFrame  # head, relation, tail
    link: pd.DataFrame  # item, entity
    names: pd.DataFrame  # kind (item, entity or any), id, name
    notes: list[str] = field(default_factory=list)  # rows that were dropped, and why
    conversion: dict[str, Any] | None = None  # NAME.json
    eval_args: EvalArgs = field(default_factory=EvalArgs)  # how `inter` is to be split
    user_attributes: pd.DataFrame | None = None  # user, attribute, value
    item_values: pd.DataFrame | None = None  # item, attribute, value (float)
    item_vectors: ItemVectorTable | None = None
