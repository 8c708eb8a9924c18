"""The unit loop: take a unit from the source, call it, and save its outcome."""
