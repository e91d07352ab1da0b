"""The recommenders, and the registry that finds them by name."""
