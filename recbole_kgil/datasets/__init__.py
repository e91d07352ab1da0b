"""Locating, downloading and loading data sets of atomic files."""
