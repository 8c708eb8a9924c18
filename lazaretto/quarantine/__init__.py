"""The queue of parked jobs, their evidence, and what operators can do about them."""
