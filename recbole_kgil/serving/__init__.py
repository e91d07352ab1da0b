"""Requests to a saved run: recommendations, audiences, explanations, audits and exports."""
