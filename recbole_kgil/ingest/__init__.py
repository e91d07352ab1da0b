"""Parsing of users' tables, for convert, update and requests."""
