"""What is saved with a table does not run as its data, and a clean table raises no alarm."""

import csv
import gzip
import io
import random
import re
from ast import literal_eval
from datetime import date, timedelta

import pytest
from inline import Bench, items

from lazaretto import LazarettoError, Poison, sources

HEADER = "date,shop,amount\n"
BODY = "2024-03-14,Cafe,12.50\n2024-03-15,Total,40.00\n2024-03-16,Bakery,3.25\n"
LONG = "".join(f"2024-03-14,Shop {n},{n % 50}.10\n" for n in range(300))
SECOND = "card,limit,owner\n4021,500,Ann\n4022,900,Bob\n"


def plain_rows(text):
    return [*csv.DictReader(io.StringIO(text))]


def first_alarm(source):
    """Return the message, and the rows that came before it."""
    found = []
    with pytest.raises((LazarettoError, Poison)) as alarm:
        found += source
    return str(alarm.value), found


@pytest.mark.parametrize("body", [BODY, LONG], ids=["short", "long"])
@pytest.mark.parametrize(
    ("above", "below"),
    [
        ("", "Total,,55.75\n"),
        ("", "\nGrand total,3,55.75\nAverage,,18.58\nPrinted today,,\n"),
        ("", ",,55.75\n"),
        ("", "2024-03-31,Closing balance,\n"),
        ("", "Alle Buchungen,,55.75\n"),
        ("", "(3 rows)\n"),
        ("", f"\n\nCards,,\n{SECOND}"),
        ("", f"\nCards\n\n{SECOND}"),
        ("", f",,\n{SECOND}"),
        ("", f"\nRefunds\n{HEADER}{BODY}"),
        (",,EUR\n", ""),
        (",,-\n", ""),
        ("(ISO),text,(net)\n", ""),
        ("----,----,------\n", ""),
    ],
)
def test_the_message_names_the_option_that_gives_the_clean_rows(write, above, body, below):
    path, clean = write(HEADER + above + body + below), plain_rows(HEADER + body)
    message, before = first_alarm(sources.csv(path))
    assert before == clean[: len(before)]
    name, value = re.search(r"Give (footer|header)=(\d+|\(.*?\))", message).groups()
    assert [*sources.csv(path, **{name: literal_eval(value)})] == clean


@pytest.mark.parametrize(
    "text",
    [
        "name,amount\nAnn,1\nBob,2\nTotal,3\n",
        "name;amount\nAnn;1.200,50\nBob;20,25\nCy;3,00\nAlle;1.223,75\n",
        "region,shop,sum\nEast,a,5\nEast,b,7\nEast Total,,12\nWest,c,1\nWest,d,2\n",
        "name,amount\nTotal,18\nAnn,5\nBob,6\nCy,7\n",
        "region,sum\na,5\nb,7\nSubtotal,12\nc,1\nd,9\n",
        "name,city\nAnn,Bern\nBob,Rome\n\nSuppliers,\ncompany,country\nAcme,US\n",
    ],
)
def test_totals_and_tables_are_found_without_a_column_of_dates(write, text):
    message, before = first_alarm(sources.csv(write(text)))
    assert "footer=" in message
    assert not re.search("otal|Alle|company|Suppliers", str(before))
    assert len([*sources.csv(write(text), footer=0)]) == len(text.split()) - 1 - ("East" in text)


@pytest.mark.parametrize("label", ["Gesamtergebnis", "Общий итог", "All products"])
@pytest.mark.parametrize("packed", [bytes, gzip.compress])
def test_a_total_of_a_long_table_is_known_by_its_sum(write, label, packed):
    body = "".join(f"Item {n},{n % 7},{n % 50}.25\n" for n in range(700))
    sums = sum(n % 7 for n in range(700)), sum(n % 50 + 0.25 for n in range(700))
    for total, is_data in (("{},{:.2f}".format(*sums), False), ("9999,99999.00", True)):
        source = sources.csv(write(packed(f"item,count,sum\n{body}{label},{total}\n".encode())))
        *_, before, last = source.read(None)
        assert (before.fault, last.fault is None) == (None, is_data)
        assert [*source.read(before.cursor)] == [last]


def test_a_skipped_total_leaves_the_clean_rows_at_any_resume(lz, write):
    source = sources.csv(write(HEADER + BODY + "Total,,55.75\n"))
    bench = Bench(lz, lambda job: [*job.map("m", dict, source, on_poison="skip")], restless=True)
    assert bench.result() == plain_rows(HEADER + BODY)
    assert "footer=1" in items(source)[-1]


