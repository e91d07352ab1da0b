"""Trainers, and the batches that they train on."""
