from functools import partial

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
