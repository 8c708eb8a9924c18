"""Random values, alone or with an annotation that they fit."""

import enum
import math
from collections import Counter, OrderedDict, defaultdict, deque
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, time, timedelta, timezone
from decimal import Decimal
from fractions import Fraction
from ipaddress import ip_address
from pathlib import Path, PureWindowsPath
from typing import Any, Generic, NamedTuple, TypeVar
from uuid import UUID
from zoneinfo import ZoneInfo

from pydantic import BaseModel, ConfigDict, Field, PrivateAttr, field_serializer, field_validator

T = TypeVar("T")


class Approved(BaseModel):
    reason: str


class Denied(BaseModel):
    reason: str


class Payment(BaseModel):
    id: int


class Refund(Payment):
    amount: Decimal


class Scan(BaseModel):
    data: bytes
    ratio: float = 0


class Case(BaseModel):
    model_config = ConfigDict(extra="allow")

    verdict: Approved | Denied = Field(alias="Verdict")
    payments: list[Payment] = []
    anything: Any = None


class Doubling(BaseModel):
    """Each validation changes it, and so does writing it."""

    count: int
    day: date
    _score: float = PrivateAttr(0)

    @field_validator("count")
    @classmethod
    def double(cls, count):
        return 2 * count

    @field_serializer("day")
    def first_of_month(self, day):
        return day.replace(day=1)


class Box(BaseModel, Generic[T]):
    content: T


@dataclass(frozen=True)
class Shape:
    name: str


@dataclass(frozen=True)
class Circle(Shape):
    radius: float = 1
    tags: tuple = field(default_factory=tuple)


class Point(NamedTuple):
    x: int
    y: Any


class Colour(enum.StrEnum):
    RED = "red"


class Level(enum.IntEnum):
    HIGH = 1


class Access(enum.Flag):
    READ = 1
    WRITE = 2


class Corner(enum.Enum):
    TOP = (0, 1)
    BOTTOM = (0, Decimal(0))


class Html(str):
    __slots__ = ()


class Page(list):
    def __init__(self, rows=(), token=None):
        super().__init__(rows)
        self.token = token


@dataclass
class Careless:
    name: str = None
    weight: float = 1


def scored(count, score):
    made = Doubling(count=count, day=date(2024, 5, 17))
    made._score = score
    return made


BERLIN = ZoneInfo("Europe/Berlin")
HASHABLE = {
    int: [0, 1, -7, 10**30],
    str: ["", "1", "red", "2024-01-02", "é\0", "$lazaretto", "AAAA"],
    bool: [True, False],
    float: [1.0, 0.1, -2.5e300, math.inf],
    bytes: [b"", b"text", b"\xff\x00"],
    Decimal: [Decimal("1.10"), Decimal("1E+3"), Decimal(1)],
    date: [date(2024, 1, 2)],
    datetime: [
        datetime(2024, 1, 2),
        datetime(2024, 1, 2, 3, 4, 5, 6, UTC),
        datetime(2024, 10, 27, 2, 30, tzinfo=BERLIN, fold=1),
        datetime(2024, 3, 31, 2, 30, tzinfo=BERLIN),
        datetime(2024, 7, 1, 9, tzinfo=BERLIN),
        datetime(2024, 7, 1, 9, fold=1),
        datetime(2024, 7, 1, 9, tzinfo=timezone(timedelta(hours=2), "CEST")),
        datetime(1900, 1, 1, tzinfo=timezone(timedelta(seconds=1172))),
    ],
    time: [time(1, 2, 3, 4), time(9, tzinfo=BERLIN), time(2, 30, fold=1), time(9, tzinfo=UTC)],
    timedelta: [timedelta(0), timedelta(days=-400, microseconds=1)],
    UUID: [UUID(int=5)],
    Path: [Path("a/b")],
    Colour: [Colour.RED],
    Level: [Level.HIGH],
    Access: [Access.READ, Access.READ | Access.WRITE],
    Corner: [*Corner],
    Shape: [Shape("s"), Circle("c", 2.5, (1, b"\xff"))],
    type(None): [None],
}
OTHERS = {
    float: [math.nan, -0.0],
    Approved: [Approved(reason="fine")],
    Denied: [Denied(reason="fraud")],
    Payment: [Payment(id=1), Refund(id=2, amount=Decimal("3.50"))],
    Scan: [Scan(data=b"\xff\x00"), Scan(data=b"text", ratio=math.nan)],
    Doubling: [scored(3, 0), scored(1, 0.5)],
    Box[Approved | Denied]: [Box[Approved | Denied](content=Denied(reason="boxed"))],
}