@pytest.mark.parametrize("options", [{}, {"names": [*"abcd"]}])
@pytest.mark.parametrize(
    "text",
    [
        '14/03/2024,"Ref A1","12.50","CAFE"\n15/03/2024,"Ref B2","3.00","SHOP"\n',
        '14/03/2024,"Ref A1","12.50","CAFE"\n',
        "1,2,3,4\n5,6,7,8\n",
        "Ann,Bern,a@b.ch,x\nBob,Rome,b@c.it,y\n",
        "SKU-1,red,big,new\nSKU-22,blue,small,old\n",
        "Ann,Bern,CHF,x\nBob,Biel,CHF,y\nCy,Chur,CHF,z\n",
    ],
)
def test_a_first_row_that_is_data_is_not_lost(write, text, options):
    assert "header=False" in first_alarm(sources.csv(write(text), **options))[0]
    found = sources.csv(write(text), header=False, names=[*"abcd"])
    assert [[*row.values()] for row in found] == [*csv.reader(io.StringIO(text))]


@pytest.mark.parametrize(
    "text",
    [
        "<html><body><table>\n<tr><td>a</td><td>b</td></tr>\n</table>",
        "\ufeff\n<table border=1><tr><th>a</th></tr><tr><td>1,5</td></tr></table>",
        '<?xml version="1.0"?>\n<Workbook>\n</Workbook>',
        "MIME-Version: 1.0\nX-Document-Type: Workbook\n",
        '{"a": 1, "b": 2}\n{"a": 3, "b": 4}\n',
    ],
)
def test_another_format_is_named(write, text):
    with pytest.raises(LazarettoError, match=r"HTML|XML|JSON"):
        [*sources.csv(write(text, "export.xls"))]


@pytest.mark.parametrize(
    "text",
    [
        "country,2020,2021\nFrance,67.4,67.7\nItaly,59.4,59.1\n",
        "country,2024\nFrance,68\nItaly,59\n",
        "product,2024-01,2024-02\nTea,5,7\nJam,1,2\n",
        "0,1,2\n0.5,0.25,7\n3,1,2\n",
        "style,36,38,40\nA,1,0,12\nB,7,3,2\n",
        "shop,visits,sales\nA,3,40.00\nB,1,55.00\nC,4,12.00\nTotal,2,60.00\n",
        "day,what,sum\n2024-03-01,Sale,10.50\n2024-03-01,Sale,20.25\n2024-03-01,Sale,4.00\n2024-03-02,Payout,34.75\n",
        "<ticker>,<close>\nACME,1.5\n",
        "id,name,note\n1,a,x\n2,b,y\n3,c,\n",
        "name,amount\nAnn,1\nBob,2\nCy,3\n",
        "company,revenue\nShell,380\nBP,240\nTotal,237\n",
        "film,year\nAlien,1979\nTotal Recall,1990\n",
        "id,amount\n1,5\n2,6\n3,oops\n",
        "name,amount\nAnn,oops\nBob,2\nCy,5\n",
        "id,amount\n1,N/A\n2,6\nbad,7\n",
        "name,age,city\nAnn,30,Bern\nBob,41,Rome\nZoe,,\n",
        "id,name\n1,Ann\n\n2,Bob\n\n\n3,\n4,Di\n",
    ],
)
def test_a_clean_file_raises_no_alarm(write, text):
    assert items(sources.csv(write(text))) == plain_rows(text)


@pytest.mark.parametrize("seed", range(150))
def test_nor_does_a_generated_one(write, seed):
    rng = random.Random(seed)
    makers = {
        "count": lambda: rng.randrange(rng.choice([4, 100])),
        "price": lambda: f"{rng.uniform(-50, 900):.2f}",
        "day": lambda: date(2024, 1, 1) + timedelta(rng.randrange(300)),
        "shop": lambda: rng.choice(["Total Wine", "New Balance", "Sum Ltd", "Ann", "Big Old Shop"]),
        "note": lambda: rng.choice(["", "", "see below", "2 boxes"]),
    }
    names = rng.sample([*makers], rng.randint(1, 4))
    rows = [
        [f"K{n}" if seed % 2 else n, *("" if rng.random() < 0.05 else makers[c]() for c in names)]
        for n in range(rng.choice([1, 2, 3, 5, 20, 260]))
    ]
    csv.writer(text := io.StringIO()).writerows([["key", *names], *rows])
    assert [*sources.csv(write(text.getvalue()))] == plain_rows(text.getvalue())


def test_a_row_of_too_many_cells_is_one_poison_unit_and_a_cell_of_commas_is_not(write):
    commas = "," * 200_000
    first, wide, last = sources.csv(write(f'a,b\n1,x\n{commas}\n2,"{commas}"\n')).read(None)
    assert (first.fault, last.item["b"]) == (None, commas)
    assert "Line 3 of in.csv has more cells than the limit of 100,000" in wide.fault
    assert "more cells than the limit" in first_alarm(sources.csv(write(commas)))[0]
