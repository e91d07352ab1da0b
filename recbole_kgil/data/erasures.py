"""Records of erased users that do not contain their ids."""

import hashlib
import secrets
from collections.abc import Iterable
from dataclasses import dataclass, field, replace

import numpy as np
import pandas as pd


@dataclass(frozen=True, eq=False)
class Erasures:
    """The erased users, so that a later file with their old rows does not bring them back.

    Attributes:
        salt: The random key of the digests, in hexadecimal.
        digests: `(erasures,)` int64: a keyed BLAKE2 digest of each user id.
        times: `(erasures,)` float64: the user's events before this time are erased.
    """

    salt: str = field(default_factory=lambda: secrets.token_hex(16))
    digests: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    times: np.ndarray = field(default_factory=lambda: np.empty(0, np.float64))

    def _compute_digests(self, ids: Iterable[str]) -> np.ndarray:
        key = self.salt.encode()
        digests = (hashlib.blake2b(text.encode(), key=key, digest_size=8) for text in ids)
        return np.frombuffer(b"".join(digest.digest() for digest in digests), "<i8")

    def add_users(self, ids: Iterable[str], times: np.ndarray) -> "Erasures":
        """Record that the events of `ids` before `times` are erased. The later time wins."""
        digests = np.concatenate([self.digests, self._compute_digests(ids)])
        latest = pd.Series(np.concatenate([self.times, times])).groupby(digests).max()
        return replace(self, digests=latest.index.to_numpy(), times=latest.to_numpy())

    def remove_users(self, ids: Iterable[str]) -> "Erasures":
        """Delete the records of `ids`, so that all their rows are accepted again."""
        is_kept = ~np.isin(self.digests, self._compute_digests(ids))
        return replace(self, digests=self.digests[is_kept], times=self.times[is_kept])

    def mark_erased(self, users: pd.Series, times: np.ndarray | None) -> np.ndarray:
        """Mark the rows that an erasure covers.

        Args:
            users: `(rows,)` user ids.
            times: `(rows,)` event times. Without them, every row of an erased user is covered.
        """
        codes, ids = pd.factorize(users)
        recorded = pd.Series(self.times, self.digests).reindex(self._compute_digests(ids))
        limits = recorded.to_numpy()[codes]
        return ~np.isnan(limits) if times is None else times < limits
