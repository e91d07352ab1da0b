"""Hyperparameter searches and studies."""
