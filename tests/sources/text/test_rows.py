"""No row of a file disappears or is misread without a word. The oracle is what was written."""

import csv
import io
import random
import re
from datetime import date, datetime, timedelta
from decimal import Decimal

import pytest
from inline import Bench, items
from pydantic import BaseModel

from lazaretto import LazarettoError, sources

SEEDS = range(40)
WORDS = ["plain", '"opens', 'closes"', 'in"side', '5" nail', "", "two words"]


def table(rng, words, rows=12):
    names = ["id", *"abc"[: rng.randint(1, 3)]]
    return names, [[str(n), *rng.choices(words, k=len(names) - 1)] for n in range(rows)]


@pytest.mark.parametrize("seed", SEEDS)
def test_a_file_with_no_quoting_gives_each_row_or_a_poison_unit_in_its_place(write, seed):
    rng = random.Random(seed)
    (names, rows), mark = table(rng, WORDS), rng.choice("\t|;,")
    path = write("".join(mark.join(row) + "\n" for row in [names, *rows]))
    written = [dict(zip(names, row, strict=True)) for row in rows]
    assert items(sources.csv(path, quoting=False)) == written
    found = items(sources.csv(path, delimiter=mark))
    for each in found:
        if isinstance(each, dict):
            assert each == written.pop(0)
            continue
        first, last = re.match(r"(?:Line|The row on lines) (\d+)-?(\d*)", each).groups()
        assert written[0]["id"] == str(int(first) - 2)
        del written[: 1 + int(last or first) - int(first)]
    assert written == []


@pytest.mark.parametrize("seed", SEEDS)
def test_a_quoted_file_gives_what_the_csv_module_wrote(write, seed):
    rng, text = random.Random(seed), io.StringIO()
    words = [*WORDS, "two\nlines", "1 High St, Leeds\nWest Yorkshire, UK", "a\tb;c|d"]
    (names, rows), mark = table(rng, words), rng.choice("\t|;,")
    csv.writer(text, delimiter=mark).writerows([names, *rows])
    for options in ({}, {"quoting": True}):
        found = items(sources.csv(write(text.getvalue()), **options))
        assert found == [dict(zip(names, row, strict=True)) for row in rows]


def test_lines_that_could_be_one_row_or_two_need_quoting(write):
    path = write('a\tb\n1\t"x\n2\ty"\n')
    assert "give quoting=True" in items(sources.csv(path))[0]
    assert items(sources.csv(path, quoting=True)) == [{"a": "1", "b": "x\n2\ty"}]


@pytest.mark.parametrize(
    ("row", "options"),
    [
        (["Ann", "Main St\nSpringfield,IL"], {}),
        (["Hi,Bob\nthanks", "ham"], {}),
        (["Ann", "called\nno answer;retry"], {"delimiter": ";"}),
        (["1", "x\n2,y\n3,z"], {"quoting": csv.QUOTE_ALL}),
    ],
)
def test_a_cell_of_several_lines_with_a_delimiter_in_it_is_one_cell(write, row, options):
    csv.writer(text := io.StringIO(), **options).writerows([["a", "b"], ["0", "0"], row])
    assert [*items(sources.csv(write(text.getvalue())))[1].values()] == row


@pytest.mark.parametrize("text", ['1,"big,3\n2,mid,4\n3,pipe 12",n/a', '1,"big,3\n2,x,4\n3, 12",5'])
def test_no_line_of_a_doubtful_row_runs_as_a_row(write, text):
    doubtful, last = items(sources.csv(write(f"id,name,count\n{text}\n4,x,5\n")))
    assert (doubtful.startswith("The row on lines 2-4"), last["id"]) == (True, "4")


@pytest.mark.parametrize("footer", ["Total,6", "\nTotal,6\n\n,\n", "Total,6\nPrinted today\n"])
def test_a_footer_is_not_run(write, footer):
    rows = sum(1 for line in footer.split("\n") if line.strip(","))
    source = sources.csv(write("a,b\nx,1\ny,2\nz,3\n" + footer), footer=rows)
    assert ([row["a"] for row in items(source)], source.total()) == ([*"xyz"], 3)


@pytest.mark.parametrize("options", [{"footer": -1}, {"footer": True}, {"quoting": csv.QUOTE_NONE}])
def test_a_wrong_option_is_refused(options):
    with pytest.raises(LazarettoError, match=f"{next(iter(options))}="):
        sources.csv("in.csv", **options)


class Sale(BaseModel):
    day: date
    price: Decimal


