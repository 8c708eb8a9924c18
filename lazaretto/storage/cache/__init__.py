"""All that is kept in Redis. Any of it can be rebuilt from the store."""
