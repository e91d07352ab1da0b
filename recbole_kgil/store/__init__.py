"""The stored format: run directories, tensor files and JSON records."""
