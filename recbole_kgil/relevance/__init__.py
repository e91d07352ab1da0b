"""How well the rest of the data supports each triplet. KGIL's attention and the audit use it."""

from recbole_kgil.relevance.classifier import compute_triplet_relevance

__all__ = ["compute_triplet_relevance"]
