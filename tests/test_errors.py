"""What a job may give to the exceptions that it raises."""

from datetime import UTC, datetime, timedelta
from email.utils import format_datetime

import pytest

from lazaretto import RetryLater


@pytest.mark.parametrize("after", [90, "90", " 90.0", timedelta(seconds=90)])
def test_retry_later_takes_seconds_in_any_form(after):
    assert RetryLater(after=after).after == 90


def test_retry_later_takes_the_date_that_a_retry_after_header_may_have():
    then = datetime.now(UTC).replace(microsecond=0) + timedelta(hours=1)
    most = (then - datetime.now(UTC)).total_seconds()
    wait = RetryLater(after=format_datetime(then, usegmt=True)).after
    assert (then - datetime.now(UTC)).total_seconds() <= wait <= most
    assert RetryLater(after="Wed, 21 Oct 2015 07:28:00 GMT").after == 0
