"""Lazaretto inside a Celery worker, with a folder for each of the worker's processes."""
