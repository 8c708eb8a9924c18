"""Outputs, results and arguments to JSON and back, so that each arrives as it was."""
