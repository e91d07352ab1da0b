"""Inference in NumPy and numba: from user histories to ranked lists and their explanations."""
