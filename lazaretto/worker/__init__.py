"""Inside a Celery worker: the task and its request, the flight recorder and the warden."""
