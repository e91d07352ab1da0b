"""Running jobs on a Ray cluster: training runs and batch inference."""
