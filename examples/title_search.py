"""A property-title pipeline: paid steps, state rules, an examiner's review and an audit trail.

    lazaretto run examples/title_search.py:title_report "12 elm st, austin, tx"
    lazaretto review list                                # in another terminal
    lazaretto review answer ID --value '{"insurable": true, "remarks": "lien is paid off"}'
    lazaretto audit ID

The county recorder is a stand-in with made-up documents: it takes a moment, and bills each fetch to
`recorder-bill.txt`. Kill the first command at any point and run it again, and no fetch is billed
twice. One that was under way is asked for again under the same idempotency key.
"""

import time
from functools import partial
from pathlib import Path

from celery import Celery
from pydantic import BaseModel

from lazaretto import Cost, Governance, Job, Lazaretto, Poison, current_unit

app = Celery("titles")
lz = Lazaretto(app)

BILL, PRICE = Path("recorder-bill.txt"), 1.50
DOCUMENTS = ("deed", "mortgage", "lien", "easement", "tax-certificate")
NEEDS_CLEARING = {"TX": {"lien", "mortgage"}, "FL": {"lien", "mortgage", "tax-certificate"}}


class Address(BaseModel):
    street: str
    city: str
    state: str


class Document(BaseModel):
    kind: str
    reference: str


class Opinion(BaseModel):
    insurable: bool
    remarks: str = ""


def normalise(text: str) -> Address:
    parts = [" ".join(part.split()) for part in text.split(",")]
    if len(parts) != 3:
        raise Poison("An address is street, city, state.")
    return Address(street=parts[0].title(), city=parts[1].title(), state=parts[2].upper())


def ask_recorder(kind: str, idempotency_key: str) -> str:
    if not (BILL.exists() and idempotency_key in BILL.read_text()):
        with BILL.open("a") as bill:
            print(kind, PRICE, idempotency_key, file=bill)
    time.sleep(0.5)
    return f"{kind}-{idempotency_key[:8]}"


def fetch(address: Address, kind: str) -> Document:
    unit = current_unit()
    reference = ask_recorder(kind, unit.idempotency_key)
    unit.spent(usd=PRICE)
    unit.accessed(f"recorder/{address.city}", "read", [reference])
    return Document(kind=kind, reference=reference)


def apply_rules(address: Address, documents: list[Document]) -> list[str]:
    to_clear = [each.kind for each in documents if each.kind in NEEDS_CLEARING[address.state]]
    decision = f"clear {', '.join(to_clear)}" if to_clear else "nothing to clear"
    current_unit().decided(decision, inputs=[address, documents])
    return to_clear


def assemble(address: Address, to_clear: list[str], opinion: Opinion) -> str:
    verdict = "insurable" if opinion.insurable else "not insurable"
    current_unit().decided(verdict, inputs=[to_clear, opinion])
    return f"{address.street}, {address.city}: {verdict}. To clear: {', '.join(to_clear)}."


@lz.job(
    version="1",
    checkpoint="auto",  # the cheap steps share a checkpoint, and each paid one has its own
    max_cost_usd=25,
    governance=Governance("title-agent", "1.0", "underwriting-4", "state-rules-12"),
)
def title_report(job: Job, text: str) -> str:
    address = job.step("normalise", normalise, text, verify=lambda a: a.state in NEEDS_CLEARING)
    documents = job.map("fetch", partial(fetch, address), DOCUMENTS, key=str, cost=Cost(usd=PRICE))
    to_clear = job.step("rules", apply_rules, address, list(documents))
    opinion = job.review("examiner", {"address": address, "to_clear": to_clear}, returns=Opinion)
    return job.step("assemble", assemble, address, to_clear, opinion)
