"""Selecting the score offset of items without interactions on validation."""

import logging

import numpy as np

from recbole_kgil.evaluation.holdout import Holdout
from recbole_kgil.scoring.scorer import Scorer

OFFSETS = (0.0, -1.0, 1.0, -2.0, 2.0, -4.0, 4.0, -8.0, 8.0, -16.0, 16.0)  # a tie goes to the first
MIN_NEW_PAIRS = 20  # with new items, that validation must have
MAX_USERS = 2048

logger = logging.getLogger(__name__)


def select_new_item_offset(scorer: Scorer, valid: Holdout) -> float | None:
    """Return the best of `OFFSETS`, or None if validation has too few pairs with new items.

    An offset does not reorder the warm items or the new ones, so each group is ranked once.
    """
    valid, is_new = valid.sample_users(MAX_USERS), scorer.log.new_items
    targets = valid.truth.col
    if is_new[targets[targets < len(is_new)]].sum() < MIN_NEW_PAIRS:
        return None
    histories = valid.build_histories(scorer)
    old_scores, old_items = scorer.top_k(histories, valid.k, allowed=~is_new)
    new_scores, new_items = scorer.top_k(histories, valid.k, allowed=is_new)
    items = np.hstack([old_items, new_items])
    is_offset_applied = (histories.positives.degree[:, None] > 0) | scorer.supports_cold_start_users

    def evaluate_offset(offset: float) -> float:
        scores = np.hstack([old_scores, new_scores + offset * is_offset_applied])
        best = np.argsort(-scores, 1, kind="stable")[:, : valid.k]
        return valid.get_signed_metric(valid.compute_metrics(np.take_along_axis(items, best, 1)))

    offset = max(OFFSETS, key=evaluate_offset)
    logger.info("Validation chose new_item_offset %g", offset)
    return offset
