"""The Python function behind each command. Large libraries load after option validation."""
