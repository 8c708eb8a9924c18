"""Every use of a private name of Celery or kombu, and every difference between their versions.

When a new Celery breaks Lazaretto, look here first.
"""
