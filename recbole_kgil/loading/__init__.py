"""Opening stored runs, including those whose scorer must be rebuilt from their weights."""
