"""First-stage models, which score every item."""
