"""Quarantine and Jobs in Flower: a thin face over `quarantine/` and `operations/`."""
