"""The shop, with a job whose rows fail in one place and with different errors."""

import shop

from lazaretto import Poison

LONG_NAME = "accounts.receivable.nightly_imports.load_the_invoices_of_every_supplier_and_check_them"


def book(row):
    if not isinstance(row["amount"], int):
        raise Poison(f"the amount is {row['amount']}")
    return row["amount"]


def load(job, amounts, on_poison="defer"):
    rows = [{"amount": amount, "password": "hunter22", "ssn": "078-05-1120"} for amount in amounts]
    return [*job.map("Booking", book, rows, on_poison=on_poison, max_poisoned=1000)]


def build(**given):
    made = shop.build(**given)
    made.load = made.lz.job(name=LONG_NAME, redact=["ssn"])(load)
    return made
