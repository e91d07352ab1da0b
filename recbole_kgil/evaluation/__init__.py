"""Top-k evaluation: ranking held-out users, RecBole's metrics, simple rules and statistics."""

import recbole_kgil.recbole.preload  # noqa: F401
