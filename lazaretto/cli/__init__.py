"""The command line: a thin face over `quarantine/`, `operations/` and `local/`."""
