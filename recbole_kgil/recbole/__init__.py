"""The RecBole integration: its config and dataset, and patches for current libraries."""
