"""Quarantine and Jobs in Flower: a thin face over the calls of `quarantine/`."""
