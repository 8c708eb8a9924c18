"""All that is stored: jobs' logs in an object store, and a cache of them in Redis."""
