"""KGILPlus's built-in channels. Importing this package registers them."""

from recbole_kgil.scoring.channel import CHANNELS
from recbole_kgil.scoring.channels import (  # noqa: F401
    attribute_transitions,
    attributes,
    baskets,
    ease,
    event_types,
    item_vectors,
    recent_taste,
    repeats,
    similar_items,
    similar_users,
    transitions,
    trends,
    user_attributes,
)

__all__ = ["CHANNELS"]
