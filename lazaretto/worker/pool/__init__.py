"""A pool process, which claims a job, runs it and delivers its result."""
