"""The command line. The work is done in `quarantine/`, `operations/` and `local/`."""
