"""Layers and losses. They depend on neither RecBole nor the device type."""
