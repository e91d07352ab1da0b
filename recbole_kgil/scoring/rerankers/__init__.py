"""The built-in reranker. Importing this package registers it."""

from recbole_kgil.scoring.reranker import RERANKERS
from recbole_kgil.scoring.rerankers.gated import GatedReranker

__all__ = ["RERANKERS", "GatedReranker"]
