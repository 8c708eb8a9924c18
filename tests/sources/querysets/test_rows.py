"""`sources.queryset` gives every row once. The oracle is the queryset itself."""

import json
import random
import uuid
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from itertools import islice

import pytest
from django.db import connection, models
from django.test.utils import CaptureQueriesContext
from inline import Bench

from lazaretto import LazarettoError, Poison, sources


class Real(models.FloatField):
    def db_type(self, connection):
        return "real"


class Shelf(models.Model):
    id = models.UUIDField(primary_key=True)

    class Meta:
        app_label = "querysets"


class Item(models.Model):
    id = models.BigAutoField(primary_key=True)
    real = Real(default=0)
    double = models.FloatField(default=0)
    price = models.DecimalField(max_digits=20, decimal_places=10, default=0)
    name = models.TextField(default="")
    data = models.BinaryField(default=b"")
    flag = models.BooleanField(default=False)
    took = models.DurationField(default=timedelta)
    at = models.DateTimeField(default=datetime(2024, 1, 1, tzinfo=UTC))
    facts = models.JSONField(default=dict)
    shelf = models.ForeignKey(Shelf, models.CASCADE)
    updated = models.DateTimeField(auto_now=True)

    class Meta:
        app_label = "querysets"
        indexes = [models.Index(fields=["flag", "id"], name="by_flag")]


VALUES = {
    "real": [0.1, 0.7, 1e-30],
    "double": [0.3, 0.1 + 0.2, float("inf")],
    "price": [Decimal("0.1"), Decimal("1234567890.0123456789"), Decimal("1234567890.0123456788")],
    "name": ["", "a", "A", '"', "100%"],
    "data": [b"", b"\xff\x00", b"text"],
    "flag": [True, False],
    "took": [timedelta(days=-1, seconds=5), timedelta(microseconds=1), timedelta(400)],
    "at": [datetime(2024, 10, 27, hour, 30, 0, 1, UTC) for hour in range(3)],
    "facts": [{"a": 0.1}, "text", 1, [1]],
    "shelf_id": [uuid.UUID(int=n) for n in (1, 2 << 120)],
}


@pytest.fixture
def fill(tables):
    tables(Shelf, Item)
    Shelf.objects.bulk_create(Shelf(id=each) for each in VALUES["shelf_id"])

    def fill(count):
        chance = random.Random(count)
        rows = ({name: chance.choice(each) for name, each in VALUES.items()} for _ in range(count))
        Item.objects.bulk_create(Item(**row) for row in rows)
        return [*Item.objects.order_by("pk").values_list("pk", flat=True)]

    return fill


@pytest.mark.parametrize("field", VALUES)
def test_every_row_is_given_once_in_any_order_from_any_cursor(fill, field):
    fill(40)
    chance = random.Random(field)
    for form in (Item.objects.all(), Item.objects.values(), Item.objects.only("name").distinct()):
        other = chance.choice(sorted(VALUES.keys() - {field}))
        order = [chance.choice(["", "-"]) + name for name in (field, other, "pk")]
        source = sources.queryset(form.order_by(*order), page_size=chance.choice([1, 3, 100]))
        entries = [*islice(source.read(None), 1)]
        while some := [
            *islice(source.read(json.loads(json.dumps(entries[-1].cursor))), chance.randint(1, 7))
        ]:
            entries += some
            assert len(entries) <= 40
        expected = Item.objects.order_by(*order).values_list("pk", flat=True)
        assert [int(each.key) for each in entries] == [*expected]
        row = entries[0].item
        assert "lazaretto" not in str([*(row if isinstance(row, dict) else vars(row))])


@pytest.mark.parametrize("order", ["updated", "-updated"])
@pytest.mark.parametrize(
    "options",
    [{}, {"checkpoint": "auto"}, {"shards": 2}, {"key": lambda item: item.pk}],
    ids=lambda each: "".join(each),
)
def test_rows_that_move_when_they_are_saved_are_each_given_once(lz, fill, order, options):
    pks, calls = fill(25), []
    stumbling = {pks[3], pks[17]}

    def save(item):
        calls.append(item.pk)
        item.save()
        if item.pk in stumbling and calls.count(item.pk) == 1:
            raise ValueError("after its row has moved")
        return item.pk

    rows = sources.queryset(Item.objects.order_by(order), page_size=4)
    result = Bench(lz, lambda job: job.map("m", save, rows, **options)).result()
    assert (sorted(result), sorted(calls)) == (pks, sorted([*pks, *stumbling]))


