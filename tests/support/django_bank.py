"""Tests with Django's models, which test_in_django.py runs in a process of their own."""

import os
from collections import Counter

import pytest
from bank import use_in_django
from celery import Celery
from inline import AUTO, Bench, as_job

from lazaretto import Lazaretto, sources
from lazaretto.testing import check_resumes

ALIAS = use_in_django(os.environ["BANK_URL"])

from django.db import IntegrityError, connection, connections, models, transaction  # noqa: E402
from django.test import TestCase  # noqa: E402

each_mode = pytest.mark.parametrize("mode", [{}, AUTO, {"concurrency": 3}])


class Account(models.Model):
    balance = models.IntegerField()

    class Meta:
        app_label = "bank"
        db_table = "accounts"


@pytest.fixture
def lz():
    reset()
    return Lazaretto(Celery("here", set_as_current=False))


def reset():
    Account.objects.update(balance=0)


def balances(alias="default"):
    return [*Account.objects.using(alias).order_by("id").values_list("balance", flat=True)]


def credit(account):
    account.balance += 1
    account.save()
    return account.id


def crediting(lz, fn, **options):
    unpaid = sources.queryset(Account.objects.filter(balance=0), page_size=25)
    return Bench(lz, lambda job: [*job.map("s", fn, unpaid, transaction=True, **options)])


@each_mode
def test_hooks_run_after_the_commit_and_only_for_units_that_are_done(lz, mode):
    told, calls = [], Counter()

    def unit(account):
        calls[credit(account)] += 1
        transaction.on_commit(lambda: 1 / (account.id != 3))
        transaction.on_commit(lambda: told.append((account.id, balances(ALIAS)[account.id - 1])))
        if account.id == 20:
            Account.objects.create(id=1, balance=0)
        return account.id

    bench = crediting(lz, unit, on_poison="skip", verify=lambda n: n != 9, max_attempts=1, **mode)
    done = [number for number in range(1, 61) if number not in (9, 20)]
    assert bench.result() == done
    assert sorted(told) == [(number, 1) for number in done]
    assert balances() == [int(number in done) for number in range(1, 61)]
    assert {*calls.values()} == {1}


@each_mode
def test_an_inner_atomic_block_works_and_a_swallowed_error_is_a_failure(lz, mode):
    def unit(account):
        credit(account)
        with pytest.raises(IntegrityError), transaction.atomic(savepoint=account.id != 7):
            Account.objects.create(id=1, balance=0)

    [entry] = crediting(lz, unit, on_poison="skip", **mode).run().quarantine
    assert (entry.unit, "caught a database error" in entry.detail) == (7, True)
    assert balances() == [int(number != 7) for number in range(1, 61)]


@pytest.mark.parametrize(
    "ending", [transaction.commit, transaction.rollback, connections.close_all]
)
def test_a_unit_that_ends_its_transaction_parks_the_job(lz, ending):
    bench = crediting(lz, lambda account: credit(account) == 4 and ending(), on_poison="skip")
    assert "must not begin, commit" in bench.parked().detail
    assert sum(balances()) == 3


def test_an_unknown_alias_is_named(lz):
    bench = Bench(lz, lambda job: job.step("s", reset, transaction="replica"))
    assert "DATABASES has only default" in bench.parked().detail


def backfill(job, **options):
    first = sources.queryset(Account.objects.filter(balance=0, id__lte=8))
    return [*job.map("s", credit, first, transaction=True, **options)]


@each_mode
def test_check_resumes(lz, mode):
    job = as_job(lz, lambda job: backfill(job, **mode))
    assert check_resumes(job, reset=reset, effects=balances).result == [*range(1, 9)]


@pytest.mark.parametrize("mode", [{}, AUTO])
def test_inside_a_test_case_nothing_is_committed(lz, mode):
    if connection.vendor != "mysql":  # where making a table commits
        connection.cursor().execute("DROP TABLE IF EXISTS lazaretto_commits")
    job = as_job(lz, lambda job: backfill(job, **mode))
    atomics = TestCase._enter_atomics()
    try:
        check_resumes(job, reset=reset, effects=balances)
        assert sum(balances()) == 8
    finally:
        TestCase._rollback_atomics(atomics)
    assert sum(balances()) == 0
