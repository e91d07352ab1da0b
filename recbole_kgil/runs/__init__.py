"""Training, resuming, retraining and evaluating a run."""
