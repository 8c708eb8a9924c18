"""Parked work and its triage: listing it, reproducing it and releasing it."""
