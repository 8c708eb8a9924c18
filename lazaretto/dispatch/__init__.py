"""Talking to Celery's broker and result backend, so that both agree with a job's log."""
