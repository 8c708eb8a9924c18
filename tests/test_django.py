"""A real Django project, in tests/support/site, on PostgreSQL."""

import os
import subprocess
import sys
from urllib.parse import urlsplit

import pytest
from cluster import HERE
from servers import Server, wait_for

PLACE_ORDERS = """
from contextlib import suppress
from datetime import UTC, datetime
from django.core.management import call_command
from django.db import transaction
import pytest
from faults import fault, sigkill
from lazaretto import LazarettoError, sources
from orders.models import Order
from orders.tasks import bill_all, careless

call_command("migrate", run_syncdb=True, verbosity=0)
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


@pytest.mark.long
def test_shared_jobs_over_a_queryset_whose_connection_keeps_dropping(cluster, postgres):
    environment = cluster.environment | {
        "PYTHONPATH": f"{HERE / 'site'}{os.pathsep}{cluster.environment['PYTHONPATH']}",
        "DATABASE_PORT": str(urlsplit(postgres.url).port),
    }
    manage = [sys.executable, HERE / "site/manage.py", "shell", "-c", PLACE_ORDERS]
    subprocess.run(manage, env=os.environ | environment, check=True)
    cluster.others.append(worker := Server())
    command = [sys.executable, "-m", "celery", "-A", "project", "worker", "-c", 1]
    worker.launch(command, cluster.folder / "django.log", **environment)

    billing, careless = cluster.lz.jobs.list()
    wait_for(lambda: cluster.state(billing) not in ("queued", "running"))
    assert cluster.lz.jobs.show(billing.id).result == [7, 4, 5, 6, 1, 2, 3]
    assert [each["cause"] for each in cluster.records(billing, "failure")] == ["signal"]
    assert "inside transaction.atomic()" in cluster.parked(careless).detail
