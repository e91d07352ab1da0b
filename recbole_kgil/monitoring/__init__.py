"""Monitoring a served run: its accuracy on rows that it has not seen, and its HTML report."""
