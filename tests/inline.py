"""Jobs that are called in the test's own process."""


def as_job(lz, body, **options):
    """Celery cannot make a task of a lambda."""

    @lz.job(**options)
    def job(job):
        return body(job)

    return job