def pick(chance, table):
    kind = chance.choice([*table])
    return kind, chance.choice(table[kind])


def typed_value(chance, depth=3):
    """An annotation, and a value of it."""
    form = chance.randrange(12 if depth else 2)
    if form < 2:
        return pick(chance, (HASHABLE, OTHERS)[form])
    (kind, value), (other_kind, other) = (typed_value(chance, depth - 1) for _ in range(2))
    (key_kind, key), (second_kind, second) = (pick(chance, HASHABLE) for _ in range(2))
    verdict = chance.choice([Approved, Denied])(reason="so")
    forms = [
        lambda: (kind | other_kind, value),
        lambda: (other_kind | kind, value),
        lambda: (list[kind | other_kind], [value, other]),
        lambda: (tuple[kind, other_kind], (value, other)),
        lambda: (dict[key_kind | second_kind, kind | other_kind], {key: value, second: other}),
        lambda: (dict[str, Any], {"a": value, "$lazaretto": {key: other}}),
        lambda: (list, [value, deque([other]), {key, second}]),
        lambda: (frozenset[key_kind | second_kind], frozenset([key, second])),
        lambda: (Point, Point(1, value)),
        lambda: (
            Case,
            Case(Verdict=verdict, payments=OTHERS[Payment], anything=value, more=other),
        ),
    ]
    return forms[form - 2]()


UNTYPED = [
    *(Fraction(1, 3), 1 + 2j, PureWindowsPath("C:/a"), ip_address("::1"), BERLIN),
    *(bytearray(b"\xff"), Html("<b>"), Careless(), Point(1, 2)),
]


def untyped_value(chance, depth=3):
    """A value in containers of every kind, for a function with no annotation."""
    if not depth or chance.random() < 0.25:
        return chance.choice([pick(chance, HASHABLE)[1], pick(chance, OTHERS)[1]] * 6 + UNTYPED)
    parts = [untyped_value(chance, depth - 1) for _ in range(chance.randrange(4))]
    keys = [pick(chance, HASHABLE)[1] for _ in parts]
    pairs = [*zip(keys, parts, strict=True)]
    forms = [
        *(parts, tuple(parts), deque(parts), deque(parts, 5), Page(parts, keys)),
        *(set(keys), frozenset(keys), Counter(keys), {tuple(keys): parts}),
        *(dict(pairs), OrderedDict(pairs), defaultdict(list, pairs), defaultdict(None, pairs)),
        *(dict(zip("zab", parts, strict=False)), Point(1, parts), Box(content=parts)),
    ]
    return chance.choice(forms)


def portrait(value):
    """All that a job could tell of a value, as plain data that `==` compares."""
    if isinstance(value, BaseModel):
        private, given = portrait(value.__pydantic_private__), sorted(value.model_fields_set)
        return [type(value), portrait(dict(value)), private, given]
    if isinstance(value, dict):
        items = ((portrait(key), portrait(each)) for key, each in value.items())
        return [type(value), getattr(value, "default_factory", None), *items]
    if isinstance(value, set | frozenset):
        return [type(value), *sorted(map(portrait, value), key=repr)]
    if isinstance(value, list | tuple | deque):
        more = portrait(vars(value)) if isinstance(value, Page) else getattr(value, "maxlen", None)
        return [type(value), more, *map(portrait, value)]
    if isinstance(value, datetime | time):
        zone = getattr(value.tzinfo, "key", None)
        # Pydantic has its own class for a fixed offset, whose name is the offset without "UTC".
        name = (value.tzname() or "").removeprefix("UTC")[:6]
        return [type(value), value.isoformat(), zone, name, value.fold]
    return [type(value), repr(value)]