@pytest.mark.parametrize("seed", SEEDS)
def test_a_column_has_one_date_order_and_one_decimal_mark(write, seed):
    rng, lines, written = random.Random(seed), ["day|price"], []
    for _ in range(15):
        day = date(2024, rng.randint(1, 12), 13) + timedelta(rng.randrange(15))
        price = Decimal(rng.randrange(10**4)).scaleb(-2)
        habits = rng.choice(["%d/%m/%Y"] * 3 + ["%m/%d/%Y"]), rng.choice(",,,.")
        lines.append(f"{day.strftime(habits[0])}|{str(price).replace('.', habits[1])}")
        written.append((Sale(day=day, price=price), habits))
    found = items(sources.csv(write("\n".join(lines)), model=Sale))
    for each, (sale, habits) in zip(found, written, strict=True):
        assert each == sale if habits == written[0][1] else "above it has" in each


@pytest.mark.parametrize("content", [b"", b"\n\n", "".encode("utf-8-sig")])
def test_a_model_needs_a_header_but_no_rows(lz, write, content):
    path = write(content)
    assert items(sources.csv(path)) == []
    bench = Bench(lz, lambda job: job.map("m", str, sources.csv(path, model=Sale)))
    assert "has no header" in bench.parked().detail
    write("day,price\n")
    bench.queue.retry("job")
    assert bench.result() == []


@pytest.mark.parametrize("encoding", ["utf-8", "utf-16-le", "utf-16-be", "utf-32-le", "utf-16"])
@pytest.mark.parametrize(
    "text",
    ["name\nMuñoz\nAnn", "price\n£5\n£7", "é", "a\nb", "5 €\n“x” … ½", "Åsa\nØre\nßüö\nœuvre"],
)
def test_a_small_file_reads_right_in_each_encoding(write, text, encoding):
    assert items(sources.lines(write(f"{text}\n".encode(encoding)))) == text.split("\n")


@pytest.mark.parametrize("plain_lines", [0, 400_000], ids=["small", "large"])
@pytest.mark.parametrize(
    ("encoding", "word"),
    [("cp1252", "Muñoz"), ("cp1250", "Dvořák"), ("cp1251", "Иванов"), ("gbk", "北京市")],
)
def test_a_code_page_parks_the_job_once_until_it_is_named(lz, write, encoding, word, plain_lines):
    blank = "     \n" * plain_lines
    path, options, seen = write(f"Ann\n{blank}Mr {word}\n{word}\n".encode(encoding)), {}, []
    bench = Bench(
        lz,
        lambda job: len(job.map("m", seen.append, sources.lines(path, **options))),
        on_poison="skip",
    )
    entry = bench.parked()
    assert (entry.attempts, len(bench.queue.list())) == (1, 1)
    assert f"Line {plain_lines + 2} reads: Mr " in entry.detail
    assert 'the Americas writes encoding="cp1252"' in entry.detail
    options["encoding"] = encoding
    bench.queue.retry("job")
    assert (bench.result(), seen) == (3, ["Ann", f"Mr {word}", word])


@pytest.mark.parametrize("encoding", ["utf-16-le", "utf-16-be"])
def test_utf_16_with_no_mark_is_read_or_named_and_never_garbled(write, encoding):
    text = "Date,Amount\n" + "".join(f"2024-03-0{n},-{n}.31\n" for n in range(1, 9))
    assert [*sources.lines(write(text.encode(encoding)))] == text.split()
    with pytest.raises(LazarettoError, match="utf-16-le"):
        [*sources.lines(write("Имя\nЮля\nИлья\n".encode(encoding)))]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-32"])
def test_a_mark_outranks_a_named_encoding_at_a_resume_too(write, encoding):
    source = sources.lines(write("é\nЖ\nü".encode(encoding)), encoding="cp1252")
    assert items(source) == ["é", "Ж", "ü"]


class Event(BaseModel):
    at: datetime


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("2026-03-09 02:15:00 PM", "2026-03-09T14:15"),
        ("2026-03-09 12:15\u202fam", "2026-03-09T00:15"),
        ("3/19/2026, 2 p.m.", "2026-03-19T14:00"),
        ("2026-03-09 14:15:00 UTC", "2026-03-09T14:15Z"),
        ("2026-03-09 14:15:00 -0500", "2026-03-09T14:15-05:00"),
        ("2026-03-09 14:15:00 -0500 EST", "2026-03-09T14:15-05:00"),
        ("2026-03-09 14:15:00.25+00", "2026-03-09T14:15:00.25Z"),
        ("2026-03-09T14:15:00+05:30", "2026-03-09T14:15+05:30"),
        ("2026-03-09 2:15:00 PM GMT+2", "2026-03-09T14:15+02:00"),
        ("Mar 9, 2026 2:15 PM", "2026-03-09T14:15"),
        ("2026-03-09 14:15:00 CST", "several offsets"),
        ("2026-03-09 14:15 PM", "AM or PM"),
    ],
)
def test_a_time_is_read_as_programs_write_it(write, text, expected):
    [found] = items(sources.csv(write(f'id,at\n1,"{text}"\n'), model=Event))
    if isinstance(found, str):
        assert expected in found
    else:
        assert found.at.isoformat() == datetime.fromisoformat(expected).isoformat()
