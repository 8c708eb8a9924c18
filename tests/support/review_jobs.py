"""The shop, with a job that asks for a review of any of these types."""

import enum
from datetime import date, datetime
from decimal import Decimal
from typing import Annotated, Literal

import shop
from pydantic import BaseModel, Field, field_validator, model_validator


class Urgency(enum.IntEnum):
    LOW = 1
    VERY_HIGH = 2


class Line(BaseModel):
    article: str = Field(max_length=40)
    quantity: int = Field(1, ge=1)

    @field_validator("article")
    @classmethod
    def is_sold(cls, article):
        if article == "gold":
            raise ValueError("We do not sell gold.")
        return article


class Bank(BaseModel):
    by: Literal["bank"]
    iban: str = Field(min_length=5, max_length=34)


class Voucher(BaseModel):
    by: Literal["voucher"]
    months: int = Field(12, le=24)


class Approver(BaseModel):
    name: str = Field(max_length=80)
    deputy: "Approver | None" = None


class Refund(BaseModel):
    """What the customer gets back."""

    decision: Literal["approve", "reject"] = Field(description="Final once it is sent.")
    is_fraud: bool = Field(title="Is it fraud?")
    amount: Decimal = Field(gt=0, le=5000, decimal_places=2, description="In euros.")
    ledger: int = Field(alias="ledgerNumber", title="Ledger number")
    urgency: Urgency = Urgency.LOW
    notify: bool = Field(True, description="Send the customer an email.")
    remarks: str = ""
    pay_on: date | None = None
    call_at: datetime | None = None
    flags: list[Literal["damaged", "late", "wrong item"]] = Field(default_factory=lambda: ["late"])
    lines: list[Line] = []
    payment: Annotated[Bank | Voucher, Field(discriminator="by")]
    approver: Approver | None = None
    extra: dict = {}

    @model_validator(mode="after")
    def fraud_is_not_paid(self):
        if self.is_fraud and self.decision == "approve":
            raise ValueError("A fraud cannot be approved.")
        return self


TYPES = {"refund": Refund, "line": Line, "bool": bool}


def asks(job, payload, kind=None, **options):
    typed = {"returns": TYPES[kind]} if kind else {}
    return repr(job.review("sign-off", payload, **typed, **options))


def build(**given):
    built = shop.build(**given)
    built.asks = built.lz.job(asks)
    return built
