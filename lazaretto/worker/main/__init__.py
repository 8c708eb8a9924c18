"""The worker's main process, which receives messages and forks the others."""
