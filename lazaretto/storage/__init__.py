"""Object stores, the checkpoint log on them, and the leases and indexes in Redis."""
