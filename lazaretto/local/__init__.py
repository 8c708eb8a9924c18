"""The development stack: Redis, a directory store, a worker and Flower, on one machine."""
