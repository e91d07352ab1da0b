"""Categorical attributes of users."""

from dataclasses import dataclass, field

import numpy as np
import pandas as pd

from recbole_kgil.data.columns import is_member, mark_duplicates
from recbole_kgil.data.ids import IdMap


@dataclass(frozen=True, eq=False)
class UserAttributes:
    """Which user has which attribute value.

    Attributes:
        values: Texts of the form "column=value". One that only erased users had is blank.
        pairs: `(pairs, 2)` int64: user index and value index.
    """

    values: IdMap = field(default_factory=IdMap)
    pairs: np.ndarray = field(default_factory=lambda: np.empty((0, 2), np.int64))

    def merge_rows(self, user: np.ndarray, table: pd.DataFrame) -> "UserAttributes":
        """Add rows. A user's new values of a column replace the earlier ones.

        Args:
            user: `(rows,)` user indices.
            table: The columns attribute and value, with one row for each of `user`.
        """
        texts = table["attribute"].astype(str) + "=" + table["value"].astype(str)
        values, value = self.values.encode(texts)
        column = pd.factorize(np.array([text.partition("=")[0] for text in values], object))[0]
        old_keys = self.pairs[:, 0].astype(np.int64) << 32 | column[self.pairs[:, 1]]
        kept = self.pairs[~is_member(old_keys, user << 32 | column[value])]
        added = np.stack([user, value], 1)[~mark_duplicates([user, value])]
        return UserAttributes(values, np.concatenate([kept, added]))

    def erase_users(self, users: np.ndarray) -> "UserAttributes":
        """Delete the rows of `users`, and the texts of the values that no other user has."""
        pairs = self.pairs[~np.isin(self.pairs[:, 0], users)]
        is_unused = np.bincount(pairs[:, 1], minlength=len(self.values)) == 0
        return UserAttributes(self.values.erase(np.flatnonzero(is_unused)), pairs)

    def take_first_users(self, count: int) -> "UserAttributes":
        """Return the rows of the users whose index is below `count`."""
        return UserAttributes(self.values, self.pairs[self.pairs[:, 0] < count])
