import gc
import time
from functools import partial

from celery import shared_task
from django.db import connection, transaction
from django.db.models import F
from faults import misbehave

from lazaretto import shared_job, sources
from orders.models import Order


def bill(faults, order) -> int:
    misbehave(faults.get(str(order.pk)))
    Order.objects.filter(pk=order.pk).update(billed=F("billed") + 1)
    with connection.copy().cursor() as other:  # the server drops the connection after every unit
        other.execute(
            "SELECT pg_terminate_backend(%s, 5000)", [connection.connection.info.backend_pid]
        )
    return order.pk


@shared_job(max_attempts=2)
def bill_all(job, faults):
    due = sources.queryset(Order.objects.filter(billed=0).order_by("-placed"), page_size=2)
    return list(job.map("bill", partial(bill, faults), due))


@shared_job
def careless(job):
    with transaction.atomic():
        job.step("count", Order.objects.count)


def count_orders(number) -> int:
    time.sleep(0.05)
    return Order.objects.count()


@shared_job
def wide(job):
    gc.disable()  # which would close some connections in the end, by luck
    return len(job.map("count", count_orders, range(64), concurrency=16))


def note(faults, number) -> int:
    misbehave(faults.get(str(number)), "unit", n=number)
    return number


@shared_job(max_attempts=2)
def noting(job, faults, *, label=""):
    return [*job.map("note", partial(note, faults), [1, 2, 3])]


@shared_task
def plain(faults, *, label=""):
    return label
