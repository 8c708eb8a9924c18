"""Faults in a set order, each aimed at one promise. `--scenario NAME` runs one."""

from chaos import plans
from chaos.app import LEASE_SECONDS


def sent_by_name_in_an_outage(run):
    """A busy worker receives jobs while the store is down. Later Redis loses everything."""
    [host] = run.add_hosts(1, slots=2)
    for _ in range(2):
        run.operators.send(plans.plan_for("long_unit", seconds=15))
    run.wait_until(lambda: len(run.traced("unit", stage="long")) == 2)
    outage = run.faults.apply("store_refuses_host", host)
    job_id = run.operators.send(plans.plain_squares(2), by_name=True)
    run.wait_until(lambda: run.traced("received", job=job_id))
    run.faults.end(outage)
    run.pass_time(LEASE_SECONDS)
    run.faults.apply("restart_redis_empty", seconds=0.5)
    run.pass_time(1)


def long_unit_without_redis(run):
    """Four times, the worker under one long unit loses Redis and keeps the store."""
    hosts = run.add_hosts(2, slots=1)
    job_id = run.operators.send(plans.plan_for("long_unit", seconds=4 * LEASE_SECONDS))
    jobs = run.app.lazaretto.jobs

    def claims():
        return [record for record in jobs.log(job_id) if record["kind"] == "claimed"]

    for turn in range(1, 5):
        run.wait_until(lambda turn=turn: len(run.traced("unit")) >= turn or has_ended(jobs, job_id))
        if has_ended(jobs, job_id):
            return
        owner = claims()[-1]["owner"]["worker"]
        partition = run.faults.apply("redis_refuses_host", *(h for h in hosts if h.worker == owner))
        run.wait_until(lambda turn=turn: len(claims()) > turn or has_ended(jobs, job_id))
        run.faults.end(partition)


def has_ended(jobs, job_id):
    return jobs.show(job_id).state in ("succeeded", "quarantined")


def result_too_large(run):
    """No fault but a result that Redis will never take."""
    run.add_hosts(1, slots=1)
    job_id = run.operators.send(plans.too_large(run.random))
    run.wait_until(lambda: run.traced("run", job=job_id))
    run.operators.keep_attending()
