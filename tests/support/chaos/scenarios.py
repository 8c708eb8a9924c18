"""Faults in a set order, each aimed at one promise. `--scenario NAME` runs one."""

from chaos import plans
from chaos.app import LEASE_SECONDS
from chaos.jobs import go_flag


def sent_by_name_in_an_outage(run):
    """A busy worker receives a job while the store is down. Later Redis loses everything."""
    [host] = run.add_hosts(1, slots=2)
    for _ in range(2):
        run.operators.send(plans.plan_for("long_unit", seconds=None))
    run.wait_until(lambda: len(run.traced("unit", stage="long")) == 2)
    outage = run.faults.apply("store_refuses_host", host)
    job_id = run.operators.send(plans.plain_squares(2), by_name=True)
    run.wait_until(lambda: run.traced("received", job=job_id))
    run.faults.end(outage)
    run.faults.end(run.faults.apply("restart_redis_empty"))
    # Celery forgets what it had prefetched when it connects again.
    probe = run.operators.send(plans.plain_squares(1))
    run.wait_until(lambda: run.traced("received", job=probe))
    go_flag().touch()


def long_unit_without_redis(run):
    """Four times, the worker under one long unit loses Redis and keeps the store."""
    hosts = {host.worker: host for host in run.add_hosts(2, slots=1)}
    job_id = run.operators.send(plans.plan_for("long_unit", seconds=None))
    jobs = run.app.lazaretto.jobs

    def owners():
        return [each["owner"]["worker"] for each in jobs.log(job_id) if each["kind"] == "claimed"]

    def has_moved(since):
        return len(owners()) > len(since) or jobs.show(job_id).state == "quarantined"

    for _ in range(4):
        run.wait_until(lambda: 0 < len(owners()) == len(run.traced("unit")))
        before = owners()
        partition = run.faults.apply("redis_refuses_host", hosts[before[-1]])
        if run.options["without_fix"]:
            run.wait_until(lambda before=before: has_moved(before))
        else:
            run.pass_time(2 * LEASE_SECONDS)
        run.faults.end(partition)
    go_flag().touch()


def result_too_large(run):
    """No fault but a result that Redis will never take."""
    run.add_hosts(1, slots=1)
    job_id = run.operators.send(plans.too_large(run.random))
    jobs = run.app.lazaretto.jobs
    run.wait_until(lambda: any(record["kind"] == "ended" for record in jobs.log(job_id)))
    run.operators.keep_attending()
