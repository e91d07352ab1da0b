"""Immutable sparse structures that the operations traverse."""

from recbole_kgil.graph.adjacency import Adjacency
from recbole_kgil.graph.interactions import InteractionGraph, NegativeSets
from recbole_kgil.graph.knowledge import KnowledgeGraph

__all__ = ["Adjacency", "InteractionGraph", "KnowledgeGraph", "NegativeSets"]
