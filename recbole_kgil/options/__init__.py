"""Typed options, and their validation from config files and flags.

Nothing here imports PyTorch, so `--help` and option errors are fast.
"""
