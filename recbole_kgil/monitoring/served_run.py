"""A run's served lists as arrays, computed by the same request handler as `recommend`."""

import logging
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from recbole_kgil.loading.runs import open_run
from recbole_kgil.logs import track_progress
from recbole_kgil.scoring.clock import is_unix_time
from recbole_kgil.serving.handler import MAX_BLOCK_LISTS, RankedBlock
from recbole_kgil.serving.recommender import Recommender

logger = logging.getLogger(__name__)


class ServedRun:
    """A trained or updated run, with its stored rules.

    Attributes:
        path: The run directory, as the user named it.
        stored: Its files.
        scorer: Its serving scorer.

    Raises:
        RunError: `path` is not a run, or is damaged.
    """

    def __init__(self, path: Path, threads: int | None) -> None:
        self.path = path
        self._recommender = Recommender(path, threads)
        self.stored = open_run(self._recommender.directory)
        self.scorer = self._recommender.get_handler().scorer

    @property
    def has_unix_times(self) -> bool:
        return self.scorer.data.events.time is not None and is_unix_time(self.scorer.log.now)

    def stream_blocks(self, users: list[str], k: int, reasons: bool) -> Iterator[RankedBlock]:
        """Yield the lists of `users`, in order. An unknown user is a cold-start user."""
        query = self._recommender.build_query(users=users, k=k, reasons=reasons)
        return self._recommender.get_handler().rank_items(query, logger.debug)

    def rank_items(self, users: list[str], k: int) -> np.ndarray:
        """Return the item indices (users, k) of the lists of `users`; 0 pads a short list."""
        lists, start = np.zeros((len(users), k), np.int64), 0
        block_count = -(-len(users) // MAX_BLOCK_LISTS)
        for block in track_progress(self.stream_blocks(users, k, False), "Ranking", block_count):
            lists[start + block.key_index, block.rank - 1] = block.item
            start += len(block.keys)
        return lists
