"""A real Django project, in tests/support/site, on PostgreSQL."""

import json
import os
import subprocess
import sys
from urllib.parse import urlsplit

import psycopg
import pytest
from cluster import HERE, LAZARETTO
from faults import fault, hold, poison, sigkill
from servers import Server, wait_for

PLACE_ORDERS = """
from contextlib import suppress
from datetime import UTC, datetime
from django.db import transaction
import pytest
from faults import fault, sigkill
from lazaretto import LazarettoError, sources
from orders.models import Order
from orders.tasks import bill_all, careless

with suppress(ZeroDivisionError), transaction.atomic():
    bill_all.delay_on_commit({})
    1 / 0
with transaction.atomic():
    for n in range(7):
        Order.objects.create(placed=datetime(2024, 1, 1, 0, 0, 0, n // 3, UTC))
    bill_all.delay_on_commit({5: fault(sigkill, times=1)})
careless.delay()
for odd in (Order.objects.distinct("placed"), Order.objects.all()[:3], Order.objects.order_by("?")):
    with pytest.raises(LazarettoError):
        sources.queryset(odd)
"""


class Site:
    """The project, with a database of its own."""

    def __init__(self, cluster, postgres, **environment):
        self.cluster, self.name = cluster, f"site{cluster.prefix}"
        self.url = postgres.url.replace("+psycopg", "")
        self.sql(f"CREATE DATABASE {self.name}")
        self.environment = cluster.environment | {
            "PYTHONPATH": f"{HERE / 'site'}{os.pathsep}{cluster.environment['PYTHONPATH']}",
            "DATABASE_PORT": str(urlsplit(postgres.url).port),
            "DATABASE_NAME": self.name,
            **environment,
        }
        self.manage("migrate", "--run-syncdb", "-v", "0")

    def run(self, *command, **options):
        environment = os.environ | self.environment
        return subprocess.run(command, env=environment, stdout=subprocess.PIPE, **options).stdout

    def manage(self, *args):
        self.run(sys.executable, HERE / "site/manage.py", *args, check=True)

    def send(self, *calls):
        self.manage("shell", "-c", "; ".join(["from orders.tasks import *", *calls]))

    def start_worker(self):
        self.cluster.others.append(worker := Server())
        self.log = self.cluster.folder / "django.log"
        command = [sys.executable, "-m", "celery", "-A", "project", "worker", "-c", 1]
        worker.launch(command, self.log, **self.environment)

    def sql(self, statement, database="postgres"):
        with psycopg.connect(self.url, dbname=database, autocommit=True) as connection:
            cursor = connection.execute(statement)
            return cursor.fetchall() if cursor.description else None

    def sessions(self):
        return self.sql(f"SELECT pid FROM pg_stat_activity WHERE datname = '{self.name}'")

    def drop_sessions(self):
        for (pid,) in self.sessions():
            self.sql(f"SELECT pg_terminate_backend({pid})")

    def row(self, task_id):
        columns = "status, task_name, task_args, task_kwargs, worker"
        table = "django_celery_results_taskresult"
        found = self.sql(f"SELECT {columns} FROM {table} WHERE task_id = '{task_id}'", self.name)
        return found[0] if found else (None,)

    def problems(self):
        findings = json.loads(self.run(*LAZARETTO, "-A", "project", "doctor", "--json"))
        return {each["check"] for each in findings if each["level"] == "problem"}


@pytest.mark.long
def test_threads_leave_no_connections_behind(cluster, postgres):
    site = Site(cluster, postgres)
    site.send("[wide.delay() for _ in range(8)]")  # 128 threads, where the server allows 100
    site.start_worker()
    wait_for(lambda: len(cluster.lz.jobs.list("succeeded")) == 8, 120)
    assert not [each for job in cluster.lz.jobs.list() for each in cluster.records(job, "failure")]
    wait_for(lambda: not site.sessions())


@pytest.mark.long
def test_results_in_the_database_outlast_its_outages_and_name_the_call(cluster, postgres):
    site = Site(cluster, postgres, RESULTS="django-db")
    faults = {"1": fault(hold), "2": fault(sigkill, times=1), "3": fault(poison)}
    call = f"(({faults},), dict(label='x')"
    site.send(f"plain.apply_async{call}, task_id='plain')", f"noting.apply_async{call}, 'job')")
    site.start_worker()
    cluster.wait_for_unit(1)
    _, _, *as_plain = site.row("plain")
    assert site.row("job") == ("PROGRESS", "orders.tasks.noting", *as_plain)

    site.drop_sessions()
    cluster.set("go")
    wait_for(lambda: site.row("job") == ("QUARANTINED", "orders.tasks.noting", *as_plain))
    assert cluster.units() == [1, 2, 2, 3]
    site.drop_sessions()
    site.send(
        f"noting.apply_async(({ {3: fault(hold, until='end')} },), None, 'late', countdown=2)"
    )
    cluster.wait_for_unit(3, times=2)

    site.sql(f"ALTER DATABASE {site.name} ALLOW_CONNECTIONS false")
    site.drop_sessions()
    cluster.set("end")
    wait_for(lambda: site.log.read_text().count("Job late waits. The broker or result") >= 3)
    assert "result_backend" in site.problems()
    site.sql(f"ALTER DATABASE {site.name} ALLOW_CONNECTIONS true")
    wait_for(lambda: site.row("late")[0] == "SUCCESS")
    assert not [each for each in cluster.lz.jobs.log("late") if each["kind"] == "failure"]
    wait_for(lambda: not site.problems())


@pytest.mark.long
def test_shared_jobs_over_a_queryset_whose_connection_keeps_dropping(cluster, postgres):
    site = Site(cluster, postgres)
    site.manage("shell", "-c", PLACE_ORDERS)
    site.start_worker()

    billing, careless = cluster.lz.jobs.list()
    wait_for(lambda: cluster.state(billing) not in ("queued", "running"))
    assert cluster.lz.jobs.show(billing.id).result == [7, 4, 5, 6, 1, 2, 3]
    assert [each["cause"] for each in cluster.records(billing, "failure")] == ["signal"]
    assert "inside transaction.atomic()" in cluster.parked(careless).detail
