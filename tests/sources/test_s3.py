"""Objects and files in a real S3 server, as sources."""

import gzip

import pytest
from servers import BUCKET

from lazaretto import sources
from lazaretto.sources._s3 import open_bucket


@pytest.fixture
def put(cluster, minio):
    cluster.shop  # noqa: B018  (points this process at the server)
    open_bucket.cache_clear()

    def put(name, data=b""):
        minio.client.put_object(Bucket=BUCKET, Key=f"in-{cluster.prefix}/{name}", Body=data)
        return f"s3://{BUCKET}/in-{cluster.prefix}/{name}"

    return put


@pytest.mark.long
def test_files_in_s3_with_a_crash_at_every_row(cluster, put):
    cluster.start_worker(slots=2)
    packed = cluster.shop.from_source.delay("jsonl", [put("a.gz", gzip.compress(b"1\n[2]\n"))])
    table = cluster.shop.from_source.delay("csv", [put("b.csv", "a;b\né;2\n3;4".encode("utf-16"))])
    assert (packed.get(60), table.get(60)) == (
        [1, [2]],
        [{"a": "é", "b": "2"}, {"a": "3", "b": "4"}],
    )


def test_a_file_in_s3_is_resumed_by_range_and_checked_if_it_was_replaced(proxy, put):
    text = b"".join(b"%d" % n + b"x" * 10**5 + b"\n" for n in range(100))
    source = sources.lines(put("big", text))
    cursor = list(source.read(None))[94].cursor
    proxy.requests.clear()
    assert [entry.item[:2] for entry in source.read(cursor)] == ["95", "96", "97", "98", "99"]
    assert len(proxy.requests) < 7, "reading from the top takes more than ten"
    put("big", text + b"more")
    assert list(source.read(cursor))[-1].item == "more"
    put("big", b"!" + text[1:])
    with pytest.raises(sources.SourceChanged):
        list(source.read(cursor))
    with pytest.raises(FileNotFoundError):
        list(sources.lines(put("big") + "ger"))


@pytest.mark.long
def test_objects_go_on_from_their_name_past_one_listing(put):
    prefix = put("o/")
    for number in range(1003):
        put(f"o/{number:04}", b"%d" % number)
    entries = list(sources.s3(prefix).read(None))
    assert [int(each.key[-4:]) for each in entries] == list(range(1003))
    put("o/0000-early"), put("o/late", b"late")
    assert [each.item.read() for each in sources.s3(prefix).read(entries[-2].cursor)] == [
        b"1002",
        b"late",
    ]
    assert (sources.s3(prefix).total(), sources.s3(prefix + "000").total()) == (None, 11)
