"""A job's outputs and failed units, for a page or as a file."""
