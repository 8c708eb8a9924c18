"""The command line: a thin face over the calls of `quarantine/` and `local/`."""