def test_rows_that_others_move_at_random_are_each_given_once(lz, fill):
    pks, chance = fill(60), random.Random(1)

    def disturb(item):
        Item.objects.filter(pk=chance.choice(pks)).update(double=chance.uniform(-9, 9))
        return item.pk

    rows = sources.queryset(Item.objects.order_by("double"), page_size=5)
    assert sorted(Bench(lz, lambda job: job.map("m", disturb, rows), restless=True).result()) == pks


def test_more_rows_than_a_page_end_outside_a_stage_too(fill):
    pks, seen = fill(1001), []
    for item in islice(sources.queryset(Item.objects.order_by("updated")), 3000):
        seen.append(item.pk)
        item.save()
    assert sorted(seen) == pks


def test_rows_that_units_add_behind_the_cursor_are_not_given(lz, fill):
    pks = fill(5)

    def copy(item):
        Item.objects.create(shelf_id=item.shelf_id)
        return item.pk

    rows = sources.queryset(Item.objects.order_by("-updated"))
    assert sorted(Bench(lz, lambda job: job.map("m", copy, rows), restless=True).result()) == pks


def test_a_deferred_row_is_found_after_it_has_moved(lz, fill):
    pks = fill(6)
    bad = {pks[2]}

    def save(item):
        item.save()
        if item.pk in bad:
            raise Poison
        return item.pk

    rows = sources.queryset(Item.objects.order_by("-updated"))
    bench = Bench(lz, lambda job: job.map("m", save, rows, on_poison="defer"))
    bench.parked()
    bad.clear()
    bench.queue.retry("job")
    assert sorted(bench.result()) == pks
    assert sorted(bench.run(bench.jobs.fork("job", "m", unit=4)).result) == pks


@pytest.mark.parametrize("release", ["0.1", "0.2"])
def test_a_cursor_of_an_earlier_release_goes_on(fill, release):
    fill(9)
    rows = Item.objects.order_by("-at", "shelf_id", "pk")
    cursor = [str(each) for each in (rows[3].at, rows[3].shelf_id, rows[3].pk)]
    if release == "0.2":
        cursor = {"$lazaretto": 1, "last_pk": str(max(row.pk for row in rows)), "text": cursor}
    assert [each.item for each in sources.queryset(rows, page_size=2).read(cursor)] == [*rows[4:]]


def test_a_join_that_gives_one_row_with_several_values_is_refused(fill):
    fill(9)
    assert len([*sources.queryset(Shelf.objects.filter(item__id__gt=0), page_size=2)]) == 2
    with pytest.raises(LazarettoError, match="A join gives several different rows"):
        list(sources.queryset(Shelf.objects.annotate(item_id=models.F("item__id"))))


@pytest.mark.skipif(connection.vendor != "postgresql", reason="it reads PostgreSQL's plans")
def test_paging_discards_few_rows(fill):
    fill(12_000)
    with connection.cursor() as cursor:
        cursor.execute("ANALYZE querysets_item")
        with CaptureQueriesContext(connection) as queries:
            rows = sources.queryset(Item.objects.order_by("flag").values("id"), page_size=200)
            assert sum(1 for _ in rows) == 12_000
        discarded = 0
        for query in queries:
            cursor.execute(f"EXPLAIN (ANALYZE, FORMAT JSON) {query['sql']}")
            plans = [cursor.fetchone()[0][0]["Plan"]]
            for plan in plans:
                discarded += plan.get("Rows Removed by Filter", 0)
                plans += plan.get("Plans", [])
    # Near the end of a run of equal values, the planner may prefer the primary key's index.
    assert discarded < 12_000 / 2
